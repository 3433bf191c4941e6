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
    /// Likewise, one turn on an open connection.
    pub turn_cost_ns: [u32; 4],
    /// How far the bucket may be in debt for each tier to get a token; the last is for P3's retries.
    pub allowance_ns: [u32; 5],
    /// Debt beyond this is forgiven, so that a burst of P0 does not starve the others for long.
    pub max_debt_ns: u32,
    /// Unless zero, an attempt pays only when its handshake completes, so that a flood pays nothing.
    pub pays_on_completion: u16,
    /// Unless zero, a service with `shed = "auto"` holds requests too, each for up to this long.
    pub max_hold_millis: u16,
    /// How much further than its tier a source may overdraw that has had nothing of late.
    pub quiet_lead_ns: u32,
}

impl Meter {
    pub const NONE: Self = Self {
        cost_ns: [0; 4],
        turn_cost_ns: [0; 4],
        allowance_ns: [0; 5],
        max_debt_ns: 0,
        pays_on_completion: 0,
        max_hold_millis: 0,
        quiet_lead_ns: 0,
    };

    /// The allowance of a tier that always gets a token.
    pub const UNLIMITED: u32 = u32::MAX;

    /// Until when requests must be judged if this is leased `now`. Retransmissions come at doubling
    /// gaps, so one that is held shows again within twice its longest hold.
    pub const fn turns_until(&self, now: Nanos) -> Nanos {
        if self.max_hold_millis == 0 {
            return 0;
        }
        now + LEASE + 2_000_000 * self.max_hold_millis as Nanos
    }

    /// `behind` is for P3's retries.
    #[inline(always)]
    pub fn allowance(&self, tier: Tier, behind: bool) -> u32 {
        if behind { self.allowance_ns[4] } else { self.allowance_ns[tier.index()] }
    }

    /// A held turn stands behind the fresh ones of its tier, and before those of a lower.
    #[inline(always)]
    pub(crate) fn turn_allowance(&self, tier: Tier, is_held: bool) -> u32 {
        let (own, lower) = (self.allowance_ns[tier.index()], self.allowance_ns[tier.index() + 1]);
        match is_held && own != Self::UNLIMITED {
            true if lower < own => own / 2 + lower / 2,
            true => own / 2,
            false => own,
        }
    }
}

/// Whether a lease with this deadline holds. One far ahead means that the daemon's clock is not ours, and is void.
#[inline(always)]
pub const fn is_leased(deadline: Nanos, now: Nanos) -> bool {
    deadline.wrapping_sub(now) <= LEASE + LEASE / 16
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
        is_leased(lease & !3, now).then_some(Tier::from_bits(lease))
    }

    #[inline(always)]
    pub(crate) fn holds_requests(&self, now: Nanos) -> bool {
        self.meter.max_hold_millis != 0 && self.keep_tier(now).is_some()
    }

    /// Whether it refuses nothing, however much is asked.
    #[inline(always)]
    pub(crate) fn is_open(&self, now: Nanos) -> bool {
        self.keep_tier(now).is_none_or(|keep| keep == Tier::P3 && self.meter.cost_ns[3] == 0)
    }

    /// Whether there is a token for `tier`, which may overdraw the bucket by `allowance`.
    #[inline(always)]
    pub fn admits(&self, bucket: &Word, now: Nanos, tier: Tier, allowance: Nanos) -> bool {
        let Some(keep) = self.keep_tier(now) else { return true };
        if tier > keep {
            return false;
        }
        if self.meter.cost_ns[tier.index()] == 0 {
            return true;
        }
        let (mut debt, max_debt) =
            (bucket.get().saturating_sub(now), self.meter.max_debt_ns.into());
        if debt > 2 * max_debt {
            // Run up when tokens were dearer, it would now stand for far more than were taken.
            debt = max_debt;
            bucket.set(now + debt);
        }
        tier == Tier::P0 || allowance >= Meter::UNLIMITED.into() || debt <= allowance
    }

    #[inline(always)]
    fn charge(&self, bucket: &Word, now: Nanos, cost: u32) {
        if cost != 0 && self.keep_tier(now).is_some() {
            let debt = bucket.get().saturating_sub(now);
            if debt < self.meter.max_debt_ns.into() {
                spend(bucket, now, debt, cost.into());
            }
        }
    }

    /// Spends the tokens of admitted attempts, unless their handshakes will. A retransmission pays at once:
    /// those that were refused together come back together, before any handshake can complete.
    #[inline(always)]
    pub(crate) fn charge_attempts(
        &self,
        bucket: &Word,
        (now, tier): (Nanos, Tier),
        count: u16,
        is_retry: bool,
    ) {
        if is_retry || self.meter.pays_on_completion == 0 {
            let cost = u64::from(self.meter.cost_ns[tier.index()]) * u64::from(count);
            self.charge(bucket, now, cost.min(u32::MAX.into()) as u32);
        }
    }

    #[inline(always)]
    pub(crate) fn charge_turn(&self, bucket: &Word, now: Nanos, tier: Tier) {
        self.charge(bucket, now, self.meter.turn_cost_ns[tier.index()]);
    }

    /// Spends the token that a completed handshake may still owe.
    #[inline(always)]
    pub fn complete(&self, bucket: &Word, now: Nanos, tier: Tier) {
        if self.meter.pays_on_completion != 0 {
            self.charge(bucket, now, self.meter.cost_ns[tier.index()]);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    const START: Nanos = 1_000 * LEASE;

    fn attempt(gate: &Gate, bucket: &Word, now: Nanos, tier: Tier) -> bool {
        let is_admitted = gate.admits(bucket, now, tier, gate.meter.allowance(tier, false).into());
        is_admitted.then(|| gate.charge_attempts(bucket, (now, tier), 1, false)).is_some()
    }

    #[test]
    fn a_held_turn_stands_between_the_fresh_ones_of_its_tier_and_of_the_next() {
        let meter = Meter { allowance_ns: [Meter::UNLIMITED, 300, 100, 100, 25], ..Meter::NONE };
        let held = Tier::ALL.map(|tier| meter.turn_allowance(tier, true));
        assert_eq!(held, [Meter::UNLIMITED, 200, 50, 62]);
        assert_eq!(meter.turn_allowance(Tier::P1, false), 300);
    }

    #[test]
    fn a_wave_of_retransmissions_does_not_outrun_a_bucket_that_waits_for_handshakes() {
        let meter =
            Meter { cost_ns: [1000; 4], max_debt_ns: 50_000, pays_on_completion: 1, ..Meter::NONE };
        let gate = Gate::leased(START, Tier::P3, meter);
        let admitted = [false, true].map(|is_retry| {
            let bucket = Word::default();
            let admits = |_: &u32| gate.admits(&bucket, START, Tier::P3, 4000);
            let charge = |_| gate.charge_attempts(&bucket, (START, Tier::P3), 1, is_retry);
            (0..150).filter(admits).map(charge).count()
        });
        assert_eq!(admitted, [150, 5]);
    }

    #[test]
    fn a_lapsed_or_distant_lease_admits_everything() {
        let gate = Gate::leased(START, Tier::P0, Meter::default());
        let admits = |now| attempt(&gate, &Word::default(), now, Tier::P3);
        assert!(!admits(START) && !admits(START + LEASE - 4));
        assert!(admits(START + LEASE + 1));
        assert!(admits(START - LEASE));
    }

    #[test]
    fn p0_always_gets_a_token_and_its_debt_is_capped() {
        let meter =
            Meter { cost_ns: [1000; 4], allowance_ns: [0; 5], max_debt_ns: 5000, ..Meter::NONE };
        let (gate, bucket) = (Gate::leased(START, Tier::P3, meter), Word::default());
        assert!((0..100).all(|_| attempt(&gate, &bucket, START, Tier::P0)));
        assert!(!attempt(&gate, &bucket, START + 4999, Tier::P1));
        assert!(attempt(&gate, &bucket, START + 5000, Tier::P1));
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
                attempt(&gate, &bucket, START, tier)
            });
            prop_assert!(admitted[0] && admitted.is_sorted_by(|higher, lower| higher >= lower));
        }

        #[test]
        fn a_flood_gets_the_metered_rate(cost in 1000..50_000_u32, allowance in 1000..100_000_u32) {
            let meter =
                Meter { cost_ns: [cost; 4], allowance_ns: [allowance; 5], max_debt_ns: 200_000, ..Meter::NONE };
            let (gate, bucket) = (Gate::leased(START, Tier::P3, meter), Word::default());
            let admits = |step: &u64| attempt(&gate, &bucket, START + step * 500, Tier::P2);
            let spent = (0..=2000).filter(admits).count() as u32 * cost;
            prop_assert!((1_000_000..=1_000_000 + allowance + cost).contains(&spent), "{spent}");
        }
    }
}
