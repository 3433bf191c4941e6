//! What happens to a frame.

use crate::{
    Dscp, Tier,
    classify::{Marking, classify},
    counters::{ServiceCounters, TierCounters},
    flow::{Flow, FlowHash, Seen},
    maps::{Maps, Nanos, Sample, Settings, sample_is_due},
    packet::{ACK, Frame, Headers, Packet, RST, SYN, Skip, Tuple, be16, be32},
    quota,
    reply::Reply,
    responder::{self, Turn},
    rules::{Action, Port, Protocol, Rules, ServiceId, Source},
    watch::Handshake,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    /// Pass with this DSCP, for `inherit`.
    Mark(Dscp),
    Drop,
    Reply(Reply),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Skipped(Skip),
    /// Not a new connection.
    Established,
    Unprotected,
    Exempt,
    Admitted,
    /// A retransmission of an admitted attempt.
    AlreadyAdmitted,
    /// Would have been refused.
    DryRun,
    Refused,
    /// A later segment of a connection that is being answered with a 503.
    Exchange,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub verdict: Verdict,
    pub reason: Reason,
    /// The service that the packet was for, where that was looked up.
    pub service: Option<ServiceId>,
    /// The effective tier of a new connection.
    pub tier: Option<Tier>,
}

impl Outcome {
    #[inline(always)]
    const fn pass(reason: Reason) -> Self {
        Self { verdict: Verdict::Pass, reason, service: None, tier: None }
    }
}

/// What a first look found that a packet needs. Most need nothing.
#[derive(Clone, Copy, Debug)]
pub enum Triage {
    Pass(Reason),
    /// It may be a new connection: see [`admit`].
    Attempt,
    /// It completed a watched handshake, or a feature looks at open connections: see [`follow`].
    Segment(Option<(ServiceId, Tier)>),
}

/// Decides a frame's fate, and records it. The XDP program calls the same steps one by one.
pub fn decide(frame: &(impl Frame + ?Sized), maps: &impl Maps) -> Outcome {
    let headers = match locate(frame, maps) {
        Ok(headers) => headers,
        Err(skip) => return Outcome::pass(Reason::Skipped(skip)),
    };
    match triage(frame, maps, &headers) {
        Triage::Pass(reason) => Outcome::pass(reason),
        Triage::Attempt => admit(frame, maps, &headers),
        Triage::Segment(completed) => follow(frame, maps, &headers, completed),
    }
}

#[inline(always)]
pub fn locate(frame: &(impl Frame + ?Sized), maps: &impl Maps) -> Result<Headers, Skip> {
    let located = Headers::locate(frame);
    if matches!(located, Err(Skip::Unparsed)) {
        maps.count_unparsed();
    }
    located
}

#[inline(always)]
fn unparsed(maps: &impl Maps) -> Reason {
    maps.count_unparsed();
    Reason::Skipped(Skip::Unparsed)
}

#[inline(always)]
fn features(maps: &impl Maps) -> u64 {
    maps.settings().map_or(0, |settings| settings.features)
}

/// The whole cost of an established packet: no clock, no rules, two cached words.
#[inline(always)]
pub fn triage(frame: &(impl Frame + ?Sized), maps: &impl Maps, headers: &Headers) -> Triage {
    if !headers.tcp {
        let wanted = features(maps) & Settings::DATAGRAMS != 0;
        return if wanted { Triage::Attempt } else { Triage::Pass(Reason::Unprotected) };
    }
    let Some(tcp) = frame.bytes::<20>(headers.transport) else {
        return Triage::Pass(unparsed(maps));
    };
    let flags = tcp[13];
    if flags & (SYN | ACK) == SYN {
        return Triage::Attempt;
    }
    // A reset in reply to a SYN-ACK has the same sequence number as a final ACK.
    let completed = if flags & RST == 0 {
        Handshake::new(headers.source_tail, be16(tcp, 0), be32(tcp, 4)).complete(maps)
    } else {
        None
    };
    if completed.is_some() || features(maps) & (Settings::RESPONDER | Settings::INHERIT) != 0 {
        Triage::Segment(completed)
    } else {
        Triage::Pass(Reason::Established)
    }
}

/// A packet to a protected port.
struct Arrival<'a> {
    rules: &'a Rules,
    packet: Packet,
    port: Port,
}

impl<'a> Arrival<'a> {
    #[inline(always)]
    fn read(
        frame: &(impl Frame + ?Sized),
        maps: &'a impl Maps,
        headers: &Headers,
    ) -> Result<Self, Reason> {
        let Some(packet) = Packet::read(frame, headers) else { return Err(unparsed(maps)) };
        let Some(rules) = maps.rules() else { return Err(Reason::Unprotected) };
        let tuple = &packet.tuple;
        match rules.port(headers.tcp, tuple.destination_port(), tuple.destination) {
            Some(port) => Ok(Self { rules, packet, port }),
            None => Err(Reason::Unprotected),
        }
    }

    #[inline(always)]
    fn source(&self) -> Option<Source> {
        self.rules.source(self.packet.tuple.source, self.port.service())
    }
}

#[inline(always)]
fn pass_as(rules: &Rules, port: Port, tier: Tier) -> Verdict {
    let inherit = rules.service(port.service()).inherit != 0;
    if inherit && port.is(Protocol::Tcp) { Verdict::Mark(tier.dscp()) } else { Verdict::Pass }
}

#[inline(always)]
fn report(maps: &impl Maps, tuple: &Tuple, service: ServiceId, tier: Tier, refused: bool) {
    let (service, tier, refused) = (service.index() as u8, tier as u8, refused.into());
    maps.report(Sample { tuple: *tuple, at: 0, interface: 0, service, tier, refused });
}

#[inline(always)]
fn count_datagram(counters: &mut ServiceCounters, packet: &Packet) {
    /// What the kernel charges a socket for a datagram beside its payload, at the least.
    const OVERHEAD: u64 = 768;
    counters.datagram_bytes += u64::from(packet.payload_len) + OVERHEAD;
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
    marking: Marking,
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
    if !headers.tcp
        && arrival.port.is(Protocol::Quic)
        && !arrival.packet.is_quic_initial(frame, headers)
    {
        maps.count(service, |counters| count_datagram(counters, &arrival.packet));
        return Outcome::pass(Reason::Established);
    }
    match judge(frame, maps, headers, &arrival, now) {
        Some((verdict, reason, tier)) => {
            Outcome { verdict, reason, service: Some(service), tier: Some(tier) }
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
    let hash = maps.settings()?.keys.hash(&packet.tuple, packet.seq);
    let source = arrival.source()?;
    let flow = Flow::new(maps.flow(hash.flow_slot())?, hash);
    // Plain UDP has no flows: every datagram is a first attempt.
    let has_flow = headers.tcp || port.is(Protocol::Quic);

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
            (after_quota(maps, rules, source, claimed, now), false, marking)
        }
    };
    let attempt = Attempt { rules, port, source, hash, now, first, retry, marking };
    let tier = if retry { first.for_retry() } else { first };
    let shared = maps.shared(service)?;
    let is_admitted =
        maps.gate(service)?.admits(&shared.bucket, now, tier, retry && first == Tier::P3);
    if !is_admitted && sample_is_due(&shared.next_refusal_sample, now, rules.sample_gap_ns.into()) {
        report(maps, &Packet::read(frame, headers)?.tuple, service, tier, true);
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
    maps.count(service, |counters| count_attempt(counters, &attempt, tier).shed += 1);
    if action == Action::Drop || !headers.tcp {
        return Some((Verdict::Drop, Reason::Refused, tier));
    }
    let reply = responder::refuse(
        frame,
        maps,
        rules,
        (headers, &Packet::read(frame, headers)?),
        service,
        action,
        now,
    );
    Some((reply.map_or(Verdict::Drop, Verdict::Reply), Reason::Refused, tier))
}

#[inline(always)]
fn after_quota(maps: &impl Maps, rules: &Rules, source: Source, claimed: Tier, now: Nanos) -> Tier {
    let Some(group) = source.group() else { return claimed };
    let Some(state) = maps.group_shared(group) else { return claimed };
    let tier = quota::charge(&rules.quotas[group.index()], state, now, claimed);
    maps.count_group(group, |counters| counters.attempts[claimed.index()][tier.index()] += 1);
    tier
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
        counters.markings[attempt.marking as usize % 8] += 1;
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
    let packet = Packet::read(frame, headers)?;
    let watched =
        headers.tcp && prepare_connection(maps, &Arrival { rules, packet, port }, now, first, tier);
    let reason = if source.is_exempt() { Reason::Exempt } else { reason };
    maps.count(port.service(), |counters| {
        if !headers.tcp {
            count_datagram(counters, &packet);
        }
        counters.exempt += u64::from(reason == Reason::Exempt);
        let in_tier = count_attempt(counters, &attempt, tier);
        in_tier.admitted += u64::from(reason == Reason::Admitted);
        in_tier.would_shed += u64::from(reason == Reason::DryRun);
        in_tier.retries_admitted += u64::from(retry);
        in_tier.watched += u64::from(watched);
    });
    Some((pass_as(rules, port, tier), reason, tier))
}

#[inline(always)]
fn is_shedding(maps: &impl Maps, rules: &Rules, service: ServiceId, now: Nanos) -> bool {
    rules.service(service).dry_run == 0
        && maps.gate(service).is_some_and(|gate| {
            gate.keep_tier(now).is_some_and(|keep| keep != Tier::P3 || gate.meter.cost_ns[3] != 0)
        })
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
    let evicts = rules.service(port.service()).evicts != 0;
    if let Some(settings) = maps.settings()
        && (evicts || settings.features & Settings::RESPONDER != 0)
    {
        let hash = settings.keys.hash(&packet.tuple, 0);
        responder::forget(maps, hash);
        // Having been retransmitted does not make a connection cheaper to close.
        if evicts && let Some(slot) = maps.open(hash.open_slot()) {
            slot.set(hash.open_word(first));
        }
    }
    let next_seq = packet.seq.wrapping_add(1 + u32::from(packet.payload_len));
    Handshake::new(packet.tuple.source.low as u32, packet.tuple.source_port(), next_seq).begin(
        maps,
        now,
        port.service(),
        effective,
    )
}

/// Handles a TCP segment that is not a new connection.
#[inline(always)]
pub fn follow(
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
        if let Some(shared) = maps.shared(service)
            && sample_is_due(&shared.next_handshake_sample, maps.now(), rules.sample_gap_ns.into())
        {
            report(maps, &packet.tuple, service, tier, false);
        }
    }
    if features(maps) & Settings::RESPONDER != 0
        && let Some(turn) =
            responder::continue_exchange(frame, maps, rules, (headers, packet), service)
    {
        let verdict = match turn {
            Turn::Silent => Verdict::Drop,
            Turn::Answer(reply) => Verdict::Reply(reply),
        };
        return Outcome { verdict, reason: Reason::Exchange, service: Some(service), tier: None };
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
    let source = arrival.source()?;
    Some(if source.is_exempt() { Tier::P0 } else { classify(rules, *port, source, packet.dscp).0 })
}
