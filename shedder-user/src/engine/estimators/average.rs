//! Averages over uneven ticks.

use crate::engine::tuning::Seconds;

/// The weight of the newest `elapsed` in an average that fades over `memory`.
pub fn fade(elapsed: Seconds, memory: Seconds) -> f64 {
    1.0 - (-elapsed / memory).exp()
}
