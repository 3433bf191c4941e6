//! Ending a connection whose request was refused. The client is answered here, and the daemon is told
//! to close the server's socket, since a frame can go only one way.

use super::{
    arrival::{Arrival, report},
    outcome::Verdict,
    responder,
};
use crate::{
    Tier,
    connection::{Hold, Slot, millis},
    maps::{Maps, Sample},
    packet::{ACK, FIN, Frame, Headers, PSH, Packet, RST},
    reply::{self, Reply},
};

/// A client's segment, and its connection.
pub(super) struct Data<'a, F: ?Sized> {
    pub frame: &'a F,
    pub headers: &'a Headers,
    pub packet: &'a Packet,
    pub slot: &'a Slot,
}

#[inline(always)]
pub(super) fn mark(maps: &impl Maps, arrival: &Arrival, slot: &Slot, retry_after: u16) {
    slot.retry_after.set(retry_after);
    slot.judged_at.set(arrival.packet.ack);
    slot.touched.set(millis(maps.now()));
    slot.hold.set(Hold::CUT);
    let tier = Tier::from_bits(slot.held_tier.get().into());
    report(maps, &arrival.packet.tuple, arrival.port.service(), tier, Sample::CUT);
}

#[inline(always)]
fn may_reply<F: Frame + ?Sized>(maps: &impl Maps, arrival: &Arrival, data: &Data<F>) -> bool {
    let service = arrival.port.service();
    let may = responder::may_reply(data.frame, data.headers, data.packet)
        && responder::has_budget(maps, arrival.rules, service, maps.now(), true);
    if !may {
        maps.count(service, |counters| counters.replies_dropped += 1);
    }
    may
}

/// With no reply to spare the request stays held, unless it `must_end`.
#[inline(always)]
pub(super) fn end<F: Frame + ?Sized>(
    maps: &impl Maps,
    arrival: &Arrival,
    data: &Data<F>,
    has_503: bool,
    must_end: bool,
) -> Verdict {
    let (service, replies) = (arrival.port.service(), may_reply(maps, arrival, data));
    if replies || must_end {
        let wait = responder::retry_after(arrival.rules, service, data.packet.seq);
        mark(maps, arrival, data.slot, if has_503 { wait } else { 0 });
    }
    if !replies {
        return Verdict::Drop;
    }
    maps.count(service, |counters| {
        counters.responses_503 += u64::from(has_503);
        counters.resets += u64::from(!has_503);
    });
    Verdict::reply(maps, reply_to(data))
}

/// For the segments that follow. The client's own retransmissions repair the loss of a reply.
#[inline(always)]
pub(super) fn answer<F: Frame + ?Sized>(
    maps: &impl Maps,
    arrival: &Arrival,
    data: &Data<F>,
) -> Verdict {
    let is_due = data.packet.payload_len != 0 || data.packet.flags & FIN != 0;
    if is_due && may_reply(maps, arrival, data) {
        Verdict::reply(maps, reply_to(data))
    } else {
        Verdict::Drop
    }
}

#[inline(always)]
fn reply_to<F: Frame + ?Sized>(&Data { packet, slot, .. }: &Data<F>) -> Reply {
    let (retry_after, start) = (slot.retry_after.get(), slot.judged_at.get());
    let ack =
        packet.seq.wrapping_add(u32::from(packet.payload_len) + u32::from(packet.flags & FIN));
    if retry_after == 0 {
        Reply::bare(RST, packet.ack, 0)
    } else if packet.ack.wrapping_sub(start) > reply::response_len(retry_after) {
        Reply::bare(ACK, packet.ack, ack)
    } else {
        Reply { retry_after, ..Reply::bare(FIN | PSH | ACK, start, ack) }
    }
}
