//! The verdict on a request that a proxy asks about, for `decide`.

use bytemuck::{Pod, Zeroable};

use super::{
    arrival::{after_quota, has_token, report},
    responder::retry_after,
};
use crate::{
    Tier,
    bucket::sample_is_due,
    maps::{Maps, Sample},
    packet::{Address, Tuple},
    rules::{MaybeTier, ServiceId},
};

/// What a request says of itself, once its text has been matched against the routes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Question {
    source: Address,
    random: u16,
    service: u8,
    routed: MaybeTier,
    port: MaybeTier,
    inherited: MaybeTier,
    is_retry: u8,
    padding: u8,
}

/// The tiers that a request has a claim to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Claims {
    /// The lowest of the routes that it may be for.
    pub routed: Option<Tier>,
    /// Its port's, unless it is certain to have a route.
    pub port: Option<Tier>,
    /// From an earlier hop that is trusted.
    pub inherited: Option<Tier>,
    pub is_retry: bool,
}

impl Claims {
    /// The tier before quota and retry. `rule` is what a source rule gives.
    #[inline(always)]
    pub fn tier(self, rule: Option<Tier>) -> Tier {
        let unrouted = self.port.map_or(Tier::P0, |port| rule.unwrap_or(port));
        self.inherited.unwrap_or(self.routed.unwrap_or(Tier::P0).max(unrouted))
    }
}

impl Question {
    pub fn new(service: ServiceId, source: Address, claims: Claims, random: u16) -> Self {
        let [routed, port, inherited] =
            [claims.routed, claims.port, claims.inherited].map(MaybeTier::new);
        let (service, is_retry) = (service.index() as u8, claims.is_retry.into());
        Self { source, random, service, routed, port, inherited, is_retry, padding: 0 }
    }

    #[inline(always)]
    fn claims(&self) -> Claims {
        Claims {
            routed: self.routed.get(),
            port: self.port.get(),
            inherited: self.inherited.get(),
            is_retry: self.is_retry != 0,
        }
    }
}

/// One number, which is all that a program can return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer(pub u32);

impl Answer {
    const SHED: u32 = 1 << 2;
    const REFUSED: u32 = 1 << 3;
    /// For when the maps cannot be read.
    pub const IN_DOUBT: Self = Self(Tier::P3 as u32);

    pub const fn tier(self) -> Tier {
        Tier::from_bits(self.0 as u64)
    }

    /// Whether it is refused, or would be without dry-run.
    pub const fn is_shed(self) -> bool {
        self.0 & Self::SHED != 0
    }

    /// The seconds for `Retry-After`, if it is refused.
    pub const fn refusal(self) -> Option<u16> {
        if self.0 & Self::REFUSED == 0 { None } else { Some((self.0 >> 16) as u16) }
    }
}

/// Decides a request's fate, and records it.
#[inline(always)]
pub fn answer(maps: &impl Maps, question: &Question) -> Option<Answer> {
    let (rules, now) = (maps.rules()?, maps.now());
    let service = ServiceId::from_bits(question.service.into());
    let (source, claims) = (rules.source(question.source, service)?, question.claims());
    let zero = maps.settings()?.zero;
    let claimed = Tier::from_bits(zero.wrapping_add(claims.tier(source.rule()) as u64));
    let tier = match source.is_exempt() {
        true => Tier::P0,
        false => match after_quota(maps, rules, source, claimed, now) {
            tier if claims.is_retry => tier.for_retry(),
            tier => tier,
        },
    };
    let tier = Tier::from_bits(zero.wrapping_add(tier as u64));
    let (gate, shared) = (maps.gate(service)?, maps.shared(service)?);
    let allowance = gate.meter.allowance(tier, claims.is_retry && claimed == Tier::P3);
    let is_admitted =
        has_token(maps, (service, gate), (now, tier), allowance, || Some(question.source))?;
    let is_dry_run = rules.service(service).dry_run != 0;
    maps.count_turn(service, |counters| {
        let counters = &mut counters.tiers[tier.index()];
        counters.admitted += u64::from(is_admitted);
        counters.shed += u64::from(!is_admitted && !is_dry_run);
        counters.would_shed += u64::from(!is_admitted && is_dry_run);
    });
    if is_admitted {
        gate.charge_turn(&shared.bucket, now, tier);
        // Being exempt here must not raise what an earlier hop gave.
        return Some(Answer(tier.for_child(claims.inherited.unwrap_or(tier)) as u32));
    }
    if sample_is_due(&shared.next_refusal_sample, &maps.all_services().refusal_samples, now) {
        let mut tuple = Tuple::zeroed();
        tuple.source = question.source;
        report(maps, &tuple, service, tier, Sample::REFUSAL);
    }
    let wait = u32::from(retry_after(rules, service, question.random.into()));
    let refused = u32::from(!is_dry_run) * Answer::REFUSED;
    Some(Answer(wait << 16 | refused | Answer::SHED | tier as u32))
}
