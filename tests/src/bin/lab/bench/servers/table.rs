//! One Markdown row a case: shedder's median and worst run, then the medians with no shedder.

use std::collections::BTreeMap;

use lab::servers::Capacity;

use super::{cases::Case, outcome::Outcome};
use crate::bench::figures::{Figures, print_header, print_row};

pub struct Row<'a> {
    pub case: &'a Case,
    pub capacity: Capacity,
    /// Either is empty if those trials were left out.
    pub guarded: Vec<Outcome>,
    pub bare: Vec<Outcome>,
    /// The targets that each guarded run missed.
    pub misses: Vec<Vec<&'static str>>,
}

/// A cell about some runs, which is blank if there were none.
fn cell(
    runs: &[Outcome],
    figure: impl Fn(&Outcome) -> f64,
    show: impl Fn(&Figures) -> String,
) -> String {
    if runs.is_empty() { String::new() } else { show(&Figures::of(runs, figure)) }
}

fn median(runs: &[Outcome], figure: impl Fn(&Outcome) -> f64) -> String {
    cell(runs, figure, |figures| match figures.median() {
        median if median.is_finite() => format!("{median:.0}"),
        _ => "–".into(),
    })
}

impl<'a> Row<'a> {
    pub fn new(case: &'a Case, capacity: Capacity) -> Self {
        Self { case, capacity, guarded: Vec::new(), bare: Vec::new(), misses: Vec::new() }
    }

    fn lowest(&self, decimals: usize, figure: impl Fn(&Outcome) -> f64) -> String {
        // "100" says as much as "100.0", in a table that is wide enough.
        cell(&self.guarded, figure, |figures| figures.and_lowest(decimals).replace(".0", ""))
    }

    fn highest(&self, decimals: usize, figure: impl Fn(&Outcome) -> f64) -> String {
        cell(&self.guarded, figure, |figures| figures.and_highest(decimals))
    }

    fn cells(&self) -> Vec<String> {
        let Self { case, capacity, guarded, bare, .. } = self;
        let mut cells =
            vec![format!("`{}`", case.name), self.missed(), format!("{:.0}", capacity.rate)];
        cells.push(self.lowest(0, |run| run.goodput));
        cells.extend((0..4).map(|tier| self.lowest(1, |run| run.served[tier])));
        cells.push(self.highest(if case.is_overload() { 0 } else { 2 }, |run| run.refused));
        cells.push(self.highest(0, |run| run.p0_p99));
        cells.push(median(if guarded.is_empty() { bare } else { guarded }, |run| run.calm_p0_p99));
        if case.is_overload() {
            cells.push(self.lowest(1, |run| run.p0_from_onset));
            cells.push(self.highest(0, |run| run.settled_after));
            let has_tail = guarded.iter().all(|run| run.back_after.is_some());
            let back = self.highest(0, |run| run.back_after.unwrap_or_default());
            cells.push(if has_tail { back } else { String::new() });
        }
        cells.push(median(bare, |run| run.goodput));
        let shares = [0, 1, 2, 3].map(|tier| median(bare, |run| run.served[tier]));
        cells.push(shares.join(" ").trim().into());
        let steal = guarded.iter().chain(bare).map(|run| run.steal).fold(0.0, f64::max);
        cells.push(format!("{steal:.0}"));
        cells.push(self.notes());
        cells
    }

    /// Each target that was missed, and in how many rounds.
    fn missed(&self) -> String {
        let mut counts = BTreeMap::<_, usize>::new();
        self.misses.iter().flatten().for_each(|target| *counts.entry(target).or_default() += 1);
        let rounds = self.misses.len();
        let each = counts.iter().map(|(target, count)| format!("{target} {count}/{rounds}"));
        each.collect::<Vec<_>>().join(", ")
    }

    /// Those of the run with the median goodput.
    fn notes(&self) -> String {
        let mut runs: Vec<_> =
            if self.guarded.is_empty() { &self.bare } else { &self.guarded }.iter().collect();
        runs.sort_by(|one, other| one.goodput.total_cmp(&other.goodput));
        runs.get(runs.len() / 2).map_or(String::new(), |run| run.notes.join("; "))
    }
}

#[rustfmt::skip]
pub fn print(rows: &[Row]) {
    let first = ["misses", "capacity /s", "goodput %", "P0 %", "P1 %", "P2 %", "P3 %", "refused %", "P0 p99 ms", "calm p99 ms"];
    let spike = ["P0 % from the onset", "settled in ms", "all back in ms"];
    let last = ["no shedder: goodput %", "no shedder: P0–P3 %", "most steal %", "notes"];
    for (is_overload, title, middle) in [(true, "overload", &spike[..]), (false, "no overload", &[])] {
        let own: Vec<_> = rows.iter().filter(|row| row.case.is_overload() == is_overload).collect();
        if !own.is_empty() {
            print_header(&[&[title], &first[..], middle, &last].concat());
            own.iter().for_each(|row| print_row(&row.cells()));
        }
    }
}
