//! The `cpu` signal: the busy share of the CPUs, or of the quota, that a service may use.

use std::{collections::VecDeque, time::Duration};

use super::{
    Host, Known, not_yet, parse, process,
    site::{Site, Usage},
};

/// Intervals in the reading. `/proc/stat` counts in steps of 10 ms, too coarse for just one.
const WINDOW: usize = 3;
/// How long a reading outlives counters that stand still or go backwards.
const STALE: Duration = Duration::from_secs(2);
/// The share of its limit at which the CPU counts as used up, allowing for those steps.
const EXHAUSTED: f64 = 0.89;
/// How much of the work on those CPUs must be the service's own for it to be the bottleneck.
const OWN_SHARE: f64 = 0.8;

/// Seconds so far. Totals compare only if they have the same `shape`.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Totals {
    tasks: f64,
    busy: f64,
    idle: f64,
    own: f64,
    /// The use of the quota, divided by its size in CPUs.
    quota: f64,
    /// How many CPUs and clocks were summed, and the quota's size.
    shape: (usize, usize, f64),
}

pub(super) fn read(now: Duration, site: &Site, host: &mut Host) -> Known<Totals> {
    let tick = 1.0 / rustix::param::clock_ticks_per_second() as f64;
    let path = host.roots.proc.join("stat");
    let mut totals = Totals::default();
    for (cpu, times) in parse::cpu_times(host.file(now, path.clone())?) {
        if site.cpus.is_empty() || site.cpus.contains(&cpu) {
            totals.tasks += times.tasks as f64 * tick;
            totals.busy += (times.tasks as f64 + times.interrupts as f64) * tick;
            totals.idle += times.idle as f64 * tick;
            totals.shape.0 += 1;
        }
    }
    if totals.shape.0 == 0 {
        return Err(format!("{} lists none of the service's CPUs", path.display()));
    }
    let mut sum = |usages: &[Usage]| -> Known<f64> {
        let mut seconds = 0.0;
        for usage in usages {
            let used = match usage {
                Usage::File(path) => parse::cpu_usage(host.file(now, path.clone())?),
                Usage::Process(pid) => process::cpu_time(*pid),
            };
            seconds += used.unwrap_or_default().as_secs_f64();
            totals.shape.1 += usize::from(used.is_some());
        }
        Ok(seconds)
    };
    totals.own = sum(&site.usage)?;
    if let Some((cpus, usages)) = &site.quota {
        (totals.quota, totals.shape.2) = (sum(usages)? / cpus, *cpus);
    }
    Ok(totals)
}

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
    fn between((then, old): (Duration, Totals), (now, new): (Duration, Totals)) -> Option<Self> {
        let [tasks, busy, idle] = [new.tasks - old.tasks, new.busy - old.busy, new.idle - old.idle];
        if new.shape.0 != old.shape.0
            || tasks < 0.0
            || busy < 0.0
            || idle < 0.0
            || busy + idle <= 0.0
        {
            return None;
        }
        // A process that came or went moves the sums by all that it ever used.
        let grown = |new_sum: f64, old_sum: f64| {
            if new.shape == old.shape { (new_sum - old_sum).max(0.0) } else { 0.0 }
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

pub(super) struct CpuMeter {
    last: Known<(Duration, Totals)>,
    intervals: VecDeque<Interval>,
    advanced_at: Duration,
}

impl Default for CpuMeter {
    fn default() -> Self {
        Self { last: not_yet(), intervals: VecDeque::new(), advanced_at: Duration::ZERO }
    }
}

impl CpuMeter {
    pub fn observe(&mut self, now: Duration, totals: Known<Totals>) {
        match (&self.last, &totals) {
            (Ok(old), Ok(new)) => match Interval::between(*old, (now, *new)) {
                Some(interval) => {
                    self.intervals.push_front(interval);
                    self.intervals.truncate(WINDOW);
                    self.advanced_at = now;
                }
                None if now - self.advanced_at > STALE => self.intervals.clear(),
                None => {}
            },
            _ => (self.intervals, self.advanced_at) = (VecDeque::new(), now),
        }
        self.last = totals.map(|totals| (now, totals));
    }

    fn window(&self) -> Option<Interval> {
        (self.intervals.len() == WINDOW)
            .then(|| self.intervals.iter().fold(Interval::default(), Interval::plus))
    }

    pub fn share(&self) -> Known<f64> {
        let (read_at, _) = self.last.as_ref().map_err(Clone::clone)?;
        match self.window().map(|window| window.shares()) {
            Some((cpus, quota)) => Ok(cpus.max(quota)),
            None if *read_at - self.advanced_at > STALE => {
                Err("the CPU counters are not advancing".into())
            }
            None => not_yet(),
        }
    }

    /// Whether the service itself, rather than a neighbour, has taken the CPU up to `limit`.
    pub fn is_exhausted_by_service(&self, limit: f64) -> bool {
        // The newest interval alone sees a spike soonest.
        self.intervals.front().into_iter().chain(&self.window()).any(|interval| {
            let (cpus, quota) = interval.shares();
            quota >= EXHAUSTED * limit
                || cpus >= EXHAUSTED * limit && interval.own >= OWN_SHARE * interval.tasks
        })
    }
}
