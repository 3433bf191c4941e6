//! What became of a run's requests.

use std::ops::Range;

use shedder::engine::Warning;

/// The requests of one tier that began in one second.
#[derive(Clone, Default)]
pub struct Tally {
    pub offered: u64,
    pub served: u64,
    pub refused: u64,
    /// SYNs, and how many of them got in: first ones, then retransmissions.
    pub syns: [[u64; 2]; 2],
    /// For P0 only.
    pub latencies: Vec<f32>,
}

#[derive(Default)]
pub struct Outcome {
    pub by_second: Vec<[Tally; 4]>,
    pub p0_overload_ticks: u32,
    pub evicted: usize,
    /// All that the engine announced, with the time.
    pub log: String,
    /// What it said at the end.
    pub warnings: Vec<Warning>,
    pub headroom: Option<f64>,
}

impl Outcome {
    pub fn sum(
        &self,
        seconds: Range<usize>,
        tiers: Range<usize>,
        count: impl Fn(&Tally) -> u64,
    ) -> f64 {
        let tallies = self.by_second[seconds].iter().flat_map(|second| &second[tiers.clone()]);
        tallies.map(count).sum::<u64>() as f64
    }

    pub fn served(&self, seconds: Range<usize>, tier: usize) -> f64 {
        self.sum(seconds.clone(), tier..tier + 1, |tally| tally.served)
            / self.sum(seconds, tier..tier + 1, |tally| tally.offered)
    }

    pub fn goodput(&self, seconds: Range<usize>) -> f64 {
        self.sum(seconds.clone(), 0..4, |tally| tally.served) / seconds.len() as f64
    }

    pub fn refused(&self, seconds: Range<usize>) -> f64 {
        self.sum(seconds, 0..4, |tally| tally.refused)
    }

    pub fn refused_share(&self, seconds: Range<usize>) -> f64 {
        self.refused(seconds.clone()) / self.sum(seconds, 0..4, |tally| tally.offered)
    }

    pub fn p0_p99(&self, seconds: Range<usize>) -> f64 {
        let mut all: Vec<_> =
            self.by_second[seconds].iter().flat_map(|second| second[0].latencies.clone()).collect();
        all.sort_by(f32::total_cmp);
        all.get(all.len() * 99 / 100).map_or(f64::INFINITY, |p99| (*p99).into())
    }
}
