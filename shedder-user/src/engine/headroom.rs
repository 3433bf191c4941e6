//! How close a service is to its capacity.

use std::time::Duration;

use super::{
    law::Decision,
    measure::{Ratio, ewma_alpha},
    signals::Signals,
    tuning::{BEATEN, LONGEST_AVERAGE, PerSecond, Requests, Seconds, Share, Times},
};
use crate::config::Rate;

/// The load is a mean over so many requests, which gives it to within a tenth,
const LOAD_SAMPLE: Requests = 400.0;
/// but over no longer than an autoscaler takes between two looks.
const LONGEST_LOAD_WINDOW: Seconds = 15.0;

/// The capacity that an overload showed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Capacity {
    pub rate: Rate,
    pub age: Seconds,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Headroom {
    pub share: Share,
    pub of: Capacity,
}

/// The work that is asked for, refused or not, over capacity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Load {
    pub times: Times,
    /// Whether capacity is only what the CPUs would allow, so that the load may be higher.
    pub is_bound: bool,
}

/// A service that has delivered clearly more was measured in a slow spell, or has been given more since.
pub(super) fn is_beaten(capacity: PerSecond, calm_peak: PerSecond) -> bool {
    calm_peak > BEATEN * capacity
}

#[derive(Default)]
pub(super) struct Gauge {
    /// The work that reaches the service, and the work that is asked of it.
    arriving: PerSecond,
    asked: Ratio,
    /// With when. The law forgets it sooner.
    measured: Option<(PerSecond, Seconds)>,
    pub load: Option<Load>,
}

impl Gauge {
    /// Takes on what an earlier daemon measured.
    pub fn recall(&mut self, now: Duration, Capacity { rate, age }: Capacity) {
        self.measured = Some((rate.0, now.as_secs_f64() - age));
    }

    /// `measured` is the law's.
    pub fn step(
        &mut self,
        now: Duration,
        signals: &Signals,
        measured: Option<Capacity>,
        decision: &Decision,
    ) {
        let (demand, elapsed) = (&signals.demand, signals.demand.elapsed);
        self.measured.take_if(|(work, _)| is_beaten(*work, decision.calm_peak));
        self.arriving +=
            ewma_alpha(elapsed, LONGEST_AVERAGE) * (demand.arrived / elapsed - self.arriving);
        let window = LOAD_SAMPLE / self.asked.get().unwrap_or(0.0);
        let window = window.clamp(LONGEST_AVERAGE, LONGEST_LOAD_WINDOW);
        self.asked.add(demand.asked_work(), elapsed, elapsed / window);
        let is_news =
            |it: &Capacity| it.rate.0 > 0.0 && self.measured.is_none_or(|old| old.0 != it.rate.0);
        if let Some(capacity) = measured.filter(is_news) {
            self.recall(now, capacity);
        }
        let known = decision.delivering.or(self.measured.map(|it| it.0));
        let capacity = known.or_else(|| signals.capacity_by_cpu()).filter(|it| *it > 0.0);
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
