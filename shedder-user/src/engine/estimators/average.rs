//! Averages over uneven ticks.

use crate::engine::tuning::{CHANGE_SIGMAS, CHANGE_TOLERANCE, DEMAND_MEMORY, PerSecond, Seconds};

/// The weight of the newest `elapsed` in an average that fades over `memory`.
pub fn fade(elapsed: Seconds, memory: Seconds) -> f64 {
    1.0 - (-elapsed / memory).exp()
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

    /// `memory` is for arrivals too sparse for the usual one.
    pub fn add(&mut self, elapsed: Seconds, arrived: f64, memory: Seconds) {
        let expected = self.rate * elapsed;
        self.rate += fade(elapsed, memory.max(DEMAND_MEMORY)) * (arrived / elapsed - self.rate);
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
            } else if surprise > CHANGE_SIGMAS * run.arrived.max(run.expected).sqrt() {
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
            ticks.iter().for_each(|arrived| rate.add(0.02, *arrived, 0.0));
            rate.get()
        };
        assert!((after(&[4.0; 200]) - 200.0).abs() < 1.0);
        assert!(after(&[10.0]) < 230.0);
        assert!((after(&[4.0, 4.0, 4.0, 4.0, 4.0, 4.0, 40.0, 40.0]) - 2000.0).abs() < 100.0);
        assert!(after(&[4.0, 4.0]) < 250.0);
    }
}
