//! Following the turns of one connection, and choosing which of its segments are news.

use super::{
    content::{Content, is_in_transaction},
    event::{EventKind, TimingEvent},
    segment::Segment,
    state::{Details, Sampling, Slot, TIMING_SLOTS, TimingMaps},
};
use crate::{
    bucket,
    classify::presumed_tier,
    flow::FlowHash,
    mptcp::Mptcp,
    packet::{ACK, FIN, RST, is_after},
    rules::{MaybeTier, Port},
    word::Nanos,
};

/// Enough for a protocol to ask for TLS, its handshake with a retry, and the first request.
pub(super) const EARLY_TURNS: u8 = 6;
/// In an early turn, two parts of a handshake or two tickets may have a segment each before what matters.
const EARLY_PIECES: u8 = 3;
/// The least time between two reports of a long request.
const PIECE_GAP_MILLIS: u32 = 20;
/// A service reports at most 8,000 turns a second, and as many later pieces of long requests.
const REPORT_COST: Nanos = 125_000;
const REPORT_BURST: Nanos = 100_000_000;

/// Whether a hash is among the one in two to the power of `shift` that are chosen.
#[inline(always)]
const fn is_chosen(hash: u16, shift: u8) -> bool {
    (hash as u32) << (shift & Sampling::MAX_SHIFT) >> 16 == 0
}

/// A segment, and what is known of its connection.
pub(super) struct Connection<'a, M> {
    pub maps: &'a M,
    pub segment: &'a Segment,
    pub port: Port,
    pub hash: FlowHash,
    pub slot: &'a Slot,
    /// Flags for every event.
    pub flags: u16,
}

impl<M: TimingMaps> Connection<'_, M> {
    #[inline(always)]
    pub fn fingerprint(&self) -> u32 {
        (self.hash.0 >> 8) as u32 | 1
    }

    #[inline(always)]
    pub fn has_slot(&self) -> bool {
        self.slot.fingerprint.get() == self.fingerprint()
    }

    #[inline(always)]
    pub fn sampling(&self) -> Option<Sampling> {
        self.maps.sampling(self.port.service())
    }

    #[inline(always)]
    pub fn is_sampled(&self, sampling: Sampling) -> bool {
        is_chosen((self.hash.0 >> 32) as u16, sampling.flow_shift)
    }

    /// The clock in units of 2²⁰ ns, which are near enough.
    #[inline(always)]
    pub fn millis(&self) -> u32 {
        (self.maps.now() >> 20) as u32
    }

    #[inline(always)]
    pub fn idle_millis(&self) -> u32 {
        self.millis().wrapping_sub(self.slot.touched.get())
    }

    #[inline(always)]
    pub fn event(&self, kind: EventKind, flags: u16) -> TimingEvent {
        TimingEvent {
            at: 0,
            content: Content::UNKNOWN,
            fingerprint: self.fingerprint(),
            slot: self.hash.slot::<TIMING_SLOTS>() as u16,
            port: self.segment.tuple.destination_port(),
            len: self.segment.len.min(0xffff) as u16,
            flags: flags | self.flags | self.slot.flags.get(),
            kind,
            service: self.port.service().index() as u8,
            tier: 0,
            shift: 0,
        }
    }

    /// Ends the turn, if the daemon knows of it.
    #[inline(always)]
    fn end_turn(&self, kind: EventKind) {
        if self.slot.pending.get() != 0 {
            self.slot.pending.set(0);
            self.maps.emit(self.event(kind, 0));
        }
    }

    #[inline(always)]
    pub fn release(&self) {
        self.end_turn(EventKind::LOST);
        self.slot.fingerprint.set(0);
    }

    /// The sequence number after the segment.
    #[inline(always)]
    fn end(&self) -> u32 {
        let Segment { seq, len, flags, .. } = *self.segment;
        seq.wrapping_add(len).wrapping_add((flags & FIN).into())
    }

    /// Whether the sender closes an MPTCP connection in the middle of a reported turn.
    #[inline(always)]
    fn is_data_fin(&self, details: &impl Details) -> bool {
        self.slot.flags.get() != 0
            && self.slot.pending.get() != 0
            && details.mptcp() == Mptcp::DATA_FIN
    }

    #[inline(always)]
    pub fn hear_client(&self, details: &impl Details) -> Option<()> {
        let Self { maps, segment, slot, .. } = *self;
        if slot.closed.get() != 0 || segment.flags & (ACK | RST) == 0 {
            return None;
        }
        if segment.flags & RST != 0 {
            slot.closed.set(1);
            self.end_turn(EventKind::CLIENT_RESET);
            return None;
        }
        let server_end = slot.server_end.get();
        if is_after(segment.ack, server_end) {
            // The server's data has left by another way.
            self.release();
            return None;
        }
        let is_data_fin = self.is_data_fin(details);
        if self.end() != segment.seq && is_after(self.end(), slot.client_end.get()) {
            slot.client_end.set(self.end());
        } else if !is_data_fin || segment.len != 0 {
            return None;
        }
        let closes = is_data_fin || segment.flags & FIN != 0;
        let (flags, shift) = if segment.len != 0 && slot.turn_start.get() != server_end {
            self.begin_turn(server_end)?
        } else {
            (self.continue_turn(closes)?, 0)
        };
        let tier = match slot.tier.get().get() {
            Some(tier) => tier,
            None => {
                let rules = maps.rules()?;
                let source = rules.source(segment.tuple.source, self.port.service())?;
                presumed_tier(rules, self.port, source, segment.dscp)
            }
        };
        slot.tier.set(MaybeTier::new(Some(tier)));
        let closes = u16::from(closes) * TimingEvent::CLOSES;
        let crossed = u16::from(segment.ack != server_end) * TimingEvent::CROSSED;
        let event = self.event(EventKind::CLIENT, flags | closes | crossed);
        maps.emit(TimingEvent {
            content: details.content(segment),
            tier: tier as u8,
            shift,
            ..event
        });
        // Set after the report, and cleared before the server's: however the two race, a report of the
        // client's is then followed by one of the server's.
        slot.pending.set(1);
        Some(())
    }

    /// The flags and shift to report a new turn with, if it is in the sample.
    #[inline(always)]
    fn begin_turn(&self, server_end: u32) -> Option<(u16, u8)> {
        let Self { maps, slot, .. } = *self;
        slot.turn_start.set(server_end);
        slot.touched.set(self.millis());
        let early_turns = slot.early_turns.get();
        let (flags, shift) = if early_turns == 0 {
            let sampling = self.sampling()?;
            let mixed = (self.hash.0 ^ u64::from(server_end)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            if !self.is_sampled(sampling) || !is_chosen((mixed >> 48) as u16, sampling.turn_shift) {
                self.end_turn(EventKind::LOST);
                return None;
            }
            (0, sampling.flow_shift.wrapping_add(sampling.turn_shift))
        } else {
            let first = u16::from(early_turns == EARLY_TURNS) * TimingEvent::FIRST_TURN;
            (TimingEvent::EARLY | first, slot.shift.get())
        };
        let budget = &maps.budgets(self.port.service())?.turns;
        if !bucket::take(budget, maps.now(), REPORT_COST, REPORT_BURST) {
            slot.early_turns.set(0);
            self.end_turn(EventKind::LOST);
            return None;
        }
        slot.early_turns.set(early_turns.saturating_sub(1));
        let pieces = if early_turns == 0 { 1 } else { EARLY_PIECES };
        slot.client_pieces.set(pieces);
        slot.server_pieces.set(pieces);
        Some((TimingEvent::NEW_TURN | flags, shift))
    }

    /// The flags to report a later piece of the turn with, if it is due.
    #[inline(always)]
    fn continue_turn(&self, closes: bool) -> Option<u16> {
        let Self { maps, slot, .. } = *self;
        if slot.pending.get() == 0 || slot.is_transacting.get() != 0 && !closes {
            return None;
        }
        let pieces = slot.client_pieces.get();
        if pieces == 0 {
            if !closes && self.idle_millis() < PIECE_GAP_MILLIS {
                return None;
            }
            let budget = &maps.budgets(self.port.service())?.pieces;
            if !bucket::take(budget, maps.now(), REPORT_COST, REPORT_BURST) {
                // Without its pieces, an upload would look like a long wait.
                self.end_turn(EventKind::LOST);
                return None;
            }
        }
        slot.client_pieces.set(pieces.saturating_sub(1));
        slot.touched.set(self.millis());
        Some(0)
    }

    #[inline(always)]
    pub fn hear_server(&self, details: &impl Details) -> Option<()> {
        let Self { maps, segment, slot, .. } = *self;
        let is_news = self.end() != segment.seq && is_after(self.end(), slot.server_end.get());
        let is_data_fin = self.is_data_fin(details);
        let closes = is_data_fin || segment.flags & (FIN | RST) != 0;
        if is_news {
            slot.server_end.set(self.end());
        } else if segment.flags & RST == 0 && !is_data_fin {
            return None;
        }
        if closes {
            slot.closed.set(1);
        }
        // Where a whole transaction takes one token, it is timed as one request.
        let is_transacting = !closes
            && maps.rules()?.takes_turns(segment.tuple.destination_port())
            && details.ending(segment).and_then(is_in_transaction) == Some(true);
        slot.is_transacting.set(is_transacting.into());
        if is_transacting {
            slot.turn_start.set(self.end());
            return None;
        }
        if slot.pending.get() == 0 {
            return None;
        }
        let (content, pieces) = (details.content(segment), slot.server_pieces.get());
        slot.server_pieces.set(pieces.saturating_sub(1));
        // Whole TLS records may be something other than the answer.
        let is_last = closes || pieces <= 1 || !content.is_whole(segment.len);
        if is_last {
            slot.pending.set(0);
        }
        let flags =
            u16::from(closes) * TimingEvent::CLOSES + u16::from(is_last) * TimingEvent::LAST;
        maps.emit(TimingEvent { content, ..self.event(EventKind::SERVER, flags) });
        Some(())
    }
}
