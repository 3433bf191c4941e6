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
    /// The response time when that was reached.
    proven_at: Seconds,
}

impl Throughput {
    pub fn add(&mut self, departed: f64, traffic: &Traffic) {
        let kept = 1.0 - fade(traffic.elapsed, memory(self.rate(), traffic));
        self.seconds = self.seconds * kept + traffic.elapsed;
        self.departed = self.departed * kept + departed;
        // The variance of a fading sum is half that of a plain one.
        let doubt = PROOF_SIGMAS * (self.departed.max(0.0) * traffic.grain() / 2.0).sqrt();
        self.certain = (self.departed - doubt) / self.seconds.max(SHORTEST_MEMORY / 2.0);
        self.proven *= 1.0 - fade(traffic.elapsed, PROOF_MEMORY);
        // What it did with quick requests says nothing of slow ones.
        let time = traffic.timed.response_time;
        if self.certain >= self.proven
            || self.proven_at > 0.0 && time > STALE_PROOF * self.proven_at
        {
            (self.proven, self.proven_at) = (self.certain.max(0.0), time);
        } else if self.proven_at == 0.0 {
            self.proven_at = time;
        }
    }

    pub fn rate(&self) -> PerSecond {
        (self.departed / self.seconds).max(0.0)
    }
}
