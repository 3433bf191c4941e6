//! A dry run beside enforcement, on the same requests.

use std::ops::Range;

use shedder::engine::{Doubt, tally};

use super::{Outcome, PerSecond, Share, Workload};
use crate::simulation::{Protection, simulate};

/// What shedder itself reported, from the onset on.
pub struct Report {
    pub refused: [Share; 4],
    pub capacity: Option<PerSecond>,
}

impl Report {
    fn of(Outcome { tallies: [before, after], episodes, .. }: &Outcome) -> Self {
        let refused =
            tally::since(after, before).map(|it| it.refused as f64 / it.asked.max(1) as f64);
        Self { refused, capacity: episodes.iter().rev().find_map(|it| Some(it.capacity?.0)) }
    }
}

pub struct Forecast {
    pub dry: Report,
    pub enforced: Report,
    pub doubt: Option<Doubt>,
}

impl Forecast {
    pub fn of(workload: &Workload) -> Self {
        let settings = format!("dry-run = true\n{}", workload.settings).leak();
        let dry = simulate(&Workload { settings, ..workload.clone() }, Protection::Shedder);
        assert!(
            dry.refused(0.0..workload.end) == 0.0 && dry.evicted == 0,
            "a dry run refuses nothing"
        );
        Self {
            doubt: dry.episodes.iter().find_map(|it| it.doubt),
            dry: Report::of(&dry),
            enforced: Report::of(&simulate(workload, Protection::Shedder)),
        }
    }

    /// In the one of these tiers where it is widest.
    pub fn gap(&self, tiers: Range<usize>) -> Share {
        tiers
            .map(|tier| (self.dry.refused[tier] - self.enforced.refused[tier]).abs())
            .fold(0.0, f64::max)
    }

    /// Each tier is within ten points, and capacity within a fifth where both measured one.
    pub fn agrees(&self) -> bool {
        let capacities = self.dry.capacity.zip(self.enforced.capacity);
        self.gap(0..4) <= 0.1
            && capacities.is_none_or(|(dry, real)| (dry / real - 1.0).abs() <= 0.2)
    }
}
