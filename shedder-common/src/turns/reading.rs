//! Telling from a client's segment whether it begins a turn.

use super::{
    ledger::{self, Standing},
    slot::{Shape, Slot},
    tls::{self, Header, Phase},
};
use crate::{
    packet::{Frame, Headers, PSH, Packet, is_after},
    responder::starts_like_http1,
};

/// OpenSSL sends two tickets, and a client may go on sending between them.
const DOUBTS: u8 = 2;
const CONTINUE_LEN: u32 = "HTTP/1.1 100 Continue\r\n\r\n".len() as u32;
/// A full segment on the narrowest path that Linux believes in. Shorter ones of one length are
/// messages, such as HTTP/2's calls once their headers are compressed.
const SHORTEST_PIECE: u16 = 500;

/// What new data from a client is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Piece {
    /// The first, which was admitted with its connection.
    First,
    /// More of a turn, a handshake or a transaction.
    More,
    /// A turn that costs a token but must not be refused, since it is in doubt.
    Owed,
    Turn,
}

/// A segment with new data, and its connection.
pub(crate) struct Data<'a, F: ?Sized> {
    pub frame: &'a F,
    pub headers: &'a Headers,
    pub packet: &'a Packet,
    pub slot: &'a Slot,
}

impl<F: Frame + ?Sized> Data<'_, F> {
    #[inline(always)]
    fn bytes<const N: usize>(&self, offset: u32) -> Option<&[u8; N]> {
        let at = self.headers.transport + usize::from(self.packet.header_len) + offset as usize;
        if offset as usize + N > self.packet.payload_len.into() {
            return None;
        }
        self.frame.bytes(at)
    }

    #[inline(always)]
    fn is_http(&self) -> bool {
        self.packet.payload_len >= 4 && starts_like_http1(self.frame, self.headers, self.packet)
    }

    #[inline(always)]
    pub fn piece(&self) -> Piece {
        let Self { packet, slot, .. } = *self;
        let shape = slot.shape.get();
        if shape == Shape::SILENT {
            return Piece::First;
        }
        if packet.seq != slot.end.get() || !is_after(packet.ack, slot.heard.get()) {
            return Piece::More;
        }
        let (said, is_whole) =
            (packet.ack.wrapping_sub(slot.heard.get()), slot.is_whole.get() != 0);
        let start = self.bytes::<5>(0).copied();
        let record = start.and_then(Header::parse);
        let is_turn = match shape {
            Shape::HTTP => match ledger::standing(slot, packet) {
                _ if !self.is_http() => false,
                Standing::Asking => false,
                Standing::Unknown => is_whole && said != CONTINUE_LEN,
                Standing::Answering | Standing::Settled => true,
            },
            Shape::TLS => {
                is_whole
                    && record.is_some_and(Header::may_be_request)
                    && slot.records.phase.get() == Phase::ASKING
                    && slot.records.may_end_at(packet.seq)
                    && said != tls::HEADER + u32::from(tls::KEY_UPDATE)
            }
            // PostgreSQL's goodbye gets no answer.
            _ => is_whole && record.is_none() && start != Some([b'X', 0, 0, 0, 4]),
        };
        match is_turn {
            false => Piece::More,
            true if slot.unfinished_at.get() == packet.ack => Piece::More,
            true if slot.doubts.get() != 0 => Piece::Owed,
            true => Piece::Turn,
        }
    }

    /// Takes the protocol from the start of a turn.
    #[inline(always)]
    fn recognise(&self, is_first: bool) {
        let Self { packet, slot, .. } = *self;
        let shape = if let Some(record) = self.bytes(0).copied().and_then(Header::parse) {
            // A connection that is older than the table may be anywhere in its handshake.
            let is_late = record.may_be_request();
            slot.records.start(packet.seq, if is_late { Phase::ASKING } else { Phase::HELLO });
            slot.doubts.set(u8::from(is_late) * DOUBTS);
            Shape::TLS
        } else if self.is_http() {
            Shape::HTTP
        } else {
            match self.bytes::<8>(0) {
                Some([0, 0, _, _, 0, 3, 0, _] | [0, 0, 0, 8, 4, 210, 22, _]) => Shape::POSTGRES,
                Some([b'P', b'R', b'O', b'X', ..] | [b'\r', b'\n', b'\r', b'\n', ..]) => {
                    // The PROXY protocol hides what the first turn is.
                    slot.doubts.set(DOUBTS);
                    Shape::OTHER
                }
                _ if is_first => Shape::OTHER,
                _ => return,
            }
        };
        slot.shape.set(shape);
    }

    /// Notes that the segment passes.
    #[inline(always)]
    pub fn admit(&self) {
        let Self { packet, slot, .. } = *self;
        let (len, shape) = (packet.payload_len, slot.shape.get());
        let is_in_order = !is_after(packet.seq, slot.end.get());
        if is_after(packet.ack, slot.heard.get()) || shape == Shape::SILENT {
            slot.heard.set(packet.ack);
            if is_in_order && slot.is_whole.get() != 0 || shape == Shape::SILENT {
                slot.last_len.set(0);
                slot.doubts.set(slot.doubts.get().saturating_sub(1));
                if matches!(shape, Shape::SILENT | Shape::OTHER | Shape::POSTGRES) {
                    self.recognise(shape == Shape::SILENT);
                }
            }
        }
        // A sender pushes at the end of each write, and a long message comes in equal pieces.
        let is_piece = len == slot.last_len.get() && len >= SHORTEST_PIECE;
        let is_whole = is_in_order && packet.flags & PSH != 0 && !is_piece;
        slot.is_whole.set(is_whole.into());
        slot.last_len.set(len);
        slot.end.set(packet.seq.wrapping_add(len.into()));
        if slot.shape.get() == Shape::TLS
            && slot.records.follow(packet.seq, len.into(), |offset| self.bytes(offset).copied())
        {
            slot.doubts.set(DOUBTS);
        }
    }
}
