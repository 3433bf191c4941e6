//! What became of each request.

use std::{ops::Range, time::Duration};

use shedder_common::Tier;

#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// When the request was due, which is what the times below count from.
    pub at: Duration,
    pub tier: Tier,
    /// What it asked the server to spend, if it said.
    pub cost: Option<Duration>,
    pub earlier_tries: u32,
    /// How far the client itself was behind.
    pub began_after: Duration,
    pub connected_after: Option<Duration>,
    /// `None` unless it got a good answer inside the deadline.
    pub latency: Option<Duration>,
    /// Only known in HTTP/2.
    pub reply: Option<Reply>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reply {
    Good,
    /// A 503 with `Retry-After` and `X-Reason`.
    Shed,
    Other,
}

impl Record {
    pub fn due(at: Duration, tier: Tier, cost: Option<Duration>) -> Self {
        let began_after = Duration::ZERO;
        Self {
            at,
            tier,
            cost,
            earlier_tries: 0,
            began_after,
            connected_after: None,
            latency: None,
            reply: None,
        }
    }

    pub fn served_at(&self) -> Option<Duration> {
        Some(self.at + self.latency?)
    }
}

pub struct Records(pub Vec<Record>);

/// The requests of one tier in one stretch of time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Summary {
    pub offered: usize,
    pub served: usize,
    /// Over the served ones.
    pub p99: Option<Duration>,
}

impl Summary {
    pub fn share(&self) -> f64 {
        self.served as f64 / self.offered as f64
    }
}

impl Records {
    pub fn by_tier(&self, window: Range<Duration>) -> [Summary; 4] {
        Tier::ALL.map(|tier| {
            let within = || {
                self.0.iter().filter(|record| record.tier == tier && window.contains(&record.at))
            };
            let mut latencies: Vec<_> = within().filter_map(|record| record.latency).collect();
            latencies.sort();
            let p99 = latencies.get(latencies.len() * 99 / 100).copied();
            Summary { offered: within().count(), served: latencies.len(), p99 }
        })
    }

    /// Infinite if none was served.
    pub fn p0_p99_millis(&self, window: Range<Duration>) -> f64 {
        self.by_tier(window)[0].p99.map_or(f64::INFINITY, |p99| p99.as_secs_f64() * 1e3)
    }

    /// Requests served a second.
    pub fn goodput(&self, window: Range<Duration>) -> f64 {
        let served: usize = self.by_tier(window.clone()).iter().map(|tier| tier.served).sum();
        served as f64 / (window.end - window.start).as_secs_f64()
    }
}
