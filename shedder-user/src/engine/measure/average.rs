//! Averages over uneven ticks.

use crate::engine::tuning::{PerSecond, SIGMAS, Seconds, Share};

/// A smaller change of rate is left to the average.
const CHANGE_TOLERANCE: Share = 0.4;

/// The weight of the newest `elapsed` in an average that fades over `window`.
pub fn ewma_alpha(elapsed: Seconds, window: Seconds) -> f64 {
    1.0 - (-elapsed / window).exp()
}

/// The ratio of two fading sums, which is right from the first value.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ratio {
    pub above: f64,
    pub below: f64,
}

impl Ratio {
    /// `windows` is the time since the last, in units of the window that it fades over.
    pub fn add(&mut self, above: f64, below: f64, windows: f64) {
        let kept = (-windows).exp();
        *self = Self { above: self.above * kept + above, below: self.below * kept + below };
    }

    pub fn get(&self) -> Option<f64> {
        (self.below > 0.0).then(|| self.above / self.below)
    }
}

/// A rate of random arrivals: smooth while it holds, and right at once after a clear change.
#[derive(Clone, Copy, Debug, Default)]
pub struct ArrivalRate {
    rate: PerSecond,
    /// The ticks since arrivals were last no more than expected, and since they were no fewer.
    runs: [Run; 2],
}

#[derive(Clone, Copy, Debug, Default)]
struct Run {
    seconds: Seconds,
    arrived: f64,
    expected: f64,
}

impl ArrivalRate {
    pub fn get(&self) -> PerSecond {
        self.rate
    }

    pub fn add(&mut self, elapsed: Seconds, arrived: f64, window: Seconds) {
        let expected = self.rate * elapsed;
        self.rate += ewma_alpha(elapsed, window) * (arrived / elapsed - self.rate);
        for (side, sign) in [1.0, -1.0].into_iter().enumerate() {
            let run = &mut self.runs[side];
            *run = Run {
                seconds: run.seconds + elapsed,
                arrived: run.arrived + arrived,
                expected: run.expected + expected,
            };
            let surprise = sign * (run.arrived - run.expected);
            if surprise <= CHANGE_TOLERANCE * run.expected {
                *run = Run::default();
            } else if surprise > 2.0 * SIGMAS * run.arrived.max(run.expected).sqrt() {
                (self.rate, self.runs) = (run.arrived / run.seconds, Default::default());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_shows_within_two_ticks_and_a_blip_hardly_at_all() {
        let mut rate = ArrivalRate::default();
        let mut after = |ticks: &[f64]| {
            ticks.iter().for_each(|arrived| rate.add(0.02, *arrived, 0.3));
            rate.get()
        };
        assert!((after(&[4.0; 200]) - 200.0).abs() < 1.0);
        assert!(after(&[10.0]) < 230.0);
        assert!((after(&[4.0, 4.0, 4.0, 4.0, 4.0, 4.0, 40.0, 40.0]) - 2000.0).abs() < 100.0);
        assert!(after(&[4.0, 4.0]) < 250.0);
    }
}
