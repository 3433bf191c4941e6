//! A percentile of the times that requests have taken.

use std::collections::VecDeque;

use crate::engine::tuning::{LATENCY_SAMPLE, LATENCY_WINDOW, Seconds};

/// Recently finished requests: when, how long each took, and how many each stands for.
#[derive(Default)]
pub(super) struct Finished(VecDeque<(Seconds, Seconds, f64)>);

impl Finished {
    pub fn add(&mut self, at: Seconds, latency: Seconds, weight: f64) {
        self.0.truncate(LATENCY_SAMPLE - 1);
        self.0.push_front((at, latency, weight));
    }

    /// The percentile over these and the requests still `waiting`, or zero with no requests.
    pub fn percentile(
        &self,
        now: Seconds,
        waiting: impl Iterator<Item = (Seconds, f64)>,
        percentile: f64,
    ) -> Seconds {
        let recent = self.0.iter().take_while(|(at, ..)| now - at < LATENCY_WINDOW);
        let mut all: Vec<_> =
            recent.map(|(_, latency, weight)| (*latency, *weight)).chain(waiting).collect();
        all.sort_unstable_by(|left, right| right.0.total_cmp(&left.0));
        let mut above =
            all.iter().map(|(_, weight)| weight).sum::<f64>() * (1.0 - percentile / 100.0);
        let reached = all.iter().find(|(_, weight)| {
            above -= weight;
            above < 0.0
        });
        reached.map_or(0.0, |(latency, _)| latency.max(0.0))
    }
}
