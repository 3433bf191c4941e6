//! What requests ask a server to spend on them.

use std::{f64::consts::TAU, time::Duration};

use fastrand::Rng;

/// How costs spread about their mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spread {
    Constant,
    Exponential,
    /// With this σ.
    Lognormal(f64),
    /// One request in ten costs ten times as much as the others.
    Uneven,
}

impl Spread {
    /// Its mean is 1.
    pub fn draw(self, random: &mut Rng) -> f64 {
        match self {
            Self::Constant => 1.0,
            Self::Exponential => -(1.0 - random.f64()).ln(),
            Self::Lognormal(sigma) => {
                // The Box-Muller transform.
                let radius = (2.0 * Self::Exponential.draw(random)).sqrt();
                (sigma * radius * (TAU * random.f64()).cos() - sigma * sigma / 2.0).exp()
            }
            Self::Uneven => (if random.u8(..10) == 0 { 10.0 } else { 1.0 }) / 1.9,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Cost {
    pub mean: Duration,
    pub spread: Spread,
    /// Until this time, costs are multiplied by this factor.
    pub at_first: (Duration, f64),
}

impl Cost {
    pub fn constant(mean: Duration) -> Self {
        Self { mean, spread: Spread::Constant, at_first: (Duration::ZERO, 1.0) }
    }

    pub(super) fn draw(&self, at: Duration, random: &mut Rng) -> Duration {
        let (until, early_factor) = self.at_first;
        self.mean.mul_f64(self.spread.draw(random) * if at < until { early_factor } else { 1.0 })
    }
}
