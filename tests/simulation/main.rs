//! Seeded tests that need no kernel: the engine in closed loop on virtual time, and the parsers.

mod auto;
mod fairness;
mod forecasts;
mod look_alikes;
mod overloads;
mod parsers;
mod readers;
mod score;
mod turns;

use std::ops::Range;

use lab::{
    simulation::{Protection, simulate},
    workload::{Outcome, PerSecond, Seconds, Workload},
};

fn run(workload: &Workload, seed: u64) -> Outcome {
    let is_traced = std::env::var_os("SHEDDER_TRACE").is_some();
    let protection = if is_traced { Protection::TracedShedder } else { Protection::Shedder };
    let outcome = simulate(&Workload { seed, ..workload.clone() }, protection);
    if is_traced {
        println!("{}", outcome.log);
    }
    outcome
}

/// Of the requests made in this time that needed a worker, those that were served.
fn goodput(outcome: &Outcome, span: Range<Seconds>) -> PerSecond {
    let served =
        outcome.made(span.clone()).filter(|it| it.latency.is_some() && it.request.work > 0.0);
    served.count() as f64 / (span.end - span.start)
}
