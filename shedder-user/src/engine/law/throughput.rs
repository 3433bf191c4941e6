//! What a service delivers, and what it has shown that it can.

use crate::engine::{
    estimators::{Traffic, fade},
    tuning::*,
};

/// How long to average a rate over.
pub(super) fn memory(rate: PerSecond, traffic: &Traffic) -> Seconds {
    let longest = LONGEST_MEMORY.max(MEMORY_RESPONSES * traffic.timed.response_time);
    (CAPACITY_SAMPLE * traffic.grain() / rate.max(1.0)).clamp(SHORTEST_MEMORY, longest)
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Throughput {
    /// Fading sums.
    seconds: Seconds,
    departed: f64,
    /// The rate that is beyond doubt, and its highest, fading slowly.
    pub certain: PerSecond,
    pub proven: PerSecond,
}

impl Throughput {
    pub fn add(&mut self, departed: f64, traffic: &Traffic) {
        let kept = 1.0 - fade(traffic.elapsed, memory(self.rate(), traffic));
        self.seconds = self.seconds * kept + traffic.elapsed;
        self.departed = self.departed * kept + departed;
        // The variance of a fading sum is half that of a plain one.
        let doubt = PROOF_SIGMAS * (self.departed.max(0.0) * traffic.grain() / 2.0).sqrt();
        self.certain = (self.departed - doubt) / self.seconds.max(SHORTEST_MEMORY / 2.0);
        self.proven = (self.proven * (1.0 - fade(traffic.elapsed, PROOF_MEMORY))).max(self.certain);
    }

    pub fn rate(&self) -> PerSecond {
        (self.departed / self.seconds).max(0.0)
    }
}
