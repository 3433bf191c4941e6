//! How much of the last measured capacity is unused.

use std::time::Duration;

use super::{
    measure::{Demand, ewma_alpha},
    tuning::{BEATEN, LONGEST_AVERAGE, PerSecond, Seconds},
};
use crate::config::Rate;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Headroom {
    pub share: f64,
    pub capacity: Rate,
    /// Of that measurement.
    pub age: Seconds,
}

/// A service that has delivered clearly more was measured in a slow spell, or has been given more since.
pub(super) fn is_beaten(capacity: PerSecond, calm_peak: PerSecond) -> bool {
    calm_peak > BEATEN * capacity
}

#[derive(Default)]
pub(super) struct Gauge {
    /// The work that reaches the service.
    load: PerSecond,
    /// In work, in requests of the mix at the time, and when. The law forgets it sooner.
    measured: Option<(PerSecond, Rate, Seconds)>,
}

impl Gauge {
    /// `measured` is the law's capacity, and its age. `calm_peak` is [`super::law::Decision::calm_peak`].
    pub fn step(
        &mut self,
        now: Duration,
        demand: &Demand,
        measured: Option<(PerSecond, Seconds)>,
        calm_peak: PerSecond,
    ) {
        self.measured.take_if(|(work, ..)| is_beaten(*work, calm_peak));
        let rate = demand.arrived / demand.elapsed;
        self.load += ewma_alpha(demand.elapsed, LONGEST_AVERAGE) * (rate - self.load);
        if let Some((work, age)) = measured
            .filter(|(work, _)| *work > 0.0 && self.measured.is_none_or(|old| old.0 != *work))
        {
            self.measured = Some((work, Rate(work), now.as_secs_f64() - age));
        }
    }

    /// A service that the law sheds for has none, whatever the averages say.
    pub fn read(&self, now: Duration, is_overloaded: bool) -> Option<Headroom> {
        let (work, capacity, at) = self.measured?;
        let share = if is_overloaded { 0.0 } else { (1.0 - self.load / work).clamp(0.0, 1.0) };
        Some(Headroom { share, capacity, age: (now.as_secs_f64() - at).max(0.0) })
    }
}
