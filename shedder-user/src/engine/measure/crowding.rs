//! Bounding a service's capacity from calm traffic.
//!
//! Where workers are few, a request takes longer for each one that it finds ahead of it, and by no
//! more than one over capacity. A slow spell lengthens both the line and the answers too, so that
//! must also show between each request and the one before.

use crate::engine::{measure::average::ewma_alpha, tuning::*};

/// It is learnt from this many requests, and counts once it is this many standard errors from zero.
const CROWDING_SAMPLE: Requests = 2000.0;
const CROWDING_SIGMAS: Times = 5.0;

/// A least-squares line, from fading sums of 1, x, y, x², xy and y².
#[derive(Clone, Copy, Debug, Default)]
struct Fit([f64; 6]);

impl Fit {
    fn add(&mut self, x: f64, y: f64) {
        let (kept, terms) =
            (1.0 - ewma_alpha(1.0, CROWDING_SAMPLE), [1.0, x, y, x * x, x * y, y * y]);
        self.0 = std::array::from_fn(|index| self.0[index] * kept + terms[index]);
    }

    fn mean_x(&self) -> f64 {
        self.0[1] / self.0[0]
    }

    /// The slope, if it is this far above zero.
    fn rise(&self, sigmas: Times) -> Option<f64> {
        let [count, x, y, xx, xy, yy] = self.0;
        let [xx, xy, yy] = [xx - x * x / count, xy - x * y / count, yy - y * y / count];
        let slope = xy / xx;
        let error = ((yy - slope * xy).max(0.0) / (count - 2.0) / xx).sqrt();
        (count >= RATE_SAMPLE && slope > sigmas * error).then_some(slope)
    }
}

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
        let overall = self.crowded.rise(CROWDING_SIGMAS)?;
        Some(1.0 / self.steps.rise(CROWDING_SIGMAS / 2.0)?.min(overall))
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
