//! The leased keep-tier and the priority-weighted token bucket.

use bytemuck::{Pod, Zeroable};

use crate::{
    Tier,
    bucket::spend,
    word::{Nanos, Word},
};

/// How long a gate holds after the daemon last wrote it.
pub const LEASE: Nanos = 2_000_000_000;

/// What the daemon decided for a service. All zeroes admit everything.
///
/// A write from user space can tear between words, so each word is safe beside older neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Gate {
    /// The deadline, with the keep-tier in its two lowest bits.
    lease: u64,
    pub meter: Meter,
}

/// A token bucket in virtual time (GCRA). All zeroes leave it out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Meter {
    /// The time that one admitted attempt of each tier uses up.
    pub cost_ns: [u32; 4],
    /// How far the bucket may be in debt for each tier to get a token; the last is for P3's retries.
    pub allowance_ns: [u32; 5],
    /// Debt beyond this is forgiven, so that a burst of P0 does not starve the others for long.
    pub max_debt_ns: u32,
    /// Unless zero, an attempt pays only when its handshake completes, so that a flood pays nothing.
    pub pays_on_completion: u64,
}

impl Meter {
    pub const NONE: Self =
        Self { cost_ns: [0; 4], allowance_ns: [0; 5], max_debt_ns: 0, pays_on_completion: 0 };

    /// The allowance of a tier that always gets a token.
    pub const UNLIMITED: u32 = u32::MAX;
}

impl Gate {
    /// A gate that holds for [`LEASE`] after `now`, which is on the XDP program's clock.
    pub const fn leased(now: Nanos, keep: Tier, meter: Meter) -> Self {
        Self { lease: (now + LEASE) & !3 | keep as u64, meter }
    }

    /// The keep-tier, unless the lease has lapsed.
    #[inline(always)]
    pub fn keep_tier(&self, now: Nanos) -> Option<Tier> {
        // SAFETY: a reference is valid to read. Volatile, so that both parts come from one load.
        let lease = unsafe { core::ptr::read_volatile(&self.lease) };
        // A deadline far ahead means that the daemon's clock is not ours, and is void as well.
        ((lease & !3).wrapping_sub(now) <= LEASE + LEASE / 16).then_some(Tier::from_bits(lease))
    }

    /// Whether an attempt that counts as `tier` gets in, spending a token if so.
    #[inline(always)]
    pub fn admits(&self, bucket: &Word, now: Nanos, tier: Tier, behind: bool) -> bool {
        let Some(keep) = self.keep_tier(now) else { return true };
        if tier > keep {
            return false;
        }
        let cost = u64::from(self.meter.cost_ns[tier.index()]);
        if cost == 0 {
            return true;
        }
        let allowances = &self.meter.allowance_ns;
        let allowance = if behind { allowances[4] } else { allowances[tier.index()] };
        let (mut debt, max_debt) =
            (bucket.get().saturating_sub(now), self.meter.max_debt_ns.into());
        if debt > 2 * max_debt {
            // Run up when tokens were dearer, it would now stand for far more than were taken.
            debt = max_debt;
            bucket.set(now + debt);
        }
        if tier != Tier::P0 && allowance != Meter::UNLIMITED && debt > allowance.into() {
            return false;
        }
        if debt < max_debt && self.meter.pays_on_completion == 0 {
            spend(bucket, now, debt, cost);
        }
        true
    }

    /// Spends the token that a completed handshake may still owe.
    #[inline(always)]
    pub fn complete(&self, bucket: &Word, now: Nanos, tier: Tier) {
        let debt = bucket.get().saturating_sub(now);
        if self.meter.pays_on_completion != 0 && debt < self.meter.max_debt_ns.into() {
            spend(bucket, now, debt, self.meter.cost_ns[tier.index()].into());
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    const START: Nanos = 1_000 * LEASE;

    #[test]
    fn a_lapsed_or_distant_lease_admits_everything() {
        let gate = Gate::leased(START, Tier::P0, Meter::default());
        let admits = |now| gate.admits(&Word::default(), now, Tier::P3, false);
        assert!(!admits(START) && !admits(START + LEASE - 4));
        assert!(admits(START + LEASE + 1));
        assert!(admits(START - LEASE));
    }

    #[test]
    fn p0_always_gets_a_token_and_its_debt_is_capped() {
        let meter =
            Meter { cost_ns: [1000; 4], allowance_ns: [0; 5], max_debt_ns: 5000, ..Meter::NONE };
        let (gate, bucket) = (Gate::leased(START, Tier::P3, meter), Word::default());
        assert!((0..100).all(|_| gate.admits(&bucket, START, Tier::P0, false)));
        assert!(!gate.admits(&bucket, START + 4999, Tier::P1, false));
        assert!(gate.admits(&bucket, START + 5000, Tier::P1, false));
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn no_tier_is_refused_where_a_lower_one_would_get_in(
            mut allowance_ns: [u16; 5], cost in 1..5000_u32, debt in 0..200_000_u64, keep: u64,
        ) {
            allowance_ns.sort_by(|left, right| right.cmp(left));
            let allowance_ns = allowance_ns.map(u32::from);
            let meter = Meter { cost_ns: [cost; 4], allowance_ns, max_debt_ns: 70_000, ..Meter::NONE };
            let gate = Gate::leased(START, Tier::from_bits(keep), meter);
            let admitted = Tier::ALL.map(|tier| {
                let bucket = Word::default();
                bucket.set(START + debt);
                gate.admits(&bucket, START, tier, false)
            });
            prop_assert!(admitted[0] && admitted.is_sorted_by(|higher, lower| higher >= lower));
        }

        #[test]
        fn a_flood_gets_the_metered_rate(cost in 1000..50_000_u32, allowance in 1000..100_000_u32) {
            let meter =
                Meter { cost_ns: [cost; 4], allowance_ns: [allowance; 5], max_debt_ns: 200_000, ..Meter::NONE };
            let (gate, bucket) = (Gate::leased(START, Tier::P3, meter), Word::default());
            let admits = |step: &u64| gate.admits(&bucket, START + step * 500, Tier::P2, false);
            let spent = (0..=2000).filter(admits).count() as u32 * cost;
            prop_assert!((1_000_000..=1_000_000 + allowance + cost).contains(&spent), "{spent}");
        }
    }
}
