//! Demoting what a group of sources sends beyond its quota for a tier.

use bytemuck::{Pod, Zeroable};

use crate::{
    Tier, bucket,
    word::{Nanos, Word},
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

/// A quota group's words that all CPUs share, padded to a cache line.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct GroupShared {
    spent: [Word; 4],
    /// The clock that shares are measured on.
    connections: Word,
    /// The [`fingerprint`] of the quotas that `spent` was run up under.
    terms: Word,
    padding: [u64; 2],
}

#[inline(always)]
fn fingerprint(quotas: &[Quota; 4]) -> u64 {
    let mix = |sum: u64, quota: &Quota| {
        (sum.rotate_left(21) ^ quota.cost << 2 ^ quota.kind).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    };
    quotas.iter().fold(0, mix)
}

/// The highest tier from `claimed` down in which the group has room, at worst P3.
#[inline(always)]
pub fn charge(quotas: &[Quota; 4], state: &GroupShared, now: Nanos, claimed: Tier) -> Tier {
    let terms = fingerprint(quotas);
    if state.terms.get() != terms {
        // What was spent under other limits, perhaps on the other clock, means nothing under these.
        state.terms.set(terms);
        state.spent.iter().for_each(|spent| spent.set(0));
    }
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
        bucket::take(&state.spent[tier.index()], clock, quota.cost, quota.allowance)
    };
    for tier in [Tier::P0, Tier::P1, Tier::P2] {
        if tier >= claimed && has_room(tier) {
            return tier;
        }
    }
    Tier::P3
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    const SECOND: Nanos = 1_000_000_000;
    const START: Nanos = 1_000_000 * SECOND;

    /// The tiers of `count` connections that claim P0, `gap` apart, under a quota on P0.
    fn offer(quota: Quota, state: &GroupShared, from: Nanos, gap: Nanos, count: u64) -> Vec<Tier> {
        let quotas = [quota, Quota::default(), Quota::default(), Quota::default()];
        (0..count).map(|index| charge(&quotas, state, from + index * gap, Tier::P0)).collect()
    }

    fn kept(tiers: &[Tier]) -> usize {
        tiers.iter().filter(|tier| **tier == Tier::P0).count()
    }

    fn any_quota() -> impl Strategy<Value = Quota> {
        prop_oneof![
            (-4.0..5.0_f64).prop_map(|power| Quota::rate(10_f64.powf(power))),
            (0.01..=1.0).prop_map(Quota::share),
        ]
    }

    #[test]
    fn the_excess_falls_to_the_next_tier_with_room() {
        let quotas = [Quota::rate(1.0), Quota::rate(0.0), Quota::rate(1.0), Quota::default()];
        let state = GroupShared::default();
        let tiers = [(); 7].map(|()| charge(&quotas, &state, START, Tier::P0).index());
        assert_eq!(tiers, [0, 0, 0, 2, 2, 2, 3]);
    }

    #[test]
    fn a_raised_quota_applies_at_once() {
        let changes = [(5.0, Quota::share(1.0)), (1.0 / 3600.0, Quota::rate(1000.0))];
        for (old_rate, new) in changes {
            let state = GroupShared::default();
            assert_eq!(kept(&offer(Quota::rate(old_rate), &state, START, 0, 100)), 3);
            assert_eq!(kept(&offer(new, &state, START, 0, 100)), 100);
        }
    }

    #[test]
    fn a_late_write_under_the_old_quota_costs_one_connection() {
        let state = GroupShared::default();
        offer(Quota::share(1.0), &state, START, 0, 1);
        state.spent[0].set(START + SECOND);
        assert_eq!(kept(&offer(Quota::share(1.0), &state, START, 0, 100)), 99);
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_new_quota_acts_as_if_there_had_been_no_other(
            old in any_quota(), new in any_quota(), gap in 0..SECOND / 100,
        ) {
            prop_assume!(old != new);
            let (used, fresh) = (GroupShared::default(), GroupShared::default());
            offer(old, &used, START - 200 * gap, gap, 200);
            prop_assert_eq!(offer(new, &used, START, gap, 200), offer(new, &fresh, START, gap, 200));
        }

        #[test]
        fn a_share_keeps_its_fraction(fraction in 0.01..=1.0_f64) {
            let kept = kept(&offer(Quota::share(fraction), &GroupShared::default(), START, 0, 1000));
            prop_assert!((-1.0..=4.1).contains(&(kept as f64 - 1000.0 * fraction)), "{kept}");
        }

        #[test]
        fn a_rate_keeps_its_rate_of_a_flood(rate in 1.0..400.0_f64) {
            let tiers = offer(Quota::rate(rate), &GroupShared::default(), START, SECOND / 1000, 4000);
            let burst = kept(&tiers) as f64 - 4.0 * rate;
            prop_assert!((0.0..=3.0 + rate / 4.0).contains(&burst), "{burst}");
        }
    }
}
