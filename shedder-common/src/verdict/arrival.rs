//! The steps that new connections and later segments have in common.

use super::outcome::{Reason, Verdict};
use crate::{
    Tier,
    maps::{Maps, Sample},
    packet::{Frame, Headers, Packet, Skip, Tuple},
    rules::{Port, Protocol, Rules, ServiceId, Source},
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
        let Some(packet) = Packet::read(frame, headers) else { return Err(unparsed(maps)) };
        let Some(rules) = maps.rules() else { return Err(Reason::Unprotected) };
        let tuple = &packet.tuple;
        match rules.port(headers.tcp, tuple.destination_port(), tuple.destination) {
            Some(port) => Ok(Self { rules, packet, port }),
            None => Err(Reason::Unprotected),
        }
    }

    #[inline(always)]
    pub(super) fn source(&self) -> Option<Source> {
        self.rules.source(self.packet.tuple.source, self.port.service())
    }
}

#[inline(always)]
pub(super) fn pass_as(rules: &Rules, port: Port, tier: Tier) -> Verdict {
    let inherit = rules.service(port.service()).inherit != 0;
    if inherit && port.is(Protocol::Tcp) { Verdict::Mark(tier.dscp()) } else { Verdict::Pass }
}

#[inline(always)]
pub(super) fn report(
    maps: &impl Maps,
    tuple: &Tuple,
    service: ServiceId,
    tier: Tier,
    refused: bool,
) {
    let (service, tier, refused) = (service.index() as u8, tier as u8, refused.into());
    maps.report(Sample { tuple: *tuple, at: 0, interface: 0, service, tier, refused });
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
