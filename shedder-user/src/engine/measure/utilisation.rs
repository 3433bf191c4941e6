//! Bounding a service's capacity by its CPUs: it can do no more than it did for each second that they were busy.
//!
//! Its own processes may be only a proxy. So the CPU time that comes and goes with its requests counts too,
//! and a neighbour's does not.

use std::collections::VecDeque;

use super::{
    average::Ratio,
    cpu::CpuMeter,
    fit::{FIT_SIGMAS, Fit},
};
use crate::engine::tuning::*;

/// The requests that were in flight for a while.
pub struct Step {
    pub end: Seconds,
    pub seconds: Seconds,
    pub len: Requests,
}

/// Times are those for which all of the CPUs would be taken.
#[derive(Debug, Default)]
pub struct Utilisation {
    /// The requests over the service's own CPU time, and over the time that they were in flight.
    by_own_time: Ratio,
    by_occupancy: Ratio,
    /// The CPUs' busy time against that time in flight, for each of their readings.
    busy: Fit,
    /// That time in each step since the last reading, and when the step ended.
    occupied: VecDeque<(Seconds, Seconds)>,
}

impl Utilisation {
    /// For a tick of calm.
    pub fn learn(&mut self, delivered: Requests, steps: &[Step], cpu: &CpuMeter) {
        let elapsed: Seconds = steps.iter().map(|step| step.seconds).sum();
        let occupied_in = |step: &Step| (step.len / cpu.count().max(1.0)).min(1.0) * step.seconds;
        let occupied = steps.iter().map(occupied_in).sum();
        self.by_own_time.add(
            delivered,
            cpu.news.map_or(0.0, |it| it.own),
            elapsed / BASELINE_WINDOW,
        );
        self.by_occupancy.add(delivered, occupied, elapsed / BASELINE_WINDOW);
        self.occupied.extend(steps.iter().map(|step| (step.end, occupied_in(step))));
        // A reading may be most of a calm tick old. With none for long, the steps are of no use.
        let now = steps.last().map_or(0.0, |step| step.end);
        let until =
            cpu.news.map_or(now - LONGEST_AVERAGE, |news| (news.read_at + TICK / 2).as_secs_f64());
        let ended = self.occupied.partition_point(|(end, _)| *end <= until);
        let occupied = self.occupied.drain(..ended).map(|(_, seconds)| seconds).sum();
        if let Some(news) = cpu.news {
            self.busy.add(occupied, news.busy);
        }
    }

    /// The share of its time in flight for which a request takes a CPU, if that is most of it.
    pub fn cpu_share(&self) -> Option<Share> {
        self.busy.rise(FIT_SIGMAS).filter(|share| *share > TELLING_SHARE)
    }

    pub fn capacity_bound(&self) -> Option<PerSecond> {
        let telling =
            |it: Ratio| it.get().filter(|_| it.above >= RATE_SAMPLE && it.below >= HORIZON / 2.0);
        let by_occupancy =
            telling(self.by_occupancy).zip(self.cpu_share()).map(|(rate, share)| rate / share);
        telling(self.by_own_time).into_iter().chain(by_occupancy).reduce(f64::min)
    }
}
