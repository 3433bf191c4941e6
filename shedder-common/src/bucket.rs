//! Rate limits that live in one word: the time up to which tokens have been spent (GCRA).

use crate::word::{Nanos, Word};

/// The least time between two samples of one kind from one service.
const SAMPLE_GAP: Nanos = 3_000_000;
/// The least mean time between two samples of one kind from all services together.
const SAMPLE_TURN: Nanos = 1_000_000;

/// Takes `cost` from a bucket unless its debt exceeds `allowance`. An ordinary refusal only reads.
#[inline(always)]
pub fn take(bucket: &Word, now: u64, cost: u64, allowance: u64) -> bool {
    let debt = bucket.get().saturating_sub(now);
    if debt > allowance {
        // Run up under other limits. It is cut to an empty bucket rather than a full one, since CPUs
        // that race for the last token overdraw too, and a flood must not earn a burst by that.
        if debt > 2 * (allowance + cost) {
            bucket.set(now + allowance + cost);
        }
        return false;
    }
    spend(bucket, now, debt, cost);
    true
}

#[inline(always)]
pub(crate) fn spend(bucket: &Word, now: u64, debt: u64, cost: u64) {
    // CPUs that find the bucket full together may pay once between them, which errs towards admitting.
    if debt == 0 { bucket.set(now + cost) } else { bucket.add(cost) }
}

/// Whether a service may give a sample. If so it goes to the back of `queue`, which all services
/// share, and `next` becomes its turn: busy services take turns, and idle ones hold up nobody.
#[inline(always)]
pub(crate) fn sample_is_due(next: &Word, queue: &Word, now: Nanos) -> bool {
    if now < next.get() {
        return false;
    }
    let wait = queue.get().saturating_sub(now);
    spend(queue, now, wait, SAMPLE_TURN);
    next.set(now + SAMPLE_GAP.max(wait + SAMPLE_TURN));
    true
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    const MILLI: Nanos = 1_000_000;

    /// The samples in one second of services that have a connection every so many 100 µs.
    fn samples(periods: &[u64], tick: Nanos) -> Vec<u64> {
        let queue = Word::default();
        let mut services: Vec<_> = periods.iter().map(|_| (Word::default(), 0)).collect();
        for step in 0..10_000 {
            let now = step * MILLI / 10 / tick * tick;
            for ((next, count), period) in services.iter_mut().zip(periods) {
                *count += u64::from(step % period == 0 && sample_is_due(next, &queue, now));
            }
        }
        services.into_iter().map(|(_, count)| count).collect()
    }

    #[test]
    fn a_busy_service_is_sampled_as_often_among_quiet_ones_as_alone() {
        assert_eq!(samples(&[1], MILLI), [334]);
        let mut periods = [10_000; 64];
        periods[0] = 1;
        assert!(samples(&periods, MILLI)[0] >= 310);
    }

    proptest! {
        #![proptest_config(seeded(24))]

        #[test]
        fn busy_services_share_a_bounded_number_of_samples_evenly(
            periods in prop::collection::vec(1..10_u64, 12..=64),
            tick in prop::sample::select(vec![MILLI, 4 * MILLI, 10 * MILLI]),
        ) {
            let counts = samples(&periods, tick);
            let (total, services) = (counts.iter().sum::<u64>(), counts.len() as u64);
            prop_assert!((900..=1000 + 2 * services).contains(&total), "{total}");
            prop_assert!(counts.iter().all(|count| 10 * count * services >= 7 * total), "{counts:?}");
        }

        #[test]
        fn a_bucket_gives_its_rate_and_its_burst_and_no_more(
            cost in 1..1000_u64,
            allowance in 0..10_000_u64,
            gaps in prop::collection::vec(0..500_u64, 1..500),
        ) {
            let (bucket, mut now, mut taken) = (Word::default(), 0, 0);
            for gap in gaps {
                now += gap;
                taken += u64::from(take(&bucket, now, cost, allowance));
                prop_assert!(taken * cost <= now + allowance + cost);
            }
            prop_assert!(take(&bucket, now + cost, cost, allowance));
        }

        #[test]
        fn debt_from_other_limits_lasts_no_longer_than_a_burst(
            word: u64, cost in 1..1000_u64, allowance in 0..10_000_u64,
        ) {
            let bucket = Word::default();
            bucket.set(word);
            take(&bucket, 0, cost, allowance);
            prop_assert!(take(&bucket, allowance + 2 * cost, cost, allowance));
        }
    }
}
