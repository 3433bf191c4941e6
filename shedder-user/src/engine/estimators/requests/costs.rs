//! What a request of each tier costs, judged by how long it takes apart from waiting.

use crate::engine::{estimators::average::fade, tuning::*};

/// For each tier, fading sums of the powers of its requests' times.
#[derive(Clone, Debug, Default)]
pub(super) struct Costs(pub [[f64; 3]; 4]);

impl Costs {
    pub fn add(&mut self, tier: usize, time: Seconds) {
        let kept = 1.0 - fade(1.0, COST_SAMPLE);
        let [count, sum, squares] = self.0[tier].map(|sum| sum * kept);
        self.0[tier] = [count + 1.0, sum + time, squares + time * time];
    }

    /// The least and the most that a tier's mean may be.
    fn bounds(&[count, sum, squares]: &[f64; 3]) -> Option<(Seconds, Seconds)> {
        let mean = sum / count;
        let error = COST_SIGMAS * ((squares / count - mean * mean).max(0.0) / (count - 1.0)).sqrt();
        (count >= LEAST_COST_SAMPLE).then_some((mean - error, mean + error))
    }

    /// Each tier's cost over the cheapest one's. It is 1 unless the difference is beyond doubt.
    pub fn relative(&self) -> [Times; 4] {
        let bounds = self.0.each_ref().map(Self::bounds);
        let cheapest = bounds.iter().flatten().map(|(_, most)| *most).fold(f64::MAX, f64::min);
        bounds.map(|bounds| {
            let ratio = bounds.map_or(1.0, |(least, _)| least / cheapest.max(INSTANT));
            if ratio < TELLING_COST { 1.0 } else { ratio.min(GREATEST_COST) }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_difference_counts() {
        let (mut costs, mut random) = (Costs::default(), fastrand::Rng::with_seed(1));
        for _ in 0..300 {
            for (tier, mean) in [0.02, 0.022, 0.02, 0.2].into_iter().enumerate() {
                costs.add(tier, -mean * (1.0 - random.f64()).ln());
            }
            assert_eq!(costs.relative()[..3], [1.0; 3]);
        }
        assert!((6.0..11.0).contains(&costs.relative()[3]), "{:?}", costs.relative());
    }
}
