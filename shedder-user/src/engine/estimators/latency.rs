//! Timing requests from a connection's byte counts, and taking a percentile of the times.

use std::{collections::VecDeque, time::Duration};

use crate::engine::{
    observation::Exchange,
    tuning::{LATENCY_SAMPLE, LATENCY_WINDOW},
};

/// One connection, whose client asks and whose server answers in turn.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Conversation {
    /// What the last poll saw; `None` if the connection's past is unknown.
    last: Option<Exchange>,
    /// When the last byte of the request that is waiting arrived.
    pub asked_at: Option<Duration>,
}

impl Conversation {
    pub fn from_the_start() -> Self {
        Self { last: Some(Exchange::default()), asked_at: None }
    }

    /// How long it had been, at the last poll, since a request came or waited.
    pub fn idle_time(&self) -> Duration {
        let idle = self.last.filter(|_| self.asked_at.is_none());
        idle.map_or(Duration::ZERO, |last| last.since_data_received)
    }

    /// Takes in a poll. Returns the latency of what was answered since `polled_at`, and how many
    /// requests that was.
    pub fn observe(
        &mut self,
        polled_at: Duration,
        now: Duration,
        info: Exchange,
    ) -> Option<(Duration, f64)> {
        let is_waiting = info.data_segments_in > 0
            && (info.bytes_sent == 0 || info.since_data_received < info.since_data_sent);
        let heard_at = now.saturating_sub(info.since_data_received);
        let asked_at = std::mem::replace(&mut self.asked_at, is_waiting.then_some(heard_at));
        let last = self.last.replace(info)?;
        let requests = info.data_segments_in.wrapping_sub(last.data_segments_in);
        // The rest of a long response, or a push, answers nothing.
        if info.bytes_sent == last.bytes_sent || asked_at.is_none() && requests == 0 {
            return None;
        }
        let answered_at = now.saturating_sub(info.since_data_sent).max(polled_at);
        let count =
            requests.min(info.data_segments_out.wrapping_sub(last.data_segments_out)).max(1);
        let asked_at = asked_at.filter(|_| count == 1).unwrap_or(if is_waiting {
            polled_at
        } else {
            heard_at
        });
        Some((answered_at.saturating_sub(asked_at) / count, count.into()))
    }

    /// The latency of the request that a connection was closed after, some time since `polled_at`.
    /// Without these, only slow requests would be left to count.
    pub fn close(&self, polled_at: Duration, now: Duration) -> Option<Duration> {
        let was_silent = self.last.is_some_and(|last| last.data_segments_in == 0);
        let asked_at = self.asked_at.or(was_silent.then_some(polled_at))?;
        Some((polled_at + now.saturating_sub(polled_at) / 2).saturating_sub(asked_at))
    }
}

/// Recently finished requests: when, how long each took, and how many each stands for.
#[derive(Default)]
pub(super) struct Finished(VecDeque<(Duration, Duration, f64)>);

impl Finished {
    pub fn add(&mut self, now: Duration, latency: Duration, weight: f64) {
        self.0.truncate(LATENCY_SAMPLE - 1);
        self.0.push_front((now, latency, weight));
    }

    /// The percentile over these and the requests still `waiting`, or zero with no requests.
    pub fn percentile(
        &self,
        now: Duration,
        waiting: impl Iterator<Item = (Duration, f64)>,
        percentile: f64,
    ) -> Duration {
        let recent =
            self.0.iter().take_while(|(at, ..)| (now - *at).as_secs_f64() < LATENCY_WINDOW);
        let mut all: Vec<_> =
            recent.map(|(_, latency, weight)| (*latency, *weight)).chain(waiting).collect();
        all.sort_unstable_by_key(|(latency, _)| std::cmp::Reverse(*latency));
        let mut above =
            all.iter().map(|(_, weight)| weight).sum::<f64>() * (1.0 - percentile / 100.0);
        let reached = all.iter().find(|(_, weight)| {
            above -= weight;
            above < 0.0
        });
        reached.map_or(Duration::ZERO, |(latency, _)| *latency)
    }
}
