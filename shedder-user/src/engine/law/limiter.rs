//! Capacity, while the law is engaged: what the service delivers when it is the bottleneck.

use crate::engine::{
    measure::{Demand, Ratio},
    tuning::*,
};

/// What an engaged regulator allows, in requests a second.
#[derive(Clone, Copy, Debug)]
pub(super) struct Allowance {
    /// Over any connection.
    pub rate: PerSecond,
    pub capacity: PerSecond,
    /// For each tier, the load of it and those above, up to which it needs no metering.
    pub assured: [PerSecond; 4],
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Limiter {
    delivered: Ratio,
    /// The estimate over what was delivered. It grows while the service has room to spare.
    gain: Times,
    /// For how long the service has been the bottleneck, and what it delivered then.
    busy: Ratio,
}

impl Limiter {
    /// The first estimate counts for as much as `weight` of measuring.
    pub fn new(capacity: PerSecond, weight: Seconds) -> Self {
        Self {
            delivered: Ratio { above: capacity * weight, below: weight },
            gain: 1.0,
            busy: Ratio::default(),
        }
    }

    pub fn capacity(&self) -> PerSecond {
        self.delivered.get().unwrap_or(0.0).max(LEAST_RATE) * self.gain
    }

    /// A tick in which the service was the bottleneck.
    pub fn measure(&mut self, delivered: Requests, elapsed: Seconds, window: Seconds) {
        self.delivered.above = self.capacity() * self.delivered.below;
        self.gain = 1.0;
        self.delivered.add(delivered, elapsed, elapsed / window);
        self.busy.add(delivered, elapsed, elapsed / LONGEST_AVERAGE);
    }

    /// A tick in which it was not. With nothing to measure, the estimate grows, ever faster.
    pub fn probe(&mut self, demand: &Demand, step_time: Seconds) {
        if self.capacity() < FEW * demand.load()[3] {
            self.gain *= (GROWTH * self.gain.min(SPIKE) * demand.elapsed / step_time).exp();
        }
    }

    /// What it delivered as the bottleneck, once that is many requests.
    pub fn measured(&self) -> Option<PerSecond> {
        self.busy.get().filter(|_| self.busy.above >= RATE_SAMPLE && self.busy.below >= HORIZON)
    }
}
