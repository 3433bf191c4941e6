//! The proving ground: real servers, overloaded and only seeming so, with shedder and without.

mod cases;
mod gateway;
mod outcome;
mod plan;
mod table;
mod targets;
mod timeline;
mod trial;

use std::{
    collections::{HashMap, hash_map::Entry},
    num::NonZeroUsize,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use cases::Case;
use lab::{
    host::Pair,
    servers::{Capacity, Running, Spec},
};
use plan::Plan;
use table::Row;
use trial::{Stage, Trial};

use super::batch;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Guards {
    Shedder,
    None,
    Both,
}

#[derive(clap::Args)]
pub struct Options {
    /// Names of cases, parts of names, globs, `overloads`, `look-alikes`, `pools`, `fairness` or `proxies` [default: all]
    cases: Vec<String>,
    /// What protects the server
    #[arg(long, default_value = "both")]
    guard: Guards,
    /// The most trials to run at once; fewer do where they would compete for the CPU
    #[arg(long, default_value = "1")]
    jobs: NonZeroUsize,
}

impl Options {
    pub fn run(&self, rounds: usize, only: &str, logs: Option<&Path>) -> Result<()> {
        let wanted = self.cases.iter().map(String::as_str).chain(only.split_terminator('|'));
        let cases = cases::select(&wanted.collect::<Vec<_>>())?;
        let capacities = measure_capacities(&cases)?;
        let mut rows: Vec<_> =
            cases.iter().map(|case| Row::new(case, capacities[&case.server])).collect();
        let mut failed = Vec::new();
        for round in 1..=rounds {
            eprintln!("round {round} of {rounds}");
            failed.extend(self.run_round(round, &mut rows, logs));
        }
        table::print(&rows);
        ensure!(failed.is_empty(), "these trials could not be run: {}", failed.join(" "));
        Ok(())
    }

    /// Returns the names of the trials that could not be run.
    fn run_round(&self, round: usize, rows: &mut [Row], logs: Option<&Path>) -> Vec<String> {
        // The run with no shedder is first, since the other is judged against it.
        let guards = match self.guard {
            Guards::Shedder => &[true][..],
            Guards::None => &[false],
            Guards::Both => &[false, true],
        };
        let mut trials = Vec::new();
        for (index, &Row { case, capacity, .. }) in rows.iter().enumerate() {
            let guards = if case.is_peer() { &[false] } else { guards };
            trials.extend(guards.iter().map(|&has_shedder| {
                let plan = Plan::new(case, capacity, round as u64);
                (index, Trial { case, plan, round, has_shedder, logs })
            }));
        }
        // A batch lasts as long as its longest trial.
        trials.sort_by_key(|(_, trial)| trial.plan.load.lasting() + trial.plan.load.deadline);

        let mut failed = Vec::new();
        for batch in batch::pack(&trials, self.jobs.get(), |(_, trial)| trial.cpu()) {
            let results = batch::run(&batch, |(_, trial)| Stage::set(trial), Stage::play);
            for ((index, trial), result) in batch.into_iter().zip(results) {
                let row = &mut rows[*index];
                match result {
                    Ok(run) if trial.has_shedder => {
                        let missed = targets::missed(trial.case, &run, row.bare.get(round - 1));
                        let verdict = match &missed[..] {
                            [] => "ok".into(),
                            missed => format!("MISSES {}", missed.join(", ")),
                        };
                        eprintln!("{trial}: {verdict}: {run}");
                        row.guarded.push(run);
                        row.misses.push(missed);
                    }
                    Ok(run) => {
                        eprintln!("{trial}: {run}");
                        row.bare.push(run);
                    }
                    Err(error) => {
                        eprintln!("{trial}: FAILED: {error:#}");
                        failed.push(trial.to_string());
                    }
                }
            }
        }
        failed
    }
}

/// Of each server once, and by itself.
fn measure_capacities(cases: &[Case]) -> Result<HashMap<Spec, Capacity>> {
    let mut capacities = HashMap::new();
    for spec in cases.iter().map(|case| case.server) {
        if let Entry::Vacant(unknown) = capacities.entry(spec) {
            let pair = Pair::new()?;
            let capacity = Running::start(spec, &pair)?.capacity(&pair);
            let Capacity { rate, cpu } =
                unknown.insert(capacity.with_context(|| format!("cannot measure {spec:?}"))?);
            eprintln!(
                "{spec:?} manages {rate:.1} requests a second on {:.0}% of a CPU",
                *cpu * 100.0
            );
        }
    }
    Ok(capacities)
}
