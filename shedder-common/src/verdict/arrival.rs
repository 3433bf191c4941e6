//! The steps that new connections and later segments have in common.

use super::outcome::{Reason, Verdict};
use crate::{
    Tier, fair,
    gate::{Gate, Meter},
    maps::{Maps, Nanos, Sample},
    packet::{Address, Frame, Headers, Packet, Skip, Tuple},
    quota,
    rules::{Port, Protocol, Rules, ServiceId, Source, Zone},
};

/// A packet to a protected port.
pub(super) struct Arrival<'a> {
    pub rules: &'a Rules,
    pub packet: Packet,
    pub port: Port,
}

impl<'a> Arrival<'a> {
    #[inline(always)]
    pub(super) fn read(
        frame: &(impl Frame + ?Sized),
        maps: &'a impl Maps,
        headers: &Headers,
    ) -> Result<Self, Reason> {
        let Some(packet) = frame.packet(headers) else { return Err(unparsed(maps)) };
        let Some(rules) = maps.rules() else { return Err(Reason::Unprotected) };
        let tuple = &packet.tuple;
        match rules.port(
            maps.zone(),
            headers.tcp,
            tuple.destination_port(),
            maps.home(tuple.destination),
        ) {
            Some(port) => Ok(Self { rules, packet, port }),
            None => Err(Reason::Unprotected),
        }
    }

    #[inline(always)]
    pub(super) fn source(&self, maps: &impl Maps) -> Option<Source> {
        let address = self.packet.tuple.source;
        let source = self.rules.source(address, self.port.service())?;
        let is_probe = may_be_probe(maps, self.port, source) && maps.is_first_hand(address);
        Some(if is_probe { source.exempted() } else { source })
    }
}

/// What the node forwards with SNAT has its address too.
#[inline(always)]
pub(super) fn may_be_probe(maps: &impl Maps, port: Port, source: Source) -> bool {
    maps.zone() == Zone::Inside && port.is_probed() && source.is_at_node()
}

#[inline(always)]
pub(super) fn after_quota(
    maps: &impl Maps,
    rules: &Rules,
    source: Source,
    claimed: Tier,
    now: Nanos,
) -> Tier {
    let Some(group) = source.group() else { return claimed };
    let Some(state) = maps.group_shared(group) else { return claimed };
    let tier = quota::charge(&rules.quotas[group.index()], state, now, claimed);
    maps.count_group(group, |counters| {
        // Masked where it is used: Linux 6.1 forgets the range of a byte that has been on the stack.
        let Some(zero) = maps.settings().map(|settings| settings.zero as usize) else { return };
        counters.attempts.as_flattened_mut()
            [(claimed.index() << 2 | tier.index()).wrapping_add(zero) & 15] += 1;
    });
    tier
}

#[inline(always)]
pub(super) fn pass_as(rules: &Rules, port: Port, tier: Tier) -> Verdict {
    let inherit = rules.service(port.service()).inherit != 0;
    if inherit && port.is(Protocol::Tcp) { Verdict::Mark(tier.dscp()) } else { Verdict::Pass }
}

#[inline(always)]
pub(super) fn report(maps: &impl Maps, tuple: &Tuple, service: ServiceId, tier: Tier, kind: u16) {
    let (service, tier) = (service.index() as u8, tier as u8);
    maps.report(Sample { tuple: *tuple, at: 0, interface: 0, service, tier, kind });
}

/// Whether the gate has a token. `source` is asked for only if the tier is shared fairly.
#[inline(always)]
pub(super) fn has_token(
    maps: &impl Maps,
    (service, gate): (ServiceId, &Gate),
    (now, tier): (Nanos, Tier),
    allowance: u32,
    source: impl FnOnce() -> Option<Address>,
) -> Option<bool> {
    if gate.meter.quiet_lead_ns == 0 || allowance == Meter::UNLIMITED {
        return Some(gate.admits(&maps.shared(service)?.bucket, now, tier, allowance.into()));
    }
    Some(maps.admits_fairly(service, tier, allowance, fair::source_of(source()?)))
}

#[inline(always)]
pub(super) fn unparsed(maps: &impl Maps) -> Reason {
    maps.count_unparsed();
    Reason::Skipped(Skip::Unparsed)
}

#[inline(always)]
pub(super) fn features(maps: &impl Maps) -> u64 {
    maps.settings().map_or(0, |settings| settings.features)
}
