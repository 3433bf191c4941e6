//! What a request of each tier costs, judged by how long it takes apart from waiting.
//!
//! It goes by the harmonic mean, so that long polls among a tier's requests do not make it costly.

use crate::engine::tuning::*;

#[derive(Clone, Debug)]
pub(super) struct Costs {
    /// For each tier, fading sums of the powers of its requests' speeds.
    sums: [[f64; 3]; 4],
    /// Each tier's cost over the cheapest one's. It is 1 unless the difference is beyond doubt.
    pub relative: [Times; 4],
}

impl Default for Costs {
    fn default() -> Self {
        Self { sums: [[0.0; 3]; 4], relative: [1.0; 4] }
    }
}

impl Costs {
    pub fn add(&mut self, tier: usize, time: Seconds) {
        let [count, sum, squares] =
            self.sums[tier].map(|sum| sum * (1.0 - 1.0 / (FEW * RATE_SAMPLE)));
        self.sums[tier] = [count + 1.0, sum + time.recip(), squares + time.powi(-2)];
    }

    /// A tier's mean speed, and the factor by which that may be wrong.
    fn speed(&[count, sum, squares]: &[f64; 3]) -> Option<(PerSecond, Times)> {
        let cv_squared = (squares * count / (sum * sum) - 1.0).max(FEW / count);
        (count > 1.0).then(|| (sum / count, 1.0 + SIGMAS * (cv_squared / count).sqrt()))
    }

    pub fn end_tick(&mut self) {
        let speeds = self.sums.each_ref().map(Self::speed);
        // P0's health checks are no measure of the others.
        let fastest =
            speeds[1..].iter().flatten().map(|(speed, doubt)| speed / doubt).fold(0.0, f64::max);
        self.relative = speeds.map(|it| {
            let clear = it.filter(|(speed, doubt)| fastest > SPIKE * speed * doubt);
            clear.map_or(1.0, |(speed, _)| (fastest / speed).min(GREATEST_COST))
        });
    }
}
