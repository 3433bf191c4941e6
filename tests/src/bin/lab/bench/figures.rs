//! Summing up rounds, and printing them as Markdown.

use std::{fs, thread, time::Duration};

use anyhow::{Context, Result};

/// Measures the share of CPU time that the hypervisor took.
pub struct Steal([f64; 2]);

impl Steal {
    pub fn start() -> Result<Self> {
        let stat = fs::read_to_string("/proc/stat")?;
        let times: Vec<f64> =
            stat.split_whitespace().skip(1).take(8).map(str::parse).collect::<Result<_, _>>()?;
        Ok(Self([*times.last().context("no steal time")?, times.iter().sum()]))
    }

    pub fn percent(&self) -> Result<f64> {
        let Self([stolen, total]) = Self::start()?;
        Ok(100.0 * (stolen - self.0[0]) / (total - self.0[1]))
    }
}

/// How much of the coming time a CPU is at work. Unlike goodput, it does not drift with the machine's speed.
pub fn busy_percent(cpu: usize, lasting: Duration) -> Result<f64> {
    let idle_and_total = || -> Result<[f64; 2]> {
        let stat = fs::read_to_string("/proc/stat")?;
        let line = stat.split_once(&format!("cpu{cpu} ")).context("no such CPU")?.1;
        let times: Vec<f64> =
            line.split_whitespace().take(8).map(str::parse).collect::<Result<_, _>>()?;
        Ok([times[3] + times[4], times.iter().sum()])
    };
    let before = idle_and_total()?;
    thread::sleep(lasting);
    let after = idle_and_total()?;
    Ok(100.0 - 100.0 * (after[0] - before[0]) / (after[1] - before[1]))
}

/// One figure from each round.
pub struct Figures(pub Vec<f64>);

impl Figures {
    pub fn of<T>(runs: &[T], figure: impl Fn(&T) -> f64) -> Self {
        let mut figures: Vec<_> = runs.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        Self(figures)
    }

    pub fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }

    fn show(&self, worst: f64, decimals: usize) -> String {
        let [median, worst] = [self.median(), worst].map(|figure| {
            if figure.is_finite() { format!("{figure:.decimals$}") } else { "–".into() }
        });
        format!("{median} ({worst})")
    }

    /// The median, and the lowest in brackets.
    pub fn and_lowest(&self, decimals: usize) -> String {
        self.show(self.0[0], decimals)
    }

    /// The median, and in brackets the one that is furthest from `expected`.
    pub fn and_furthest_from(&self, expected: f64, decimals: usize) -> String {
        let [lowest, highest] = [self.0[0], self.0[self.0.len() - 1]];
        self.show(if expected - lowest > highest - expected { lowest } else { highest }, decimals)
    }

    /// The median, and the highest in brackets.
    pub fn and_highest(&self, decimals: usize) -> String {
        self.show(self.0[self.0.len() - 1], decimals)
    }
}

pub fn print_header(columns: &[&str]) {
    println!("\n| {} |\n{}|", columns.join(" | "), "|---".repeat(columns.len()));
}

pub fn print_row(cells: &[String]) {
    println!("| {} |", cells.join(" | "));
}
