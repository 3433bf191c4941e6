//! Like replicas under Kubernetes' Horizontal Pod Autoscaler. One is simulated, and stands for all.

use super::{Outcome, Seconds, Spread, Times, Workload, at_load};
use crate::simulation::{Protection, simulate};

/// The autoscaler's defaults: how often it looks, and what it takes for near enough.
const PERIOD: Seconds = 15.0;
const TOLERANCE: f64 = 0.1;
pub const TARGET: Times = 0.7;
pub const FIRST_REPLICAS: u32 = 10;

pub fn by_load(outcome: &Outcome) -> f64 {
    outcome.load.map_or(TARGET, |load| load.times)
}

pub fn by_cpu(outcome: &Outcome) -> f64 {
    outcome.utilisation
}

/// The replicas after each look, once demand has risen from the target by `surge`. Nothing damps a fall.
pub fn scale(metric: fn(&Outcome) -> f64, surge: Times, looks: u32, seed: u64) -> Vec<u32> {
    let calm = Workload::steady(100.0, 4, TARGET, 2.0 * PERIOD);
    let mut workload = Workload { seed, computes: true, spread: Spread::Lognormal(0.7), ..calm };
    let mut replicas = FIRST_REPLICAS;
    let look = |_| {
        let load = surge * TARGET * f64::from(FIRST_REPLICAS) / f64::from(replicas);
        (workload.onset, workload.end) = (workload.end, workload.end + PERIOD);
        workload.demand = workload.demand.clone().then(workload.onset, at_load(load));
        let ratio = metric(&simulate(&workload, Protection::Shedder)) / TARGET;
        if (ratio - 1.0).abs() > TOLERANCE {
            let most = (2 * replicas).max(replicas + 4);
            replicas = ((f64::from(replicas) * ratio).ceil() as u32).clamp(1, most);
        }
        replicas
    };
    (0..looks).map(look).collect()
}
