//! The score of many workloads, by family, as a Markdown table.

use std::{fmt, ops::Range};

use anyhow::Result;

use super::{
    Share, Workload,
    families::{self, family},
    score::{Score, in_parallel},
};

/// The part that every test run scores: twelve of each family.
pub const RECORDED_SEEDS: Range<u64> = 0..324;
/// Where its table is kept.
pub const RECORD: &str = "tests/simulation/score.md";

pub const HEADER: &str = "| family | workloads | hold % | P0 lost | P1 lost | work lost | harmed |
|---|---|---|---|---|---|---|";

pub struct Scored {
    pub seed: u64,
    pub traits: Vec<&'static str>,
    pub score: Score,
}

/// It leaves out those that need the traces, if no folder is named.
pub fn score_seeds(
    seeds: Range<u64>,
    adjust: impl Fn(Workload) -> Workload + Sync,
) -> Result<Vec<Scored>> {
    let drawn: Vec<_> =
        seeds.filter_map(|it| families::draw(it).transpose()).collect::<Result<_>>()?;
    Ok(in_parallel(&drawn, |(workload, traits)| Scored {
        seed: workload.seed,
        traits: traits.clone(),
        score: Score::of(&adjust(workload.clone())),
    }))
}

#[derive(Debug)]
pub struct Row {
    pub name: String,
    pub workloads: usize,
    pub holding: Share,
    /// The mean of [`Score::loss`].
    pub loss: [Share; 3],
    /// The workloads in which P0 and P1 are over a point worse off than with no protection.
    pub harmed: usize,
}

impl Row {
    pub fn of<'a>(name: impl ToString, all: impl Iterator<Item = &'a Scored>) -> Option<Self> {
        let scores: Vec<_> = all.map(|it| &it.score).collect();
        let mean = |of: &dyn Fn(&Score) -> f64| {
            scores.iter().map(|it| of(it)).sum::<f64>() / scores.len() as f64
        };
        (!scores.is_empty()).then(|| Self {
            name: name.to_string(),
            workloads: scores.len(),
            holding: mean(&|it| it.holds().into()),
            loss: [0, 1, 2].map(|index| mean(&|it| it.loss()[index])),
            harmed: scores.iter().filter(|it| it.harm() > 0.01).count(),
        })
    }

    pub fn by_family(all: &[Scored]) -> Vec<Self> {
        let of = |name| Self::of(name, all.iter().filter(move |it| family(it.seed) == name));
        families::names().into_iter().filter_map(of).collect()
    }

    /// The reverse of printing it.
    pub fn read(line: &str) -> Option<Self> {
        let cells: Vec<_> = line.trim_matches('|').split('|').map(str::trim).collect();
        let [name, workloads, holding, p0, p1, work, harmed] = cells[..] else { return None };
        let share = |percent: &str| percent.parse().ok().map(|it: f64| it / 100.0);
        Some(Self {
            name: name.into(),
            workloads: workloads.parse().ok()?,
            holding: share(holding)?,
            loss: [share(p0)?, share(p1)?, share(work)?],
            harmed: harmed.parse().ok()?,
        })
    }
}

impl fmt::Display for Row {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, workloads, holding, loss, harmed } = self;
        let (holding, [p0, p1, work]) = (100.0 * holding, loss.map(|share| 100.0 * share));
        write!(
            out,
            "| {name} | {workloads} | {holding:.0} | {p0:.1} | {p1:.1} | {work:.1} | {harmed} |"
        )
    }
}
