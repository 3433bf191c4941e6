//! Workloads on real sockets, beside what the simulation makes of them.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use lab::{
    live::Live,
    simulation::{Protection, simulate},
    workload::{Order, Outcome, Workload, families},
};

use super::{Figures, batch, print_header, print_row};

/// What one CPU offers without falling behind, in requests a second.
const MOST_OFFERED: f64 = 3000.0;
/// A collapsed server holds a descriptor for each request.
const MOST_REQUESTS: usize = 15_000;
const LONGEST: f64 = 30.0;
/// The server's timers are a millisecond off, which must not matter.
const QUICKEST_RESPONSE: f64 = 0.02;
/// With fewer requests in a tier, five points would be a handful.
const FEWEST_REQUESTS: usize = 100;
/// Points by which a tier's served share may differ.
const AGREEMENT: f64 = 5.0;

type Run = [f64; 6];

struct Subject {
    label: String,
    name: String,
    workload: Workload,
    protection: Protection,
}

impl Subject {
    /// The percentage of each tier that was served, then that of all which was refused, and the evictions.
    fn served(&self, outcome: &Outcome) -> Run {
        let [p0, p1, p2, p3] =
            [0, 1, 2, 3].map(|tier| 100.0 * outcome.served(self.workload.scored(), tier));
        let refused = 100.0 * outcome.counted_refusals as f64 / outcome.fates.len() as f64;
        [p0, p1, p2, p3, refused, outcome.evicted as f64]
    }

    /// The share of a CPU that it needs.
    fn cpu(&self) -> f64 {
        let is_demanding = self.workload.computes || self.workload.daemon_starts > 0.0;
        if is_demanding { 1.0 } else { 0.08 + 0.5 * peak_rate(&self.workload) / MOST_OFFERED }
    }
}

/// The most requests in any second.
fn peak_rate(workload: &Workload) -> f64 {
    let requests = workload.requests();
    let seconds = requests.chunk_by(|left, right| left.at as u32 == right.at as u32);
    let tries = 1.0 + f64::from(workload.retries);
    seconds.map(|it| it.len() as f64 * tries).fold(0.0, f64::max)
}

/// The family's first seed that this machine can run, and in which something is lost with no protection.
fn first_fitting(family: &str) -> Result<u64> {
    let fits = |seed: &u64| {
        let Ok(it) = Live::workload(&seed.to_string()) else { return false };
        let is_telling = |bare: Outcome| {
            let made = |tier| bare.made(it.scored()).filter(|it| it.request.tier == tier).count();
            bare.served_of(it.scored(), 0..4) < 0.95 && (0..4).all(|it| made(it) >= FEWEST_REQUESTS)
        };
        // One that computes needs the machine to itself, which only a shared CPU is worth.
        it.end <= LONGEST
            && (!it.computes || it.order == Order::Shared)
            && it.response_time() >= QUICKEST_RESPONSE
            && peak_rate(&it) <= MOST_OFFERED
            && it.requests().len() * usize::from(1 + it.retries) <= MOST_REQUESTS
            && is_telling(simulate(&it, Protection::None))
    };
    let mut seeds = (0..100_000).filter(|seed| families::family(*seed) == family);
    seeds.find(fits).with_context(|| format!("no workload of the family {family} can be run here"))
}

/// `only` has seeds, names of workloads or families. With none it is every family that is not too fast.
fn subjects(only: &str) -> Result<Vec<Subject>> {
    let all = families::names().into_iter().filter(|it| *it != families::FAST).map(String::from);
    let wanted = if only.is_empty() {
        all.collect()
    } else {
        only.split('|').map(String::from).collect::<Vec<_>>()
    };
    let mut subjects = Vec::new();
    for word in wanted {
        let seed = families::names().contains(&&*word).then(|| first_fitting(&word)).transpose()?;
        let (label, name) = match seed {
            Some(seed) => (format!("{word}, seed {seed}"), seed.to_string()),
            None => (word.clone(), word),
        };
        for protection in [Protection::None, Protection::Shedder] {
            let (label, name, workload) = (label.clone(), name.clone(), Live::workload(&name)?);
            if protection == Protection::Shedder || workload.requests().len() <= MOST_REQUESTS {
                subjects.push(Subject { label, name, workload, protection });
            }
        }
    }
    Ok(subjects)
}

pub fn run(rounds: usize, only: &str, logs: Option<&Path>) -> Result<()> {
    let subjects = subjects(only)?;
    let mut runs = vec![Vec::new(); subjects.len()];
    // A batch lasts as long as its longest workload.
    let mut numbered: Vec<_> = subjects.iter().enumerate().collect();
    numbered.sort_by_key(|(_, it)| it.workload.end as u32);
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        // With no shedder, there is nothing to vary from round to round.
        numbered.retain(|(_, it)| round == 1 || it.protection != Protection::None);
        for batch in batch::pack(&numbered, usize::MAX, |(_, it)| it.cpu()) {
            let prepare = |(_, it): &(_, &Subject)| {
                Live::prepare(&it.name, it.protection != Protection::None)
            };
            for ((index, subject), outcome) in
                batch.iter().zip(batch::run(&batch, prepare, Live::run))
            {
                let outcome = outcome.with_context(|| subject.label.clone())?;
                eprintln!(
                    "{}, {:?}: {:.1?}",
                    subject.label,
                    subject.protection,
                    subject.served(&outcome)
                );
                runs[*index].push(subject.served(&outcome));
                if let Some(logs) = logs.filter(|_| !outcome.log.is_empty()) {
                    fs::write(logs.join(format!("{}.{round}.log", subject.name)), outcome.log)?;
                }
            }
        }
    }
    print(&subjects, &runs);
    Ok(())
}

fn print(subjects: &[Subject], runs: &[Vec<Run>]) {
    let tiers = ["P0 %: simulated, real", "P1", "P2", "P3"];
    print_header(
        &[&["workload", "protection"][..], &tiers, &["widest gap", "refused %", "evicted"]]
            .concat(),
    );
    let mut agreeing = 0;
    for (subject, runs) in subjects.iter().zip(runs) {
        let simulated = subject.served(&simulate(&subject.workload, subject.protection));
        let real = [0, 1, 2, 3].map(|tier| Figures::of(runs, |served| served[tier]));
        let pairs = || simulated.iter().zip(&real);
        let gap = pairs().map(|(it, real)| (it - real.median()).abs()).fold(0.0, f64::max);
        agreeing += usize::from(gap <= AGREEMENT);
        let names = [subject.label.clone(), format!("{:?}", subject.protection).to_lowercase()];
        let cells =
            pairs().map(|(it, real)| format!("{it:.0}, {}", real.and_furthest_from(*it, 0)));
        let count = |at: usize, digits| Figures::of(runs, |run| run[at]).and_highest(digits);
        let last = [format!("{gap:.1}"), count(4, 2), count(5, 0)];
        print_row(&names.into_iter().chain(cells).chain(last).collect::<Vec<_>>());
    }
    println!("\n{agreeing} of {} agree within {AGREEMENT} points for each tier.", subjects.len());
}
