//! How one measurement rises with another.

use super::average::ewma_alpha;
use crate::engine::tuning::{RATE_SAMPLE, Times};

/// A slope is learnt from this many points, and counts once it is this many standard errors from zero.
const FIT_SAMPLE: f64 = 2000.0;
pub const FIT_SIGMAS: Times = 5.0;

/// A least-squares line, from fading sums of 1, x, y, x², xy and y².
#[derive(Clone, Copy, Debug, Default)]
pub struct Fit([f64; 6]);

impl Fit {
    pub fn add(&mut self, x: f64, y: f64) {
        let (kept, terms) = (1.0 - ewma_alpha(1.0, FIT_SAMPLE), [1.0, x, y, x * x, x * y, y * y]);
        self.0 = std::array::from_fn(|index| self.0[index] * kept + terms[index]);
    }

    pub fn mean_x(&self) -> f64 {
        self.0[1] / self.0[0]
    }

    /// The slope, if it is this far above zero.
    pub fn rise(&self, sigmas: Times) -> Option<f64> {
        let [count, x, y, xx, xy, yy] = self.0;
        let [xx, xy, yy] = [xx - x * x / count, xy - x * y / count, yy - y * y / count];
        let slope = xy / xx;
        let error = ((yy - slope * xy).max(0.0) / (count - 2.0) / xx).sqrt();
        (count >= RATE_SAMPLE && slope > sigmas * error).then_some(slope)
    }
}
