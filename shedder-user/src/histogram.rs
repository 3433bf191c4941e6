//! Response times, counted in fixed buckets.

use serde::{Deserialize, Serialize};

/// In seconds. One more bucket takes the rest.
pub const BOUNDS: [f64; 13] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

/// The counts are estimates, since a timed request may stand for several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Histogram {
    pub counts: [f64; BOUNDS.len() + 1],
    pub seconds: f64,
}

impl Histogram {
    pub fn add(&mut self, seconds: f64, weight: f64) {
        self.counts[BOUNDS.partition_point(|bound| *bound < seconds)] += weight;
        self.seconds += seconds.max(0.0) * weight;
    }

    /// With `other` added `times` over.
    pub fn plus(self, other: &Self, times: f64) -> Self {
        let counts =
            std::array::from_fn(|at| (self.counts[at] + times * other.counts[at]).max(0.0));
        Self { counts, seconds: self.seconds + times * other.seconds }
    }

    pub fn total(&self) -> f64 {
        self.counts.iter().sum()
    }

    /// The bucket that this share of the requests is within, like `≤50ms`, if more went `unanswered`.
    pub fn show(&self, share: f64, unanswered: f64) -> Option<String> {
        let total = Some(self.total() + unanswered).filter(|total| *total >= 1.0)?;
        if self.total() < share * total {
            return Some("unanswered".into());
        }
        let within = (0..BOUNDS.len())
            .find(|last| self.counts[..=*last].iter().sum::<f64>() >= share * total);
        Some(match within.map(|at| BOUNDS[at]) {
            Some(bound @ ..1.0) => format!("≤{}ms", bound * 1e3),
            Some(bound) => format!("≤{bound}s"),
            None => format!(">{}s", BOUNDS[BOUNDS.len() - 1]),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_is_in_its_own_bucket_and_weights_count() {
        let mut histogram = Histogram::default();
        assert_eq!(histogram.show(0.5, 0.0), None);
        [(0.05, 90.0), (0.051, 9.0), (11.0, 1.0)]
            .into_iter()
            .for_each(|(seconds, weight)| histogram.add(seconds, weight));
        assert_eq!(
            [0.5, 0.95, 0.999].map(|share| histogram.show(share, 0.0).unwrap()),
            ["≤50ms", "≤100ms", ">10s"]
        );
        assert_eq!(
            [0.5, 0.99].map(|share| histogram.show(share, 2.0).unwrap()),
            ["≤50ms", "unanswered"]
        );
    }
}
