//! What both directions show of a connection: whether HTTP's answers are complete, whether TLS has
//! sent its tickets, and whether PostgreSQL is within a transaction.

use super::{
    framing::{BLOCK, Block, Framer, Traits},
    slot::{Shape, Slot},
    table, tls,
};
use crate::{
    flow::Keys,
    packet::{PSH, Packet, is_after},
    timing::{Content, RecordKind, Segment, Side, is_in_transaction},
};

/// Steps for one segment: enough for a head of 8 KiB.
const MAX_STEPS: u32 = 128;

/// Where an HTTP connection stands, as a client's segment arrives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Unknown,
    /// The segment is in the middle of a request.
    Asking,
    /// The client does not have all of the earlier answers.
    Answering,
    Settled,
}

#[inline(always)]
pub(crate) fn standing(slot: &Slot, packet: &Packet) -> Standing {
    let [requests, responses] = &slot.framers;
    if slot.shape.get() != Shape::HTTP
        || requests.is_lost()
        || is_after(slot.end.get(), requests.next.get())
    {
        Standing::Unknown
    } else if !requests.is_between_messages() || requests.next.get() != slot.end.get() {
        Standing::Asking
    } else if responses.is_lost() || is_after(packet.ack, responses.next.get()) {
        Standing::Unknown
    } else if responses.is_between_messages()
        && responses.next.get() == packet.ack
        && responses.ended.get() == requests.ended.get()
    {
        Standing::Settled
    } else {
        Standing::Answering
    }
}

/// Whether ending the connection could cut an answer to what was admitted.
#[inline(always)]
pub(crate) fn is_answering(slot: &Slot, packet: &Packet) -> bool {
    is_after(slot.framers[1].next.get(), packet.ack)
        || standing(slot, packet) == Standing::Answering
}

/// Access to the table, and to the payload of the segment.
pub trait Ledger {
    fn slot(&self, slot: u32) -> Option<&Slot>;
    fn content(&self, segment: &Segment) -> Content;
    /// Fills the start of `block` with `len` bytes, from one to [`BLOCK`], at an offset in the frame.
    fn load(&self, offset: u32, len: usize, block: &mut Block) -> Option<()>;
    /// Calls [`step`].
    fn step(&self, slot: u32, side: Side, span: Span) -> Option<()>;
}

/// A payload, by its first sequence number, its offset in the frame and its length.
#[derive(Clone, Copy)]
pub struct Span {
    pub seq: u32,
    pub offset: u32,
    pub len: u32,
}

/// Notes a segment that has passed. `None` only says that it went no further.
#[inline(always)]
pub fn note(ledger: &impl Ledger, keys: &Keys, side: Side, segment: &Segment) -> Option<()> {
    let Segment { seq, payload: offset, len, .. } = *segment;
    if len == 0 {
        return None;
    }
    let (slot, number) = table::find(keys.hash(&segment.tuple, 0), |at| ledger.slot(at))?;
    let responses = &slot.framers[1];
    if side == Side::Server && (slot.shape.get() != Shape::HTTP || responses.is_lost()) {
        // With no messages to follow, it keeps how far the server has got. More follows what is not pushed.
        let end = seq.wrapping_add(len + u32::from(segment.flags & PSH == 0));
        responses.lose();
        if !is_after(responses.next.get(), end) {
            responses.next.set(end);
        }
    }
    match (slot.shape.get(), side) {
        (Shape::HTTP, _) => {
            (0..MAX_STEPS).try_for_each(|_| ledger.step(number, side, Span { seq, offset, len }))
        }
        (Shape::TLS, Side::Server) => note_tickets(ledger, slot, segment),
        (Shape::OTHER | Shape::POSTGRES, Side::Server) => note_transaction(ledger, slot, segment),
        _ => None,
    }
}

/// Tickets come first and have one length, so a record of another is the answer.
#[inline(always)]
fn note_tickets(ledger: &impl Ledger, slot: &Slot, segment: &Segment) -> Option<()> {
    if slot.doubts.get() == 0 || is_after(slot.heard.get(), segment.seq) {
        return None;
    }
    let records = ledger.content(segment).records();
    for record in records.filter(|it| it.kind == RecordKind::Data && it.len > tls::KEY_UPDATE) {
        match slot.ticket_len.get() {
            0 => slot.ticket_len.set(record.len),
            len if len != record.len => slot.doubts.set(0),
            _ => {}
        }
    }
    Some(())
}

/// An answer of PostgreSQL's that does not say otherwise leaves a login or a `COPY` unfinished.
#[inline(always)]
fn note_transaction(ledger: &impl Ledger, slot: &Slot, segment: &Segment) -> Option<()> {
    let mut block = Block::default();
    if let Some(before) = segment.len.checked_sub(6) {
        ledger.load(segment.payload + before, 6, &mut block)?;
    }
    let [ending @ .., _, _] = block.0[0].to_ne_bytes();
    let is_unfinished = is_in_transaction(ending).unwrap_or(slot.shape.get() == Shape::POSTGRES);
    let end = segment.seq.wrapping_add(segment.len);
    (is_unfinished && is_after(end, slot.heard.get())).then(|| slot.unfinished_at.set(end))
}

/// Reads the next block of an HTTP payload. `None` if there is no more to read.
#[inline(always)]
pub fn step(ledger: &impl Ledger, slot: u32, side: Side, span: Span) -> Option<()> {
    let slot = ledger.slot(slot)?;
    let framer = if side == Side::Client { &slot.framers[0] } else { &slot.framers[1] };
    if is_after(span.seq, framer.next.get()) {
        framer.lose();
    }
    let at = framer.next.get().wrapping_sub(span.seq);
    if framer.is_lost() || at >= span.len {
        return None;
    }
    let (mut block, len) = (Block::default(), ((span.len - at) as usize).min(BLOCK));
    ledger.load(span.offset + at, len, &mut block)?;
    if framer.is_between_messages() {
        let start = [block.0[0].to_ne_bytes(), block.0[1].to_ne_bytes()];
        let traits = match side {
            Side::Client => begin_request(&slot.framers, start[0]),
            Side::Server => begin_response(slot, start).filter(|_| len >= 12),
        };
        framer.begin_message(traits.or_else(|| {
            framer.lose();
            None
        })?);
    }
    framer.read(&block, len);
    Some(())
}

#[inline(always)]
fn begin_request([requests, responses]: &[Framer; 2], start: [u8; 8]) -> Option<Traits> {
    let is_head = matches!(start, [b'H', b'E', b'A', b'D', ..]);
    if (is_head || requests.is_head.get() != 0) && requests.ended.get() != responses.ended.get() {
        // There is no room to remember which of several answers has no body.
        responses.lose();
    }
    requests.is_head.set(is_head.into());
    start[0].is_ascii_uppercase().then_some(Traits::REQUEST)
}

#[inline(always)]
fn begin_response(slot: &Slot, [version, status]: [[u8; 8]; 2]) -> Option<Traits> {
    let is_http = matches!(version, [b'H', b'T', b'T', b'P', ..]);
    match status {
        [_, b'1', b'0', b'1', ..] if is_http => {}
        [_, b'1', ..] if is_http => return Some(Traits::INTERIM),
        [_, b'2' | b'3', b'0', b'4', ..] if is_http => return Some(Traits::BODILESS),
        _ if is_http && slot.framers[0].is_head.get() != 0 => return Some(Traits::BODILESS),
        _ if is_http => return Some(Traits::RESPONSE),
        _ => {}
    }
    slot.shape.set(Shape::UPGRADED);
    None
}
