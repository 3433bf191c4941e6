//! The verdict on a new connection.

use super::{
    arrival::{Arrival, after_quota, has_token, pass_as, report},
    crossing::was_charged,
    flood,
    outcome::{Outcome, Reason, Verdict},
    responder,
};
use crate::{
    Tier,
    bucket::sample_is_due,
    classify::{Marking, classify, is_marked},
    connection::{Hold, table},
    counters::{ServiceCounters, TierCounters},
    flow::{Flow, FlowHash, Seen, Trace},
    maps::{Maps, Nanos, Sample, Settings},
    packet::{Frame, Headers, Packet},
    quic,
    rules::{Action, Port, Protocol, Rules, ServiceId, Source},
    watch::Handshake,
};

#[inline(always)]
fn count_datagram(counters: &mut ServiceCounters, packet: &Packet, merged: u16) {
    /// What the kernel charges a socket for a datagram beside its payload, at the least.
    const OVERHEAD: u64 = 768;
    counters.datagram_bytes += u64::from(packet.payload_len) + OVERHEAD * u64::from(merged);
}

/// A new connection, boiled down to what its verdict needs. BPF has ten registers, so the rare
/// steps read the packet again rather than keep it.
#[derive(Clone, Copy)]
struct Attempt<'a> {
    rules: &'a Rules,
    port: Port,
    source: Source,
    hash: FlowHash,
    now: Nanos,
    /// The tier of the first transmission, after trust and quota.
    first: Tier,
    retry: bool,
    /// A [`Marking`], as a number.
    marking: usize,
}

/// Decides on what may be a new connection.
#[inline(always)]
pub fn admit(frame: &(impl Frame + ?Sized), maps: &impl Maps, headers: &Headers) -> Outcome {
    let now = maps.now();
    let arrival = match Arrival::read(frame, maps, headers) {
        Ok(arrival) => arrival,
        Err(reason) => return Outcome::pass(reason),
    };
    let service = arrival.port.service();
    if !headers.tcp && was_charged(maps, &arrival.packet.tuple, now) == Some(true) {
        return Outcome::pass(Reason::AlreadyAdmitted);
    }
    if !headers.tcp
        && arrival.port.is(Protocol::Quic)
        && !quic::is_initial(frame, headers, &arrival.packet)
    {
        maps.count(service, |counters| {
            count_datagram(counters, &arrival.packet, frame.datagrams())
        });
        return Outcome::pass(Reason::Established);
    }
    match judge(frame, maps, headers, &arrival, now) {
        Some((verdict, reason, tier)) => {
            Outcome { verdict, reason, service: Some(service), tier: Some(tier), is_turn: false }
        }
        None => Outcome::pass(Reason::Unprotected),
    }
}

#[inline(always)]
fn judge(
    frame: &(impl Frame + ?Sized),
    maps: &impl Maps,
    headers: &Headers,
    arrival: &Arrival,
    now: Nanos,
) -> Option<(Verdict, Reason, Tier)> {
    let Arrival { rules, ref packet, port } = *arrival;
    let service = port.service();
    // What tells apart the connections of one tuple. Plain UDP makes no use of it.
    let serial =
        if headers.tcp { packet.seq } else { quic::source_id(frame, headers).unwrap_or(0) };
    let hash = maps.settings()?.keys.hash(&packet.tuple, serial);
    let source = arrival.source(maps)?;
    let flow = Flow::new(maps.flow(hash.flow_slot())?, hash);
    // Plain UDP has no flows: every datagram is a first attempt.
    let has_flow = if headers.tcp {
        flood::skips_table(maps, arrival, source, now) != Some(true)
    } else {
        port.is(Protocol::Quic)
    };

    let (first, retry, marking) = match if has_flow { flow.recall(now) } else { Seen::Never } {
        Seen::Admitted { tier, as_retry } => {
            let tier = if as_retry { tier.for_retry() } else { tier };
            return Some((pass_as(rules, port, tier), Reason::AlreadyAdmitted, tier));
        }
        _ if source.is_exempt() => (Tier::P0, false, Marking::Unexamined),
        Seen::Refused { tier, just_now } => {
            if !headers.tcp && just_now && is_shedding(maps, rules, service, now) {
                return Some((Verdict::Drop, Reason::Refused, tier));
            }
            (tier, true, Marking::Unexamined)
        }
        Seen::Never => {
            let (claimed, marking) = classify(rules, port, source, packet.dscp);
            // Where a proxy asks, quotas count the requests.
            let source = if rules.service(service).is_asked() { Source::default() } else { source };
            (after_quota(maps, rules, source, claimed, now), false, marking)
        }
    };
    // Each constant above would be a state of its own to the verifier, all the way to the end.
    let zero = maps.settings()?.zero;
    let (first, marking) = (Tier::from_bits(first as u64 ^ zero), marking as usize ^ zero as usize);
    let attempt = Attempt { rules, port, source, hash, now, first, retry, marking };
    let tier = if retry { first.for_retry() } else { first };
    let (shared, gate) = (maps.shared(service)?, maps.gate(service)?);
    let allowance = gate.meter.allowance(tier, retry && first == Tier::P3);
    let address = || Some(frame.packet(headers)?.tuple.source);
    let is_admitted = if rules.service(service).is_asked() {
        !(retry | is_marked(marking)) || gate.keep_tier(now).is_none_or(|keep| tier <= keep)
    } else if has_token(maps, (service, gate), (now, tier), allowance, address)? {
        gate.charge_attempts(&shared.bucket, (now, tier), attempts_in(frame, port), retry);
        true
    } else {
        false
    };
    if !is_admitted
        && sample_is_due(&shared.next_refusal_sample, &maps.all_services().refusal_samples, now)
    {
        report(maps, &frame.packet(headers)?.tuple, service, tier, Sample::REFUSAL);
    }
    if is_admitted || rules.service(service).dry_run != 0 {
        let reason = if is_admitted { Reason::Admitted } else { Reason::DryRun };
        return let_in(frame, maps, headers, attempt, tier, reason);
    }

    if has_flow {
        flow.remember_refused(now, first);
    }
    // The action suits the client, which does not change when it retransmits.
    let action = rules.service(service).action(first);
    let count = u64::from(attempts_in(frame, port));
    maps.count(service, |counters| count_attempt(counters, &attempt, tier).shed += count);
    if action == Action::Drop || !headers.tcp {
        return Some((Verdict::Drop, Reason::Refused, tier));
    }
    let reply = responder::refuse(
        frame,
        maps,
        rules,
        (headers, &frame.packet(headers)?),
        service,
        action,
        now,
    );
    Some((reply.unwrap_or(Verdict::Drop), Reason::Refused, tier))
}

/// Merged datagrams of plain UDP share a verdict, and each is an attempt.
#[inline(always)]
fn attempts_in(frame: &(impl Frame + ?Sized), port: Port) -> u16 {
    if port.is(Protocol::Udp) { frame.datagrams() } else { 1 }
}

/// Counts what is the same whatever the verdict, and returns the tier's counters for the rest.
#[inline(always)]
fn count_attempt<'c>(
    counters: &'c mut ServiceCounters,
    attempt: &Attempt,
    tier: Tier,
) -> &'c mut TierCounters {
    let in_tier = &mut counters.tiers[tier.index()];
    if attempt.retry {
        in_tier.retries += 1;
    } else {
        counters.markings[attempt.marking % 8] += 1;
    }
    in_tier
}

#[inline(always)]
fn let_in(
    frame: &(impl Frame + ?Sized),
    maps: &impl Maps,
    headers: &Headers,
    attempt: Attempt,
    tier: Tier,
    reason: Reason,
) -> Option<(Verdict, Reason, Tier)> {
    let Attempt { rules, port, source, hash, now, first, retry, .. } = attempt;
    if headers.tcp || port.is(Protocol::Quic) {
        Flow::new(maps.flow(hash.flow_slot())?, hash).remember_admitted(now, first, retry);
    }
    let packet = frame.packet(headers)?;
    let watched =
        headers.tcp && prepare_connection(maps, &Arrival { rules, packet, port }, now, first, tier);
    let reason = if source.is_exempt() { Reason::Exempt } else { reason };
    let count = u64::from(attempts_in(frame, port));
    maps.count(port.service(), |counters| {
        if !headers.tcp {
            count_datagram(counters, &packet, frame.datagrams());
        }
        counters.exempt += count * u64::from(reason == Reason::Exempt);
        let in_tier = count_attempt(counters, &attempt, tier);
        in_tier.admitted += count * u64::from(reason == Reason::Admitted);
        in_tier.would_shed += count * u64::from(reason == Reason::DryRun);
        in_tier.retries_admitted += u64::from(retry);
        in_tier.watched += u64::from(watched);
    });
    Some((pass_as(rules, port, tier), reason, tier))
}

#[inline(always)]
fn is_shedding(maps: &impl Maps, rules: &Rules, service: ServiceId, now: Nanos) -> bool {
    rules.service(service).dry_run == 0 && maps.gate(service).is_some_and(|gate| !gate.is_open(now))
}

/// Leaves what later packets and the daemon need to know of an admitted TCP connection.
/// Returns whether its handshake is watched.
#[inline(always)]
fn prepare_connection(
    maps: &impl Maps,
    Arrival { rules, packet, port }: &Arrival,
    now: Nanos,
    first: Tier,
    effective: Tier,
) -> bool {
    if let Some(trace) = maps.trace(Trace::slot_of(packet)) {
        trace.leave(now);
    }
    let evicts = rules.service(port.service()).evicts != 0;
    if let Some(settings) = maps.settings()
        && (evicts || settings.features & (Settings::RESPONDER | Settings::TURNS) != 0)
    {
        let hash = settings.keys.hash(&packet.tuple, 0);
        responder::forget(maps, hash);
        // Nothing that was done to an earlier connection with these ports concerns this one.
        if let Some((slot, _)) = table::find(hash, |at| maps.connection(at)) {
            slot.hold.set(Hold::NONE);
        }
        // Having been retransmitted does not make a connection cheaper to close.
        if evicts && let Some(slot) = maps.open(hash.open_slot()) {
            slot.set(hash.open_word(first));
        }
    }
    if rules.service(port.service()).is_asked() {
        return false;
    }
    let next_seq = packet.seq.wrapping_add(1 + u32::from(packet.payload_len));
    Handshake::new(packet.tuple.source.low as u32, packet.tuple.source_port(), next_seq).begin(
        maps,
        now,
        port.service(),
        effective,
    )
}
