//! Benchmarks. Each interleaves what it compares, and prints Markdown with medians and the worst run.

mod control;
mod daemon;
mod overload;
mod packet;
mod plot;
mod refuse;
mod replay;

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

pub const PORT: u16 = 8080;
/// Requests a second that the lab's server manages.
pub const CAPACITY: f64 = 400.0;
/// Default settings, with the client's marks trusted.
pub const CONFIG: &str = "trust-dscp = [\"192.0.2.0/24\", \"198.51.100.0/24\"]\n[[service]]\nname = \"web\"\nports = [8080]\n";

#[derive(Clone, Copy, clap::ValueEnum)]
enum Which {
    /// The cost of a packet in the XDP program, beside xdp-filter
    Packet,
    /// Goodput against load, beside nftables and HAProxy
    Overload,
    /// The adaptive law with other servers, changing costs, neighbours and floods
    Control,
    /// The host's CPU time for each refused connection, beside nftables, nginx and HAProxy
    Refuse,
    /// The daemon's own CPU and memory
    Daemon,
    /// The speed and memory of `shedder replay`, beside tcpdump
    Replay,
}

#[derive(clap::Args)]
pub struct Bench {
    which: Which,
    /// Rounds of each measurement [default: 15 for packet, 5 for refuse and replay, else 3]
    #[arg(long)]
    rounds: Option<usize>,
    /// Only the rows whose name contains this
    #[arg(long, default_value = "")]
    only: String,
    /// Where to write plots
    #[arg(long, default_value = "target")]
    plots: PathBuf,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let (steal, rounds) = (Steal::start()?, self.rounds.unwrap_or(3));
        match self.which {
            Which::Packet => packet::run(self.rounds.unwrap_or(15)),
            Which::Overload => overload::run(rounds, &self.only, &self.plots),
            Which::Control => control::run(rounds, &self.only),
            Which::Refuse => refuse::run(self.rounds.unwrap_or(5)),
            Which::Daemon => daemon::run(rounds),
            Which::Replay => replay::run(self.rounds.unwrap_or(5)),
        }?;
        println!("\nSteal time over the whole benchmark: {:.1}%", steal.percent()?);
        Ok(())
    }
}

/// Measures the share of CPU time that the hypervisor took.
struct Steal([f64; 2]);

impl Steal {
    fn start() -> Result<Self> {
        let stat = fs::read_to_string("/proc/stat")?;
        let times: Vec<f64> =
            stat.split_whitespace().skip(1).take(8).map(str::parse).collect::<Result<_, _>>()?;
        Ok(Self([*times.last().context("no steal time")?, times.iter().sum()]))
    }

    fn percent(&self) -> Result<f64> {
        let Self([stolen, total]) = Self::start()?;
        Ok(100.0 * (stolen - self.0[0]) / (total - self.0[1]))
    }
}

/// One figure from each round.
struct Figures(Vec<f64>);

impl Figures {
    fn of<T>(runs: &[T], figure: impl Fn(&T) -> f64) -> Self {
        let mut figures: Vec<_> = runs.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        Self(figures)
    }

    fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }

    fn show(&self, worst: f64, decimals: usize) -> String {
        let [median, worst] = [self.median(), worst].map(|figure| {
            if figure.is_finite() { format!("{figure:.decimals$}") } else { "–".into() }
        });
        format!("{median} ({worst})")
    }

    /// The median, and the lowest in brackets.
    fn and_lowest(&self, decimals: usize) -> String {
        self.show(self.0[0], decimals)
    }

    /// The median, and the highest in brackets.
    fn and_highest(&self, decimals: usize) -> String {
        self.show(self.0[self.0.len() - 1], decimals)
    }
}

/// Measures every subject once a round, and returns each one's runs.
fn interleave<S, R>(
    rounds: usize,
    subjects: &[S],
    mut measure: impl FnMut(&S, u64) -> Result<R>,
) -> Result<Vec<Vec<R>>> {
    let mut runs: Vec<_> = subjects.iter().map(|_| Vec::new()).collect();
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        for (subject, runs) in subjects.iter().zip(&mut runs) {
            runs.push(measure(subject, round as u64)?);
        }
    }
    Ok(runs)
}

fn print_header(columns: &[&str]) {
    println!("\n| {} |\n{}|", columns.join(" | "), "|---".repeat(columns.len()));
}

fn print_row(cells: &[String]) {
    println!("| {} |", cells.join(" | "));
}
