//! A percentile of the times that requests have taken.

use std::collections::VecDeque;

use crate::engine::tuning::Seconds;

/// How long a finished request counts.
const LATENCY_WINDOW: Seconds = 1.0;
/// The most finished requests that do, and the most that wait. It bounds the sort.
const LATENCY_SAMPLE: usize = 1024;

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
        most_waiting: usize,
        percentile: f64,
    ) -> Seconds {
        let stride = most_waiting.div_ceil(LATENCY_SAMPLE).max(1);
        let waiting = waiting.step_by(stride).map(|(age, weight)| (age, weight * stride as f64));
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
