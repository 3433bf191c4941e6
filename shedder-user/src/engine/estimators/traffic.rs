//! What the XDP counters say about demand, in connections that really complete their handshake.

use std::time::Duration;

use shedder_common::{
    classify::Marking,
    counters::{ServiceCounters, TierCounters, zip_words},
};

use super::fade;
use crate::engine::{TICK, tuning::*};

#[derive(Clone, Copy, Debug, Default)]
struct TierTraffic {
    attempts_per_second: f64,
    watched: f64,
    completed: f64,
}

impl TierTraffic {
    /// The share of admitted attempts that become connections. With nothing known it is 1.
    fn completion(&self) -> f64 {
        ((self.completed + 1.0) / (self.watched + 1.0)).min(1.0)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Traffic {
    tiers: [TierTraffic; 4],
    steady_demand: f64,
    /// The last totals, and when they were read.
    counted: Option<(Duration, ServiceCounters)>,
    /// When a trusted source was last seen with a mark, and without one.
    pub marked_at: Option<Duration>,
    pub unmarked_at: Option<Duration>,
    /// The length of the last tick.
    pub elapsed: Seconds,
    /// Connections that reached the service in the last tick.
    pub arrivals: f64,
    /// Attempts that the gate turned down in the last tick, dry-run or not.
    pub refused: u64,
    /// Receive buffer space that datagrams took in the last tick.
    pub datagram_bytes: u64,
}

impl Traffic {
    /// Takes in the counters' totals. `overflowing` says that the kernel was dropping SYNs itself,
    /// which must not be mistaken for a flood.
    pub fn observe(&mut self, now: Duration, totals: &ServiceCounters, overflowing: bool) {
        let (elapsed, earlier) = match self.counted.replace((now, *totals)) {
            Some((then, earlier)) => (now.saturating_sub(then), earlier),
            None => (TICK, *totals),
        };
        let growth = zip_words(*totals, &earlier, u64::saturating_sub);
        let seen = |marking: Marking| (growth.markings[marking as usize] > 0).then_some(now);
        self.marked_at = seen(Marking::Trusted).or(self.marked_at);
        self.unmarked_at = seen(Marking::Missing).or(self.unmarked_at);
        self.elapsed = elapsed.as_secs_f64().max(1e-6);
        (self.arrivals, self.refused, self.datagram_bytes) = (0.0, 0, growth.datagram_bytes);
        for (index, (tier, counts)) in self.tiers.iter_mut().zip(&growth.tiers).enumerate() {
            let TierCounters { admitted, shed, would_shed, watched, completed, .. } = *counts;
            let passed =
                (admitted + would_shed + if index == 0 { growth.exempt } else { 0 }) as f64;
            let (watched, completed) = (watched as f64, completed as f64);
            self.refused += shed + would_shed;

            let rate = (passed + shed as f64) / self.elapsed;
            tier.attempts_per_second +=
                fade(self.elapsed, DEMAND_MEMORY) * (rate - tier.attempts_per_second);
            if !overflowing {
                let memory = if tier.completed < COMPLETION_SAMPLE {
                    SPARSE_COMPLETION_MEMORY
                } else {
                    COMPLETION_MEMORY
                };
                let kept = 1.0 - fade(self.elapsed, memory);
                tier.watched = tier.watched * kept + watched;
                tier.completed = tier.completed * kept + completed;
            }
            // Watched handshakes are counted; the rest, and datagrams, are estimated.
            self.arrivals += completed + (passed - watched).max(0.0) * tier.completion();
        }
        self.steady_demand +=
            fade(self.elapsed, STEADY_MEMORY) * (self.demand()[3] - self.steady_demand);
    }

    /// The connections a second that all tiers have been asking for.
    pub fn steady_demand(&self) -> f64 {
        self.steady_demand
    }

    pub fn completion(&self) -> [f64; 4] {
        self.tiers.map(|tier| tier.completion())
    }

    /// For each tier, the connections a second that it and all higher tiers ask for.
    pub fn demand(&self) -> [f64; 4] {
        let mut sum = 0.0;
        self.tiers.map(|tier| {
            sum += tier.attempts_per_second * tier.completion();
            sum
        })
    }
}
