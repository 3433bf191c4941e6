//! Refusing a flood of SYNs without a cache miss for each.
//!
//! The table of flows could only say that a SYN is a retransmission, which ranks lower still, or was
//! admitted, which leaves a trace. So a SYN that is refused as a first attempt and has no trace needs
//! no visit. It is then not remembered; but a flood that fills the table within a second has pushed
//! most flows out before they retransmit anyway.

use super::{
    arrival::{Arrival, may_be_probe},
    join::may_be_join,
    outcome::{Outcome, Reason, Verdict},
};
use crate::{
    classify::{classify, presumed_tier},
    flow::Trace,
    maps::{FLOW_SLOTS, Maps, Nanos},
    packet::{Frame, Headers},
    rules::Source,
};

/// Each CPU may fill the table once a second.
const VISIT_COST: Nanos = 1_000_000_000 / FLOW_SLOTS as Nanos;
/// The longest kernel tick.
const VISIT_BURST: Nanos = 10_000_000;

/// Whether a SYN that [`refuse_flood`] has left is refused as a first attempt, with no visit. Its tier is
/// wholly shed, so charging a retransmission to a quota again demotes nothing that would get in.
#[inline(always)]
pub(super) fn skips_table(
    maps: &impl Maps,
    arrival: &Arrival,
    source: Source,
    now: Nanos,
) -> Option<bool> {
    let Arrival { rules, ref packet, port } = *arrival;
    Some(
        maps.visits()?.get() > now + VISIT_BURST
            && presumed_tier(rules, port, source, packet.dscp)
                > maps.gate(port.service())?.keep_tier(now)?
            && !maps.trace(Trace::slot_of(packet))?.is_left(now),
    )
}

/// `None` leaves the SYN to [`admit`](super::admit), which would refuse whatever this does.
#[inline(always)]
pub fn refuse_flood(
    frame: &(impl Frame + ?Sized),
    maps: &impl Maps,
    headers: &Headers,
) -> Option<Outcome> {
    let (visits, now) = (maps.visits()?, maps.now());
    // As in a bucket, the time up to which visits have been spent; but this CPU's alone.
    if visits.get() <= now + VISIT_BURST {
        visits.set(visits.get().max(now) + VISIT_COST);
        return None;
    }
    // No call or shared word comes between reading the packet and using it, so it stays in registers.
    let (rules, packet) = (maps.rules()?, frame.packet(headers)?);
    if may_be_join(&packet) {
        return None;
    }
    let (tuple, trace) = (&packet.tuple, Trace::slot_of(&packet));
    let port =
        rules.port(maps.zone(), true, tuple.destination_port(), maps.home(tuple.destination))?;
    let service = port.service();
    let source = rules.source(tuple.source, service)?;
    let (tier, marking) = classify(rules, port, source, packet.dscp);
    // A quota must count the attempt.
    if source.is_exempt()
        || source.group().is_some()
        || may_be_probe(maps, port, source)
        || !rules.service(service).simply_drops(tier)
        || maps.trace(trace)?.is_left(now)
    {
        return None;
    }
    let gate = maps.gate(service)?;
    // As if it were the quietest source, where the tier is shared fairly.
    let allowance =
        Nanos::from(gate.meter.allowance(tier, false)) + Nanos::from(gate.meter.quiet_lead_ns);
    if gate.admits(&maps.shared(service)?.bucket, now, tier, allowance) {
        return None;
    }
    maps.count(service, |counters| {
        counters.markings[marking as usize % 8] += 1;
        counters.tiers[tier.index()].shed += 1;
    });
    let (service, tier) = (Some(service), Some(tier));
    Some(Outcome { verdict: Verdict::Drop, reason: Reason::Refused, service, tier, is_turn: false })
}
