//! Keeping a service's load and headroom up to date.

use std::time::Duration;

use super::{
    Rule,
    headroom::{Capacity, Headroom, Load, is_beaten},
    law::Decision,
    measure::{Ratio, ewma_alpha},
    signals::Signals,
    tuning::{LONGEST_AVERAGE, PerSecond, Requests, Seconds},
};
use crate::config::Rate;

/// The load is a mean over so many requests, which gives it to within a tenth,
const LOAD_SAMPLE: Requests = 400.0;
/// but over no longer than an autoscaler takes between two looks.
const LONGEST_LOAD_WINDOW: Seconds = 15.0;

/// All its rates leave out the requests that take no work.
#[derive(Default)]
pub(super) struct Gauge {
    /// What reaches the service, and that over all of its requests.
    arriving: PerSecond,
    working: Ratio,
    asked: Ratio,
    /// With when. The law forgets it sooner.
    measured: Option<(PerSecond, Seconds)>,
    /// What it delivers in an overload that is going on.
    pub delivering: Option<PerSecond>,
    pub load: Option<Load>,
}

impl Gauge {
    /// Takes on what an earlier daemon measured.
    pub fn recall(&mut self, now: Duration, Capacity { rate, age }: Capacity) {
        self.measured = Some((rate.0, now.as_secs_f64() - age));
    }

    pub fn step(&mut self, now: Duration, signals: &Signals, decision: &Decision) {
        let (demand, elapsed, effort) =
            (&signals.demand, signals.demand.elapsed, &signals.requests.effort);
        let arrived = effort.of([demand.connected, demand.arrived - demand.connected]);
        self.arriving += ewma_alpha(elapsed, LONGEST_AVERAGE) * (arrived / elapsed - self.arriving);
        self.working.add(arrived, demand.arrived, elapsed / LONGEST_AVERAGE);
        let window = LOAD_SAMPLE / self.asked.get().unwrap_or(0.0);
        let window = window.clamp(LONGEST_AVERAGE, LONGEST_LOAD_WINDOW);
        self.asked.add(effort.of(demand.asked_work), elapsed, elapsed / window);

        let working = |all: PerSecond| all * self.working.get().unwrap_or(1.0);
        self.measured.take_if(|(work, _)| is_beaten(*work, working(decision.calm_peak)));
        self.delivering = decision.delivering.map(working).filter(|it| *it > 0.0);
        // With no surge, the service may be in a slow spell.
        let is_telling = decision.rule != Some(Rule::Backlog) || demand.surging().contains(&true);
        if let Some(work) = self.delivering.filter(|_| is_telling) {
            self.measured = Some((work, now.as_secs_f64()));
        }
        let known = self.delivering.or(self.measured.map(|it| it.0));
        let capacity =
            known.or_else(|| signals.capacity_by_cpu().map(working)).filter(|it| *it > 0.0);
        self.load = capacity
            .zip(self.asked.get())
            .map(|(capacity, asked)| Load { times: asked / capacity, is_bound: known.is_none() });
    }

    pub fn capacity(&self, now: Duration) -> Option<Capacity> {
        let (work, at) = self.measured?;
        Some(Capacity { rate: Rate(work), age: (now.as_secs_f64() - at).max(0.0) })
    }

    /// A service that the law sheds for has none, whatever the averages say.
    pub fn headroom(&self, now: Duration, is_overloaded: bool) -> Option<Headroom> {
        let of = self.capacity(now)?;
        let used = if is_overloaded { 1.0 } else { self.arriving / of.rate.0 };
        Some(Headroom { share: (1.0 - used).clamp(0.0, 1.0), of })
    }
}
