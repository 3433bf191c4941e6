//! Telling requests and answers from the rest of TLS, by the kinds and lengths of records.

use shedder_common::timing::{Record, RecordKind, TimingEvent};

use super::tickets::Tickets;

/// What encryption adds to a message in TLS 1.3.
const OVERHEAD_1_3: u16 = 17;
/// The same in TLS 1.2, with AES-GCM and with ChaCha20.
const OVERHEADS_1_2: [u16; 2] = [24, 16];
const ALERT_1_3: u16 = 2 + OVERHEAD_1_3;
/// With SHA-256 and with SHA-384.
const FINISHED_1_3: [u16; 2] = [36 + OVERHEAD_1_3, 52 + OVERHEAD_1_3];
/// Longer than TLS 1.2's Finished with any cipher, and shorter than a hello.
const MAX_FINISHED_1_2: u16 = 100;
/// One connection's tickets differ in length by at most a cipher's block.
const TICKET_SPREAD: u16 = 16;
/// HTTP/2's acknowledgement of settings, which every client sends early on.
const SETTINGS_ACK: u16 = 9;
/// Its window update, and its cancellation of a stream. Neither is answered.
const WINDOW_UPDATE: u16 = 13;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientSaid {
    Request,
    Handshake,
    Goodbye,
    Http2,
    /// Too like a frame of HTTP/2 that gets no answer to be taken for a request.
    Slight,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerSaid {
    Answer,
    /// Session tickets included.
    Handshake,
    Goodbye,
    /// A ticket or the answer.
    Unclear,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    /// Not TLS, or its handshake was not seen.
    #[default]
    Unknown,
    Hello,
    CipherChanged,
    /// The client has sent encrypted records of TLS 1.3, but not visibly its Finished.
    Finishing,
    /// TLS 1.3 until the first answer.
    Tickets,
    Open1_3,
    Open1_2,
}

#[derive(Clone, Copy, Default)]
pub struct Tls {
    phase: Phase,
    /// The length of the server's first record after the handshake, until it is known whether more
    /// follows unasked, as it does after a ticket. Otherwise zero.
    suspect: u16,
    /// The length of that record, or zero before it.
    first_len: u16,
}

fn is_alert(record: Record) -> bool {
    record.kind == RecordKind::Alert || record.kind == RecordKind::Data && record.len == ALERT_1_3
}

impl Tls {
    pub fn is_in_use(&self) -> bool {
        self.phase != Phase::Unknown
    }

    /// Whether it is in use, and what passed for the last answer cannot have been a ticket.
    pub fn is_past_tickets(&self) -> bool {
        self.is_in_use() && self.suspect == 0
    }

    /// Some records have gone unseen. Any handshake is taken to be over.
    pub fn lose_track(&mut self) {
        let phase = match self.phase {
            Phase::Tickets => Phase::Open1_3,
            _ if self.is_in_handshake() => Phase::Unknown,
            open => open,
        };
        *self = Self { phase, ..Self::default() };
    }

    fn is_in_handshake(&self) -> bool {
        matches!(self.phase, Phase::Hello | Phase::CipherChanged | Phase::Finishing)
    }

    /// Whether the record may hold a message of `len` bytes.
    fn holds(&self, record: Record, len: u16) -> bool {
        let overhead = record.len.wrapping_sub(len);
        match self.phase {
            Phase::Open1_2 => OVERHEADS_1_2.contains(&overhead),
            Phase::Unknown => OVERHEADS_1_2.contains(&overhead) || overhead == OVERHEAD_1_3,
            _ => overhead == OVERHEAD_1_3,
        }
    }

    pub fn hear_client(
        &mut self,
        event: &TimingEvent,
        is_early: bool,
        tickets: &mut Tickets,
    ) -> ClientSaid {
        let mut said = None;
        for record in event.content.records() {
            said = match (said, self.hear_client_record(record, is_early)) {
                (_, ClientSaid::Http2) => return ClientSaid::Http2,
                (Some(ClientSaid::Request), _) => said,
                (_, latest) => Some(latest),
            };
        }
        let otherwise =
            if self.is_in_handshake() { ClientSaid::Handshake } else { ClientSaid::Request };
        let said = said.unwrap_or(otherwise);
        if said == ClientSaid::Request && self.suspect != 0 {
            tickets.note_alone(std::mem::take(&mut self.suspect));
        }
        said
    }

    fn hear_client_record(&mut self, record: Record, is_early: bool) -> ClientSaid {
        self.phase = match record.kind {
            _ if is_alert(record) => return ClientSaid::Goodbye,
            RecordKind::ChangeCipher => Phase::CipherChanged,
            RecordKind::Handshake
                if self.phase == Phase::CipherChanged && record.len <= MAX_FINISHED_1_2 =>
            {
                Phase::Open1_2
            }
            RecordKind::Handshake => Phase::Hello,
            _ if self.is_in_handshake() && FINISHED_1_3.contains(&record.len) => Phase::Tickets,
            _ if self.is_in_handshake() => Phase::Finishing,
            _ if is_early && self.holds(record, SETTINGS_ACK) => return ClientSaid::Http2,
            _ if self.holds(record, SETTINGS_ACK) || self.holds(record, WINDOW_UPDATE) => {
                return ClientSaid::Slight;
            }
            _ => return ClientSaid::Request,
        };
        ClientSaid::Handshake
    }

    /// `is_asked` says whether a request waits.
    pub fn hear_server(
        &mut self,
        event: &TimingEvent,
        is_asked: bool,
        tickets: &mut Tickets,
    ) -> ServerSaid {
        if event.len == 0 {
            return ServerSaid::Goodbye;
        }
        let is_whole = event.content.is_whole(event.len.into());
        let mut said = None;
        for record in event.content.records() {
            match self.hear_server_record(record, is_whole, is_asked, tickets) {
                ServerSaid::Handshake => said = said.or(Some(ServerSaid::Handshake)),
                other if matches!(said, None | Some(ServerSaid::Handshake)) => said = Some(other),
                _ => {}
            }
            if self.phase == Phase::Finishing && record.kind == RecordKind::Handshake {
                // What the client encrypted was early data, and its Finished is still to come.
                self.phase = Phase::Hello;
            }
        }
        said.unwrap_or(ServerSaid::Answer)
    }

    fn hear_server_record(
        &mut self,
        record: Record,
        is_whole: bool,
        is_asked: bool,
        tickets: &mut Tickets,
    ) -> ServerSaid {
        if is_alert(record) {
            return ServerSaid::Goodbye;
        }
        if record.kind != RecordKind::Data
            || matches!(self.phase, Phase::Hello | Phase::CipherChanged)
        {
            return ServerSaid::Handshake;
        }
        if self.suspect != 0 {
            tickets.note_followed(std::mem::take(&mut self.suspect));
        }
        if !matches!(self.phase, Phase::Finishing | Phase::Tickets) {
            return ServerSaid::Answer;
        }
        // A request may have been taken for the end of a handshake whose Finished was not seen.
        let is_sure = std::mem::replace(&mut self.phase, Phase::Tickets) == Phase::Tickets;
        let is_first = self.first_len == 0;
        if is_first {
            self.first_len = record.len;
        }
        let is_like_first = record.len.abs_diff(self.first_len) <= TICKET_SPREAD;
        if !is_asked {
            if is_first && is_sure {
                tickets.note_unasked(record.len);
            }
            return ServerSaid::Handshake;
        }
        if is_first && is_whole {
            self.suspect = record.len;
        }
        if is_like_first && tickets.has(record.len) {
            return ServerSaid::Handshake;
        }
        self.phase = Phase::Open1_3;
        if self.suspect != 0 && tickets.is_still_learning() {
            ServerSaid::Unclear
        } else {
            ServerSaid::Answer
        }
    }
}
