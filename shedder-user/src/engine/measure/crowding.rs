//! Bounding a service's capacity from calm traffic.
//!
//! Where workers are few, a request takes longer for each one that it finds ahead of it, and by no
//! more than one over capacity. A slow spell lengthens both the line and the answers too, so that
//! must also show between each request and the one before.

use super::fit::{FIT_SIGMAS, Fit};
use crate::engine::tuning::*;

/// Latency against the work ahead.
#[derive(Clone, Debug, Default)]
pub(super) struct Crowding {
    all: Fit,
    /// For requests with more ahead than usual, since the others found a free worker.
    crowded: Fit,
    /// For the steps from one of those to the next.
    steps: Fit,
    last: Option<(f64, Seconds)>,
}

impl Crowding {
    pub fn add(&mut self, ahead: f64, latency: Seconds) {
        self.all.add(ahead, latency);
        let last = self.last.take();
        if ahead > self.all.mean_x() {
            self.crowded.add(ahead, latency);
            last.into_iter().for_each(|last| self.steps.add(ahead - last.0, latency - last.1));
            self.last = Some((ahead, latency));
        }
    }

    /// The most work a second that the service can do, if that shows.
    pub fn capacity_bound(&self) -> Option<PerSecond> {
        let overall = self.crowded.rise(FIT_SIGMAS)?;
        Some(1.0 / self.steps.rise(FIT_SIGMAS / 2.0)?.min(overall))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bound after 2,000 random arrivals at 140 a second, of which number `n` needs `cost(n)`.
    fn bound(workers: usize, cost: impl Fn(usize) -> Seconds) -> Option<PerSecond> {
        let (mut crowding, mut random) = (Crowding::default(), fastrand::Rng::with_seed(1));
        let (mut now, mut ends) = (0.0, Vec::new());
        for number in 0..2000 {
            now -= (1.0 - random.f64()).ln() / 140.0;
            ends.retain(|end| *end > now);
            ends.sort_by(f64::total_cmp);
            let start = ends.len().checked_sub(workers).map_or(now, |waits_for| ends[waits_for]);
            crowding.add(ends.len() as f64, start + cost(number) - now);
            ends.push(start + cost(number));
        }
        crowding.capacity_bound()
    }

    #[test]
    fn a_busy_pool_is_bounded_from_above() {
        assert!(bound(10, |_| 0.05).is_some_and(|bound| (200.0..600.0).contains(&bound)));
    }

    #[test]
    fn slow_spells_with_workers_to_spare_bound_nothing_near() {
        let bound = bound(1000, |number| 0.05 + 0.03 * (number as f64 / 40.0).sin());
        assert!(bound.is_none_or(|bound| bound > 1400.0), "{bound:?}");
    }
}
