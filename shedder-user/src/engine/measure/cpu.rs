//! The `cpu` signal: the busy share of the CPUs, or of the quota, that a service may use.

use std::{collections::VecDeque, time::Duration};

use crate::engine::{
    Known, Unknown,
    observation::CpuTotals,
    tuning::{Seconds, Share},
};

/// Intervals in a reading. `/proc/stat` counts in steps of 10 ms, too coarse for just one.
const CPU_INTERVALS: usize = 3;
/// How long a reading outlives counters that stand still or go backwards.
const CPU_STALE: Seconds = 2.0;
/// The share of its limit at which the CPU counts as used up, allowing for those steps.
const CPU_EXHAUSTED: Share = 0.89;
/// How much of the work on its CPUs must be the service's own for it to be the bottleneck.
const CPU_OWN_SHARE: Share = 0.8;

/// Seconds within an interval.
#[derive(Clone, Copy, Default)]
struct Interval {
    wall: f64,
    tasks: f64,
    busy: f64,
    idle: f64,
    own: f64,
    quota: f64,
}

impl Interval {
    fn between(
        (then, old): (Duration, CpuTotals),
        (now, new): (Duration, CpuTotals),
    ) -> Option<Self> {
        let [tasks, busy, idle] = [new.tasks - old.tasks, new.busy - old.busy, new.idle - old.idle];
        if new.summed.cpus != old.summed.cpus
            || tasks < 0.0
            || busy < 0.0
            || idle < 0.0
            || busy + idle <= 0.0
        {
            return None;
        }
        // A process that came or went moves the sums by all that it ever used.
        let grown = |new_sum: f64, old_sum: f64| {
            if new.summed == old.summed { (new_sum - old_sum).max(0.0) } else { 0.0 }
        };
        let (own, quota) = (grown(new.own, old.own), grown(new.quota, old.quota));
        Some(Self { wall: (now - then).as_secs_f64(), tasks, busy, idle, own, quota })
    }

    fn plus(self, other: &Self) -> Self {
        Self {
            wall: self.wall + other.wall,
            tasks: self.tasks + other.tasks,
            busy: self.busy + other.busy,
            idle: self.idle + other.idle,
            own: self.own + other.own,
            quota: self.quota + other.quota,
        }
    }

    fn shares(&self) -> (f64, f64) {
        (self.busy / (self.busy + self.idle), (self.quota / self.wall).min(1.0))
    }
}

/// The service's own work and anybody's, as the time that all of its CPUs would need for it.
#[derive(Clone, Copy)]
pub struct CpuTime {
    pub read_at: Duration,
    pub own: Seconds,
    pub busy: Seconds,
}

pub struct CpuMeter {
    last: Known<(Duration, CpuTotals)>,
    intervals: VecDeque<Interval>,
    advanced_at: Duration,
    /// Of the interval that ended on this tick, if one did.
    pub news: Option<CpuTime>,
}

impl Default for CpuMeter {
    fn default() -> Self {
        Self {
            last: Err(Unknown::Pending),
            intervals: VecDeque::new(),
            advanced_at: Duration::ZERO,
            news: None,
        }
    }
}

impl CpuMeter {
    pub fn observe(&mut self, now: Duration, totals: &Option<Known<CpuTotals>>) {
        let totals = totals.clone().unwrap_or(Err(Unknown::Pending));
        match (&self.last, &totals) {
            (Ok(old), Ok(new)) => match Interval::between(*old, (now, *new)) {
                Some(interval) => {
                    let own = interval.quota.max(interval.own / new.summed.cpus.max(1) as f64);
                    self.news = Some(CpuTime {
                        read_at: now,
                        own,
                        busy: interval.shares().0 * interval.wall,
                    });
                    self.intervals.push_front(interval);
                    self.intervals.truncate(CPU_INTERVALS);
                    self.advanced_at = now;
                }
                None if (now - self.advanced_at).as_secs_f64() > CPU_STALE => {
                    self.intervals.clear()
                }
                None => {}
            },
            _ => (self.intervals, self.advanced_at) = (VecDeque::new(), now),
        }
        self.last = totals.map(|totals| (now, totals));
    }

    fn window(&self) -> Option<Interval> {
        (self.intervals.len() == CPU_INTERVALS)
            .then(|| self.intervals.iter().fold(Interval::default(), Interval::plus))
    }

    /// How many CPUs the service may use.
    pub fn count(&self) -> f64 {
        let Ok((_, CpuTotals { summed, .. })) = self.last else { return 0.0 };
        if summed.quota_cpus > 0.0 {
            summed.quota_cpus.min(summed.cpus as f64)
        } else {
            summed.cpus as f64
        }
    }

    pub fn share(&self) -> Known<f64> {
        let (read_at, _) = self.last.as_ref().map_err(Clone::clone)?;
        match self.window().map(|window| window.shares()) {
            Some((cpus, quota)) => Ok(cpus.max(quota)),
            None if (*read_at - self.advanced_at).as_secs_f64() > CPU_STALE => {
                Err("the CPU counters are not advancing".into())
            }
            None => Err(Unknown::Pending),
        }
    }

    /// Whether the service itself, rather than a neighbour, has taken the CPU up to `limit`.
    /// `is_cpu_bound` says that its requests are known to take the CPU, in whichever process.
    pub fn is_exhausted_by_service(&self, limit: f64, is_cpu_bound: bool) -> bool {
        // The newest interval alone sees a spike soonest.
        self.intervals.front().into_iter().chain(&self.window()).any(|interval| {
            let (cpus, quota) = interval.shares();
            quota >= CPU_EXHAUSTED * limit
                || cpus >= CPU_EXHAUSTED * limit
                    && (is_cpu_bound || interval.own >= CPU_OWN_SHARE * interval.tasks)
        })
    }
}
