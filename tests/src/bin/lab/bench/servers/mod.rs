//! The proving ground: real servers, overloaded and only seeming so, with shedder and without.

mod batch;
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
    fs,
    num::NonZeroUsize,
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use cases::Case;
use lab::{
    host::Pair,
    millis,
    servers::{Capacity, Running, Spec},
};
use plan::Plan;
use table::Row;
use trial::{Stage, Trial};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Guards {
    Shedder,
    None,
    Both,
}

#[derive(clap::Args)]
pub struct Options {
    /// Names of cases, parts of names, globs, `overloads`, `look-alikes`, `held-out`, `pools`, `fairness` or `proxies` [default: all]
    cases: Vec<String>,
    /// What protects the server
    #[arg(long, default_value = "both")]
    guard: Guards,
    /// The most trials to run at once; fewer do where they would compete for the CPU
    #[arg(long, default_value = "1")]
    jobs: NonZeroUsize,
    /// What a request costs the servers that take 50 ms; the slower they are, the more fit at once
    #[arg(long, value_name = "MS", value_parser = clap::value_parser!(u64).range(10..=1000))]
    cost: Option<u64>,
    /// Keep each trial's timeline, and its daemon's debug log, in this directory
    #[arg(long, value_name = "DIR")]
    logs: Option<PathBuf>,
}

impl Options {
    pub fn run(&self, rounds: usize, only: &str) -> Result<()> {
        let wanted = self.cases.iter().map(String::as_str).chain(only.split_terminator('|'));
        let mut cases = cases::select(&wanted.collect::<Vec<_>>())?;
        for case in cases.iter_mut().filter(|case| case.server.cost == Spec::USUAL_COST) {
            case.server.cost = self.cost.map_or(Spec::USUAL_COST, millis);
        }
        self.logs.as_ref().map(fs::create_dir_all).transpose()?;
        let capacities = measure_capacities(&cases)?;
        let mut rows: Vec<_> =
            cases.iter().map(|case| Row::new(case, capacities[&case.server])).collect();
        let mut failed = Vec::new();
        for round in 1..=rounds {
            eprintln!("round {round} of {rounds}");
            failed.extend(self.run_round(round, &mut rows));
        }
        table::print(&rows);
        ensure!(failed.is_empty(), "these trials could not be run: {}", failed.join(" "));
        Ok(())
    }

    /// Returns the names of the trials that could not be run.
    fn run_round(&self, round: usize, rows: &mut [Row]) -> Vec<String> {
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
                (index, Trial { case, plan, round, has_shedder, logs: self.logs.as_deref() })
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
