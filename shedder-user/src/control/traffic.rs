//! What the XDP counters say about demand, in connections that really complete their handshake.

use std::time::Duration;

use shedder_common::counters::{ServiceCounters, TierCounters};

use super::fade;

/// Seconds over which demand is averaged, to follow a spike and to see past chance.
const DEMAND_MEMORY: f64 = 0.3;
const STEADY_MEMORY: f64 = 1.0;
/// The completed share is averaged over this many handshakes, within these seconds.
const COMPLETION_SAMPLE: f64 = 30.0;
const COMPLETION_MEMORY: [f64; 2] = [0.3, 3.0];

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
    /// The length of the last tick, in seconds.
    pub(super) elapsed: f64,
    /// Connections that reached the service in the last tick.
    pub arrivals: f64,
    /// Attempts that the gate turned down in the last tick, dry-run or not.
    pub refused: u64,
    /// Receive buffer space that datagrams took in the last tick.
    pub datagram_bytes: u64,
}

impl Traffic {
    /// Takes in how much the counters grew over `elapsed`. `overflowing` says that the kernel was
    /// dropping SYNs itself, which must not be mistaken for a flood.
    pub fn observe(&mut self, elapsed: Duration, growth: &ServiceCounters, overflowing: bool) {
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
                let memory = COMPLETION_MEMORY[usize::from(tier.completed < COMPLETION_SAMPLE)];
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
    pub(super) fn steady_demand(&self) -> f64 {
        self.steady_demand
    }

    pub(super) fn completion(&self) -> [f64; 4] {
        self.tiers.map(|tier| tier.completion())
    }

    /// For each tier, the connections a second that it and all higher tiers ask for.
    pub(super) fn demand(&self) -> [f64; 4] {
        let mut sum = 0.0;
        self.tiers.map(|tier| {
            sum += tier.attempts_per_second * tier.completion();
            sum
        })
    }
}
