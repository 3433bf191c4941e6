//! Demoting what a group of sources sends beyond its quota for a tier.

use bytemuck::{Pod, Zeroable};

use crate::{
    Tier, gate,
    maps::{GroupShared, Nanos},
};

/// How far one connection moves the clock that shares are measured on.
const CONNECTION: u64 = 1 << 16;

/// One tier's quota, as a bucket on the wall clock (a rate) or on the group's own count (a share).
/// All zeroes are no quota.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Quota {
    kind: u64,
    cost: u64,
    allowance: u64,
}

impl Quota {
    const NOTHING: u64 = 1;
    const RATE: u64 = 2;
    const SHARE: u64 = 3;

    /// So many connections a second, in bursts of a quarter of a second's worth and at least three.
    pub fn rate(per_second: f64) -> Self {
        Self::new(Self::RATE, 1e9 / per_second, |cost| (2 * cost).max(250_000_000))
    }

    /// This fraction of the group's connections, in bursts of four.
    pub fn share(fraction: f64) -> Self {
        Self::new(Self::SHARE, CONNECTION as f64 / fraction, |cost| 3 * cost)
    }

    fn new(kind: u64, cost: f64, allowance: impl Fn(u64) -> u64) -> Self {
        if cost > 1e17 {
            return Self { kind: Self::NOTHING, ..Self::default() };
        }
        Self { kind, cost: cost as u64, allowance: allowance(cost as u64) }
    }
}

/// The highest tier from `claimed` down in which the group has room, at worst P3.
#[inline(always)]
pub fn charge(quotas: &[Quota; 4], state: &GroupShared, now: Nanos, claimed: Tier) -> Tier {
    if quotas.iter().any(|quota| quota.kind == Quota::SHARE) {
        state.connections.add(CONNECTION);
    }
    let has_room = |tier: Tier| {
        let quota = &quotas[tier.index()];
        let clock = match quota.kind {
            Quota::NOTHING => return false,
            Quota::RATE => now,
            Quota::SHARE => state.connections.get(),
            _ => return true,
        };
        gate::take(&state.spent[tier.index()], clock, quota.cost, quota.allowance)
    };
    for tier in [Tier::P0, Tier::P1, Tier::P2] {
        if tier >= claimed && has_room(tier) {
            return tier;
        }
    }
    Tier::P3
}
