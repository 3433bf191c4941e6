//! Refusing a flood of SYNs without a cache miss for each.
//!
//! The table of flows could only say that a SYN is a retransmission, which ranks lower still, or was
//! admitted, which leaves a trace. So a SYN that is refused as a first attempt and has no trace needs
//! no visit. It is then not remembered; but a flood that fills the table within a second has pushed
//! most flows out before they retransmit anyway.

use super::{
    arrival::may_be_probe,
    join::may_be_join,
    outcome::{Outcome, Reason, Verdict},
};
use crate::{
    classify::classify,
    flow::Trace,
    maps::{FLOW_SLOTS, Maps, Nanos},
    packet::Packet,
    rules::Action,
};

/// Each CPU may fill the table once a second.
const VISIT_COST: Nanos = 1_000_000_000 / FLOW_SLOTS as Nanos;
/// The longest kernel tick.
const VISIT_BURST: Nanos = 10_000_000;

/// `None` leaves the SYN to [`admit`](super::admit), which would refuse whatever this does.
#[inline(always)]
pub fn refuse_flood(maps: &impl Maps, packet: &Packet) -> Option<Outcome> {
    let now = maps.now();
    if may_be_join(packet) || maps.trace(Trace::slot_of(packet))?.is_fresh(now) {
        return None;
    }
    // As in a bucket, the time up to which visits have been spent; but this CPU's alone.
    let visits = maps.visits()?;
    if visits.get() <= now + VISIT_BURST {
        visits.set(visits.get().max(now) + VISIT_COST);
        return None;
    }
    let (rules, tuple) = (maps.rules()?, &packet.tuple);
    let port = rules.port(maps.zone(), true, tuple.destination_port(), tuple.destination)?;
    let service = port.service();
    let source = rules.source(tuple.source, service)?;
    // A quota must count the attempt, and does not count a retransmission.
    if source.is_exempt() || source.group().is_some() || may_be_probe(maps, port, source) {
        return None;
    }
    let (tier, marking) = classify(rules, port, source, packet.dscp);
    let (settings, gate) = (rules.service(service), maps.gate(service)?);
    // As if it were the quietest source, where the tier is shared fairly.
    let allowance = gate.meter.allowance(tier, false).saturating_add(gate.meter.quiet_lead_ns);
    if settings.dry_run != 0
        || settings.is_asked()
        || settings.action(tier) != Action::Drop
        || gate.admits(&maps.shared(service)?.bucket, now, tier, allowance)
    {
        return None;
    }
    maps.count(service, |counters| {
        counters.markings[marking as usize % 8] += 1;
        counters.tiers[tier.index()].shed += 1;
    });
    let (service, tier) = (Some(service), Some(tier));
    Some(Outcome { verdict: Verdict::Drop, reason: Reason::Refused, service, tier, is_turn: false })
}
