//! Following one connection's segments: which have new bytes for its reader, and how it ends.

use super::{
    report,
    segment::Segment,
    slot::{Slot, millis},
    tracker::{Place, Span, Tracker},
};
use crate::{
    Tier,
    classify::presumed_tier,
    flow::{Flow, Seen},
    mptcp::Mptcp,
    packet::{ACK, FIN, PSH, RST, is_after},
    protocol::{Marks, Protocol, Stream},
    rules::{MaybeTier, Port},
};

/// A request's head and its body may come as two pieces in quick succession.
const FREE_PIECES: u8 = 2;
/// No path cuts a long write into shorter segments than this.
const SHORTEST_PIECE: u32 = 500;
/// A WebSocket's ping is no longer than this under TLS, and comes after a silence.
const LONGEST_PING: u32 = 160;
const PING_AFTER_MILLIS: u32 = 200;

/// A segment, and the slot of its connection.
pub(super) struct Connection<'a, T> {
    pub tracker: &'a T,
    pub segment: &'a Segment,
    pub slot: &'a Slot,
    pub place: Place,
}

impl<T: Tracker> Connection<'_, T> {
    #[inline(always)]
    fn apply(&self, marks: Marks) {
        self.tracker.apply(self.place, marks, self.segment.len);
    }

    #[inline(always)]
    pub fn release(&self) {
        self.apply(Marks::DROPPED);
        self.slot.fingerprint.set(0);
    }

    /// Whether the sender closes an MPTCP connection in the middle of a reported request.
    #[inline(always)]
    fn is_data_fin(&self) -> bool {
        self.slot.is_multipath.get()
            && self.slot.is_pending.get()
            && self.tracker.mptcp() == Mptcp::DATA_FIN
    }

    /// Whether the segment goes beyond what has been seen of its direction.
    #[inline(always)]
    fn advances(&self, stream: &Stream) -> bool {
        let end = self.segment.end();
        let is_news = end != self.segment.seq && is_after(end, stream.end.get());
        if is_news {
            // A gap does not matter within what the reader skips.
            let seq = self.segment.seq;
            if is_after(seq, stream.end.get()) && !is_after(stream.next.get(), seq) {
                self.bridge_gap(stream, seq);
            }
            stream.end.set(end);
        }
        is_news
    }

    #[inline(always)]
    pub fn hear_client(&self, port: Port) -> Option<()> {
        let Self { tracker, segment, slot, .. } = *self;
        if slot.is_closed.get() || segment.flags & (ACK | RST) == 0 {
            return None;
        }
        if segment.flags & RST != 0 {
            slot.is_closed.set(true);
            self.apply(Marks::CANCELLED);
            return None;
        }
        if slot.dialog.protocol.get() == Protocol::RESTING {
            self.wake()?;
        }
        if is_after(segment.ack, slot.server.end.get()) {
            // The server's data has left by another way.
            self.release();
            return None;
        }
        if slot.tier.get().get().is_none() {
            slot.tier.set(MaybeTier::new(self.tier(port)));
        }
        let (is_in_order, is_data_fin) =
            (!is_after(segment.seq, slot.client.end.get()), self.is_data_fin());
        let is_news = self.advances(&slot.client);
        if is_news && segment.len != 0 {
            if slot.is_multipath.get() && report::may_be_refused(tracker, slot) {
                tracker.count(port.service(), |counters| counters.untracked += 1);
            }
            if slot.heard.get() != slot.server.end.get() {
                self.begin_turn();
            }
            self.measure(is_in_order);
            // Within a record of TLS, which its reader skips.
            let goes_on = slot.dialog.protocol.get() == Protocol::TLS
                && is_after(slot.client.next.get(), segment.seq)
                && slot.dialog.owed() != 0;
            self.read(
                &slot.client,
                (Marks::GUESSED | Marks::ENCRYPTED | Marks::ASKED).when(goes_on),
            );
            slot.ping_len.set(0);
        }
        if is_data_fin || is_news && segment.flags & FIN != 0 {
            self.apply(Marks::GAVE_UP);
        }
        Some(())
    }

    /// Takes up a resting connection where it now is, if this may begin a request that is wanted. Until
    /// then its slot is only read, which spares the two directions' CPUs from contending for it.
    #[inline(always)]
    fn wake(&self) -> Option<()> {
        let Self { tracker, segment, slot, .. } = *self;
        let is_news = segment.len != 0 && !is_after(slot.client.end.get(), segment.seq);
        (is_news && report::is_wanted(tracker, slot, segment.ack)).then(|| {
            slot.client.end.set(segment.seq);
            slot.server.end.set(segment.ack);
            slot.heard.set(segment.ack.wrapping_sub(1));
        })
    }

    /// The tier that its SYN was admitted at. A quota applies to each request anew, so what that made
    /// of the SYN must not stick.
    #[inline(always)]
    fn tier(&self, port: Port) -> Option<Tier> {
        let Self { tracker, segment, .. } = *self;
        let rules = tracker.rules()?;
        let source = rules.source(segment.tuple.source, port.service())?;
        let syn = tracker.keys()?.hash(&segment.tuple, segment.seq.wrapping_sub(1));
        Some(match Flow::new(tracker.flow(syn.flow_slot())?, syn).recall(tracker.now()) {
            Seen::Admitted { tier, .. } if source.group().is_none() => tier,
            _ => presumed_tier(rules, port, source, segment.dscp),
        })
    }

    /// The client sends data after the server has.
    #[inline(always)]
    fn begin_turn(&self) {
        let Self { tracker, segment, slot, .. } = *self;
        slot.heard.set(slot.server.end.get());
        slot.is_new.set(slot.is_paid_for(tracker.now()));
        slot.touched.set(millis(tracker.now()));
        slot.pieces.set(FREE_PIECES);
        slot.doubts.set(slot.doubts.get().saturating_sub(1));
        if slot.client_is_whole.get() {
            slot.last_len.set(0);
            slot.turn_len.set(0);
        }
        let protocol = slot.dialog.protocol.get();
        let is_untimed = protocol == Protocol::LOST || slot.dialog.is_on_probation.get();
        if is_untimed {
            self.apply(Marks::BEGUN | Marks::UNTIMED);
        }
        if is_untimed || matches!(protocol, Protocol::OLDER | Protocol::UNKNOWN | Protocol::RESTING)
        {
            slot.client.restart(segment.seq, Stream::RESUMING);
        } else if protocol.is_text()
            && slot.dialog.is_idle()
            && slot.client.state.get() == Stream::BETWEEN_MESSAGES
            && !report::is_wanted(tracker, slot, slot.heard.get())
        {
            slot.dialog.protocol.set(Protocol::RESTING);
        }
    }

    /// A sender pushes at the end of each write, and a long one comes in equal pieces.
    #[inline(always)]
    fn measure(&self, is_in_order: bool) {
        let (slot, len) = (self.slot, self.segment.len.min(u16::MAX.into()));
        let is_piece = len == slot.last_len.get().into() && len >= SHORTEST_PIECE;
        slot.client_is_whole.set(is_in_order && self.segment.flags & PSH != 0 && !is_piece);
        slot.last_len.set(len as u16);
        slot.turn_len.set(slot.turn_len.get().saturating_add(len as u16));
    }

    #[inline(always)]
    pub fn hear_server(&self) -> Option<()> {
        let Self { tracker, segment, slot, .. } = *self;
        if slot.dialog.protocol.get() == Protocol::RESTING && segment.flags & (FIN | RST) == 0 {
            return None;
        }
        if segment.flags & ACK != 0 && is_after(segment.ack, slot.client.end.get()) {
            // The client's data has come by another way.
            slot.client.end.set(segment.ack);
            self.bridge_gap(&slot.client, segment.ack);
        }
        let (is_data_fin, is_news) = (self.is_data_fin(), self.advances(&slot.server));
        if is_news && segment.len != 0 {
            let may_be_ping =
                segment.len <= LONGEST_PING && slot.idle_millis(tracker.now()) >= PING_AFTER_MILLIS;
            slot.ping_len.set(if may_be_ping { segment.len as u8 } else { 0 });
            slot.server_is_whole.set(segment.flags & PSH != 0);
            self.read(&slot.server, Marks::NONE);
        }
        if is_data_fin || segment.flags & RST != 0 || is_news && segment.flags & FIN != 0 {
            slot.is_closed.set(true);
            self.apply(Marks::CLOSED | Marks::FAILED.when(segment.flags & RST != 0));
        }
        Some(())
    }

    /// Some bytes before `seq` have gone unseen.
    #[inline(always)]
    fn bridge_gap(&self, stream: &Stream, seq: u32) {
        let protocol = self.slot.dialog.protocol.get();
        stream.next.set(seq);
        if protocol.is_read() && (!protocol.is_guessed() || protocol == Protocol::TLS) {
            self.apply(Marks::LOST);
        }
    }

    /// Gives the payload to the reader, and acts on what that finds as well as on `marks`.
    #[inline(always)]
    fn read(&self, stream: &Stream, marks: Marks) {
        let Self { tracker, segment, slot, place } = *self;
        if !slot.dialog.protocol.get().is_read() && stream.state.get() != Stream::RESUMING {
            return;
        }
        let span = Span { seq: segment.seq, offset: segment.payload, len: segment.len };
        tracker.read(
            place,
            span,
            marks | Marks::CROSSED.when(segment.ack != slot.server.end.get()),
        );
    }
}
