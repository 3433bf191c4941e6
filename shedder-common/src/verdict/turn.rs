//! The verdict on a segment of an open connection, where requests are shed.
//!
//! It acts only where the tracker is sure that a request begins. In doubt, a segment passes.

use super::{
    arrival::{Arrival, has_token, report},
    cut::{self, Data},
    outcome::{Outcome, Reason, Verdict},
};
use crate::{
    Tier,
    bucket::sample_is_due,
    connection::{Hold, Slot, millis, table},
    maps::{Maps, Sample},
    packet::{ACK, FIN, Frame, Headers, Packet, RST, SYN, is_after},
    quota,
    rules::Action,
};

/// A segment this far past what was admitted is not the connection's own.
const LONGEST_REQUEST: u32 = 1 << 24;

#[inline(always)]
fn slot_of<'m>(maps: &'m impl Maps, packet: &Packet) -> Option<&'m Slot> {
    let hash = maps.settings()?.keys.hash(&packet.tuple, 0);
    let (slot, _) = table::find(hash, |at| maps.connection(at))?;
    (slot.hold.get() != Hold::NONE || slot.is_followed_by(packet)).then_some(slot)
}

/// Whether [`turn`] would do nothing, as for an acknowledgement.
#[inline(always)]
pub(super) fn is_idle(maps: &impl Maps, packet: &Packet) -> bool {
    slot_of(maps, packet).is_none()
}

/// `None` leaves the segment alone.
#[inline(always)]
pub fn turn(frame: &(impl Frame + ?Sized), maps: &impl Maps, headers: &Headers) -> Option<Outcome> {
    let arrival = Arrival::read(frame, maps, headers).ok()?;
    let (packet, service) = (&arrival.packet, arrival.port.service());
    if !arrival.rules.has_turns(packet.tuple.destination_port(), service, maps.passing_features())
        || packet.flags & SYN != 0
    {
        return None;
    }
    let slot = slot_of(maps, packet)?;
    let (hold, data) = (slot.hold.get(), Data { frame, headers, packet, slot });
    let ahead =
        packet.seq.wrapping_add(packet.payload_len.into()).wrapping_sub(slot.client.end.get());
    if ahead > LONGEST_REQUEST {
        return None;
    }
    if packet.flags & (ACK | RST) != ACK {
        if packet.flags & RST != 0 && matches!(hold, Hold::HELD | Hold::ABANDONED) {
            // The server takes no reset from beyond a held request, which may still be on its way.
            cut::mark(maps, &arrival, slot, 0);
        }
        return None;
    }
    let (verdict, reason) = if hold == Hold::CUT {
        (cut::answer(maps, &arrival, &data), Reason::Exchange)
    } else {
        let is_judged = if hold == Hold::NONE {
            let start = match packet.payload(frame, headers) {
                Some(&[a, b, c, d, e]) => u64::from_le_bytes([a, b, c, d, e, 0, 0, 0]),
                None => packet.payload::<1>(frame, headers)?[0].into(),
            };
            let is_reached = arrival.rules.service(service).sheds_requests()
                || maps.gate(service)?.holds_requests(maps.now()) && slot.is_surely_http1();
            is_reached && slot.begins_request(packet, start, maps.now())
        } else {
            packet.payload_len != 0 && ahead != 0 || packet.flags & FIN != 0
        };
        if !is_judged {
            return None;
        }
        judge(maps, &arrival, &data, hold != Hold::NONE)?
    };
    let is_judged = !matches!(reason, Reason::Exchange | Reason::Held);
    let tier = is_judged.then(|| Tier::from_bits(slot.held_tier.get().into()));
    Some(Outcome { verdict, reason, service: Some(service), tier, is_turn: is_judged })
}

/// Starts a request: its tier after the quota, and its time.
#[inline(always)]
fn begin(maps: &impl Maps, arrival: &Arrival, slot: &Slot) -> Option<()> {
    let (source, now, mut tier) = (arrival.source(maps)?, maps.now(), slot.tier());
    if source.is_exempt() {
        tier = Tier::P0;
    } else if let Some(group) = source.group() {
        let quotas = &arrival.rules.quotas[group.index()];
        tier = quota::charge(quotas, maps.group_shared(group)?, now, tier);
    }
    slot.held_tier.set(tier as u8);
    slot.touched.set(millis(now));
    Some(())
}

#[inline(always)]
fn judge<F: Frame + ?Sized>(
    maps: &impl Maps,
    arrival: &Arrival,
    data: &Data<F>,
    is_held: bool,
) -> Option<(Verdict, Reason)> {
    let (&Data { packet, slot, .. }, service) = (data, arrival.port.service());
    if !is_held {
        begin(maps, arrival, slot)?;
    }
    let (settings, gate, shared) =
        (arrival.rules.service(service), maps.gate(service)?, maps.shared(service)?);
    let (tier, now) = (Tier::from_bits(slot.held_tier.get().into()), maps.now());
    let closes = packet.flags & FIN != 0;
    if is_held && closes {
        slot.hold.set(Hold::ABANDONED);
    }
    let max_hold = settings.max_hold_millis.max(gate.meter.max_hold_millis.into());
    let is_overdue = slot.idle_millis(now) >= max_hold;
    let (may_cut, is_dry_run) = (slot.may_end_at(packet), settings.dry_run != 0);

    let is_admitted = if slot.hold.get() == Hold::ABANDONED {
        false
    } else if gate.is_open(now) || max_hold == 0 || is_held && is_dry_run {
        true
    } else if is_overdue {
        !may_cut
    } else if is_after(packet.seq, slot.client.end.get()) {
        // The first piece speaks for the request.
        return Some((Verdict::Drop, Reason::Held));
    } else {
        let allowance = gate.meter.turn_allowance(tier, is_held);
        has_token(maps, (service, gate), (now, tier), allowance, || Some(packet.tuple.source))?
    };
    maps.count_turn(service, |counters| {
        let counters = &mut counters.tiers[tier.index()];
        counters.admitted += u64::from(is_admitted);
        counters.again += u64::from(is_held);
        counters.shed_again += u64::from(is_held && !is_admitted);
        let is_shed = !is_admitted && !is_held;
        counters.shed += u64::from(is_shed && !is_dry_run);
        counters.would_shed += u64::from(is_shed && is_dry_run);
    });
    if is_admitted || is_dry_run && !is_held {
        slot.judged_at.set(slot.client.end.get());
    }
    if is_admitted {
        gate.charge_turn(&shared.bucket, now, tier);
        slot.hold.set(Hold::NONE);
        return Some((Verdict::Pass, Reason::Admitted));
    }
    if !is_held {
        if sample_is_due(&shared.next_refusal_sample, &maps.all_services().refusal_samples, now) {
            report(maps, &packet.tuple, service, tier, Sample::REFUSAL);
        }
        if is_dry_run {
            return Some((Verdict::Pass, Reason::DryRun));
        }
        slot.hold.set(if closes { Hold::ABANDONED } else { Hold::HELD });
    }

    let action = settings.action(slot.tier());
    let must_end = is_overdue || slot.hold.get() == Hold::ABANDONED || slot.may_hide_transaction();
    let verdict = if may_cut && (must_end || action != Action::Drop) {
        cut::end(maps, arrival, data, action == Action::Http503 && slot.is_http1(), must_end)
    } else {
        Verdict::Drop
    };
    Some((verdict, if is_held { Reason::Held } else { Reason::Refused }))
}
