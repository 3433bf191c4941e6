//! Bounding a service's capacity by its CPUs: it can do no more than it did for each second that they were busy.
//!
//! Its own processes may be only a proxy. So the CPU time that comes and goes with its requests counts too,
//! and a neighbour's does not.

use super::{
    average::Ratio,
    backlog::Backlog,
    cpu::CpuMeter,
    fit::{FIT_SIGMAS, Fit},
};
use crate::engine::tuning::*;

/// Times are those for which all of the CPUs would be taken.
#[derive(Debug, Default)]
pub struct Utilisation {
    /// The requests over the service's own CPU time, and over the time that they were in flight.
    by_own_time: Ratio,
    by_occupancy: Ratio,
    /// The CPUs' busy time against that time in flight, for each of their readings.
    busy: Fit,
    occupied: Seconds,
}

impl Utilisation {
    /// For a tick of calm.
    pub fn learn(&mut self, delivered: Requests, backlog: &Backlog, cpu: &CpuMeter) {
        let elapsed = backlog.last_tick.seconds;
        let occupied = (backlog.len / cpu.count().max(1.0)).min(1.0) * elapsed;
        self.by_own_time.add(
            delivered,
            cpu.news.map_or(0.0, |it| it.own),
            elapsed / BASELINE_WINDOW,
        );
        self.by_occupancy.add(delivered, occupied, elapsed / BASELINE_WINDOW);
        self.occupied += occupied;
        if let Some(news) = cpu.news {
            self.busy.add(std::mem::take(&mut self.occupied), news.busy);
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
