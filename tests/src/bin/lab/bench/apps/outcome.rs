//! The figures of a trial, and the table of them.

use std::{fmt, time::Duration};

use lab::load::Records;
use shedder_common::Tier;

use super::traffic::{DEADLINE, ONSET};
use crate::bench::Figures;

/// Each figure's heading, and whether more of it is better.
pub const COLUMNS: [(&str, bool); 12] = [
    ("P0 visits", true),
    ("P0 %", true),
    ("P1 %", true),
    ("P0 % settled", true),
    ("P1 % settled", true),
    ("P0 median ms", false),
    ("P0 slowest ms", false),
    ("goodput %", true),
    ("answers in time %", true),
    ("CPU busy %", true),
    ("P3's files and cache hits %", true),
    ("steal %", false),
];

pub struct Outcome([f64; COLUMNS.len()]);

impl Outcome {
    /// The second half of the overload counts as settled.
    pub fn new(
        records: &Records,
        overload: Duration,
        capacity: f64,
        [busy, own, steal]: [f64; 3],
    ) -> Self {
        let (window, end) = (ONSET..ONSET + overload, ONSET + overload);
        let [whole, settled] = [ONSET, end - overload / 2].map(|from| records.by_tier(from..end));
        // A visit that failed is slower than any, or else losing the slow ones would look fast.
        let p0 = records.0.iter().filter(|it| it.tier == Tier::P0 && window.contains(&it.at));
        let p0 = Figures::of(&p0.collect::<Vec<_>>(), |visit| {
            visit.latency.map_or(f64::INFINITY, |took| 1000.0 * took.as_secs_f64())
        });
        let answered =
            || records.0.iter().filter(|it| it.served_at().is_some_and(|at| window.contains(&at)));
        let in_time = answered().filter(|it| it.latency <= Some(DEADLINE)).count();
        Self([
            whole[0].offered as f64,
            100.0 * whole[0].share(),
            100.0 * whole[1].share(),
            100.0 * settled[0].share(),
            100.0 * settled[1].share(),
            if p0.0.is_empty() { f64::NAN } else { p0.median() },
            p0.0.last().copied().unwrap_or(f64::NAN),
            100.0 * in_time as f64 / (capacity * overload.as_secs_f64()),
            100.0 * in_time as f64 / answered().count() as f64,
            busy,
            own,
            steal,
        ])
    }

    /// The median and the worst of each figure.
    pub fn cells(runs: &[Self]) -> impl Iterator<Item = String> {
        COLUMNS.iter().enumerate().map(|(column, &(_, more_is_better))| {
            let figures = Figures::of(runs, |run| run.0[column]);
            if more_is_better { figures.and_lowest(0) } else { figures.and_highest(0) }
        })
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let figures = COLUMNS.iter().zip(self.0).map(|((name, _), it)| format!("{name} {it:.0}"));
        f.write_str(&figures.collect::<Vec<_>>().join(", "))
    }
}
