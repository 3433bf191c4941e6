//! Later segments of a connection: the end of its handshake, a 503 exchange, or its inherited mark.

use super::{
    arrival::{Arrival, features, pass_as, report},
    outcome::{Outcome, Reason},
    responder,
};
use crate::{
    Tier,
    bucket::sample_is_due,
    classify::presumed_tier,
    flow::{Flow, Seen},
    maps::{Maps, Sample, Settings},
    packet::{Frame, Headers},
    rules::ServiceId,
};

/// Handles a TCP segment that is not a new connection.
#[inline(always)]
pub fn segment(
    frame: &(impl Frame + ?Sized),
    maps: &impl Maps,
    headers: &Headers,
    completed: Option<(ServiceId, Tier)>,
) -> Outcome {
    let established = Outcome::pass(Reason::Established);
    let Ok(arrival) = Arrival::read(frame, maps, headers) else { return established };
    let Arrival { rules, packet, port } = &arrival;
    let service = port.service();
    if let Some((watched_service, tier)) = completed
        && watched_service == service
    {
        maps.count(service, |counters| counters.tiers[tier.index()].completed += 1);
        if let (Some(shared), Some(gate)) = (maps.shared(service), maps.gate(service)) {
            let (now, queue) = (maps.now(), &maps.all_services().handshake_samples);
            gate.complete(&shared.bucket, now, tier);
            if sample_is_due(&shared.next_handshake_sample, queue, now) {
                report(maps, &packet.tuple, service, tier, Sample::HANDSHAKE);
            }
        }
    }
    if features(maps) & Settings::RESPONDER != 0
        && let Some(verdict) =
            responder::continue_exchange(frame, maps, rules, (headers, packet), service)
    {
        return Outcome {
            verdict,
            reason: Reason::Exchange,
            service: Some(service),
            ..established
        };
    }
    match inherited_tier(maps, &arrival) {
        Some(tier) => Outcome { verdict: pass_as(rules, *port, tier), ..established },
        None => established,
    }
}

/// Under SYN cookies a socket takes its mark from the final ACK, so that must carry the tier too.
/// A flood may have pushed the SYN out of the table; the rules then stand in for it, so that a
/// client's own mark never reaches the server.
#[inline(always)]
fn inherited_tier(maps: &impl Maps, arrival: &Arrival) -> Option<Tier> {
    let Arrival { rules, packet, port } = arrival;
    if rules.service(port.service()).inherit == 0 {
        return None;
    }
    let hash = maps.settings()?.keys.hash(&packet.tuple, packet.seq.wrapping_sub(1));
    let flow = Flow::new(maps.flow(hash.flow_slot())?, hash);
    if let Seen::Admitted { tier, as_retry } = flow.recall(maps.now()) {
        return Some(if as_retry { tier.for_retry() } else { tier });
    }
    Some(presumed_tier(rules, *port, arrival.source(maps)?, packet.dscp))
}
