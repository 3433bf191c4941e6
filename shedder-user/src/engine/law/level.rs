//! The law for a signal with no backlog behind it, which is taken at its word:
//!
//! ```text
//! rate = capacity × (1 + gain × (1 − pressure))
//! ```

use super::limiter::{Allowance, Limiter};
use crate::engine::{
    measure::{Demand, Ratio},
    tuning::*,
};

#[derive(Clone, Debug, Default)]
pub(super) struct Level {
    admitted: Ratio,
    /// Rises while the signal is over its limit and falls while not, so that a brief dip does not reset it.
    over_for: Seconds,
    quiet_for: Seconds,
    pub limiter: Option<Limiter>,
}

impl Level {
    pub fn is_strained(&self) -> bool {
        self.over_for >= HORIZON
    }

    pub fn step(&mut self, pressure: f64, demand: &Demand) -> Option<Allowance> {
        let (elapsed, is_over) = (demand.elapsed, pressure >= 1.0);
        self.admitted.add(demand.arrived, elapsed, elapsed / (2.0 * HORIZON));
        self.over_for =
            (self.over_for + if is_over { elapsed } else { -elapsed }).clamp(0.0, HORIZON);
        self.quiet_for = if is_over || demand.refused > 0 { 0.0 } else { self.quiet_for + elapsed };
        let first =
            self.is_strained().then(|| Limiter::new(self.admitted.get().unwrap_or(0.0), HORIZON));
        self.limiter = self.limiter.or(first).filter(|_| self.quiet_for < 2.0 * RELEASE_DELAY);
        let limiter = self.limiter.as_mut()?;
        if is_over {
            limiter.measure(demand.arrived, elapsed, 2.0 * HORIZON);
        } else {
            // The further from the limit, the faster.
            limiter.probe(demand, HORIZON / (4.0 * (1.0 - pressure)));
        }
        let capacity = limiter.capacity();
        let assured = f64::from(!is_over) * FITTING_SHARE * capacity;
        let rate = capacity * (1.0 + LEVEL_GAIN * (1.0 - pressure));
        Some(Allowance { rate, capacity, assured: [f64::MAX, assured, assured, assured] })
    }
}
