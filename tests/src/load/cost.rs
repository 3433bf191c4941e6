//! What requests ask a server to spend on them.

use std::{f64::consts::TAU, time::Duration};

use shedder_common::Tier;

#[derive(Clone, Copy, Debug)]
pub struct Cost {
    /// The mean for each tier.
    pub by_tier: [Duration; 4],
    /// Lognormal with σ = 1, so that one request in a hundred costs over six times the mean.
    pub uneven: bool,
    /// Until this time, costs are multiplied by this factor.
    pub at_first: (Duration, f64),
}

impl Cost {
    pub fn constant(cost: Duration) -> Self {
        Self { by_tier: [cost; 4], uneven: false, at_first: (Duration::ZERO, 1.0) }
    }

    pub(super) fn draw(&self, at: Duration, tier: Tier, random: &mut fastrand::Rng) -> Duration {
        let (until, early_factor) = self.at_first;
        let mut factor = if at < until { early_factor } else { 1.0 };
        if self.uneven {
            // The Box-Muller transform.
            let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (TAU * random.f64()).cos();
            factor *= (normal - 0.5).exp();
        }
        self.by_tier[tier as usize].mul_f64(factor)
    }
}
