//! Running a workload three ways, and judging shedder by the other two.

use std::{fmt, num::NonZeroUsize, sync::Mutex, thread};

use super::{Outcome, Seconds, Share, Times, Workload};
use crate::simulation::{Protection, simulate};

/// How long a wait is too long: this, or so many usual response times if that is more.
const MAX_WAIT: (Seconds, Times) = (1.0, 4.0);
/// How long a trial may go on refusing, likewise.
const LONGEST_TRIAL: (Seconds, Times) = (3.0, 5.0);
/// A load above this is a burst that nobody could yet tell from an overload.
const ALARMING_LOAD: Times = 2.0;
/// A trace's load is judged over this long, or over this many requests' worth of capacity.
const BURST_WINDOW: (Seconds, f64) = (0.25, 20.0);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    Harmless,
    Ambiguous,
    Overload,
    /// The queue gets long, but the ideal serves P0 and P1 no better.
    Congested,
}

/// The shares of P0 and P1 that were served, and of both together.
#[derive(Clone, Copy, Debug)]
pub struct Served {
    pub tiers: [Share; 2],
    pub both: Share,
    pub useful_work: Seconds,
}

impl Served {
    fn of(workload: &Workload, outcome: &Outcome) -> Self {
        Self {
            tiers: [0, 1].map(|tier| outcome.served(workload.scored(), tier)),
            both: outcome.served_of(workload.scored(), 0..2),
            useful_work: outcome.useful_work(workload.scored()).iter().sum(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Score {
    pub need: Need,
    pub unprotected: Served,
    pub shedder: Served,
    pub ideal: Served,
    /// With shedder.
    pub p0_median: Seconds,
    pub refused: Share,
    pub evicted: usize,
    /// Whether refusals went on for longer than a trial may.
    pub lingers: bool,
}

/// With no protection, with shedder and with the ideal queue.
pub fn three_ways(workload: &Workload) -> [Outcome; 3] {
    [Protection::None, Protection::Shedder, Protection::Ideal].map(|it| simulate(workload, it))
}

impl Score {
    pub fn of(workload: &Workload) -> Self {
        Self::judge(workload, &three_ways(workload))
    }

    pub fn judge(workload: &Workload, outcomes: &[Outcome; 3]) -> Self {
        let [unprotected, shedder, ideal] = outcomes.each_ref().map(|it| Served::of(workload, it));
        let ([bare, guarded, _], alarms) = (outcomes, alarms(workload, &outcomes[0]));
        let need = if alarms.is_empty() && is_calm_but_for_pauses(workload, bare) {
            Need::Harmless
        } else if (0..2).any(|tier| ideal.tiers[tier] > unprotected.tiers[tier]) {
            Need::Overload
        } else if alarms.is_empty() {
            Need::Congested
        } else {
            Need::Ambiguous
        };
        let longest = LONGEST_TRIAL.0.max(LONGEST_TRIAL.1 * usual_time(workload, workload.end));
        let bounds = [&[workload.onset][..], &alarms, &[Seconds::INFINITY]].concat();
        let lingers = bounds.array_windows().any(|&[start, end]| {
            let mut refusals = guarded.refusals(start..end);
            refusals.next().zip(refusals.next_back()).is_some_and(|(a, z)| z.at - a.at > longest)
        });
        let (refused, evicted) = (guarded.refused(workload.scored()), guarded.evicted);
        let p0_median = guarded.latency(workload.scored(), 0..1, 50);
        Self { need, unprotected, shedder, ideal, p0_median, refused, evicted, lingers }
    }

    /// What shedder loses against the ideal: of P0, of P1 and of the useful work.
    pub fn loss(&self) -> [Share; 3] {
        let Self { shedder, ideal, .. } = self;
        let [p0, p1] = [0, 1].map(|tier| ideal.tiers[tier] - shedder.tiers[tier]);
        let work = (ideal.useful_work - shedder.useful_work) / ideal.useful_work;
        // With no useful work at all that is not a number, which `max` ignores.
        [p0, p1, work].map(|loss| loss.max(0.0))
    }

    /// How much more of P0 and P1 no protection serves.
    pub fn harm(&self) -> Share {
        (self.unprotected.both - self.shedder.both).max(0.0)
    }

    /// The conditions that shedder does not meet.
    pub fn misses(&self) -> Vec<&'static str> {
        let [p0, p1, work] = self.loss();
        let loses = |tier: usize| self.shedder.tiers[tier] < self.unprotected.tiers[tier];
        let of_need = match self.need {
            Need::Harmless => vec![("refuses", self.refused > 0.001), ("evicts", self.evicted > 0)],
            Need::Ambiguous => vec![("P0", loses(0)), ("P1", loses(1)), ("lingers", self.lingers)],
            Need::Overload => vec![("P0", p0 > 0.01), ("P1", p1 > 0.03), ("work", work > 0.15)],
            Need::Congested => Vec::new(),
        };
        let all = of_need.into_iter().chain([("harms", self.harm() > 0.0)]);
        all.filter_map(|(name, is_missed)| is_missed.then_some(name)).collect()
    }

    pub fn holds(&self) -> bool {
        self.misses().is_empty()
    }
}

impl fmt::Display for Need {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// What a request that has a worker takes at this time, with no queue.
fn usual_time(workload: &Workload, at: Seconds) -> Seconds {
    let (share, called) = (workload.dependency.0, workload.dependency.1.at(at));
    workload.response_time() + if called < workload.deadline { share * called } else { 0.0 }
}

fn is_calm_but_for_pauses(workload: &Workload, unprotected: &Outcome) -> bool {
    let max_wait = MAX_WAIT.0.max(MAX_WAIT.1 * usual_time(workload, 0.0));
    let is_calm = |outcome: &Outcome| {
        outcome.made(workload.scored()).all(|it| it.queued_for <= max_wait * 2.0 / 3.0)
    };
    let speed = workload.speed.map(|speed| if speed == 0.0 { 1.0 } else { speed });
    is_calm(unprotected)
        || speed != workload.speed
            && is_calm(&simulate(&Workload { speed, ..workload.clone() }, Protection::None))
}

/// When something begins as an overload would: a burst, a slow spell, or a slower dependency as traffic rises.
fn alarms(workload: &Workload, unprotected: &Outcome) -> Vec<Seconds> {
    let Workload { demand, speed, dependency, .. } = workload;
    let load = demand.map(|loads| loads.iter().sum::<f64>());
    let mut alarms =
        beginnings(load.spans().map(|(span, load)| (span.start, load > ALARMING_LOAD)));
    alarms.extend(beginnings(speed.spans().map(|(span, it)| (span.start, 0.0 < it && it < 1.0))));
    alarms.extend(beginnings(dependency.1.spans().map(|(span, time)| {
        (span.start, time > dependency.1.at(0.0) && load.at(span.start) > load.at(0.0))
    })));
    if workload.trace.is_some() {
        let window = BURST_WINDOW.0.max(BURST_WINDOW.1 / workload.capacity);
        let mut loads = vec![0.0; (workload.end / window) as usize + 1];
        for fate in unprotected.made(0.0..workload.end) {
            loads[(fate.request.at / window) as usize] +=
                fate.request.work / window / workload.workers as f64;
        }
        let start = |index: u32| f64::from(index) * window;
        alarms.extend(beginnings((0..).zip(loads).map(|(at, it)| (start(at), it > ALARMING_LOAD))));
    }
    alarms.retain(|at| *at >= workload.onset);
    alarms.sort_by(f64::total_cmp);
    alarms
}

/// The times at which a condition becomes true.
fn beginnings(conditions: impl Iterator<Item = (Seconds, bool)>) -> Vec<Seconds> {
    let mut held = false;
    let begins = |(at, holds)| (!std::mem::replace(&mut held, holds) && holds).then_some(at);
    conditions.filter_map(begins).collect()
}

/// Maps `items` on every CPU, and keeps their order.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], map: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let mut results: Vec<_> = items.iter().map(|_| None).collect();
    let queue = Mutex::new(items.iter().zip(&mut results));
    let next = || queue.lock().expect("no panic").next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, NonZeroUsize::get) {
            scope.spawn(|| std::iter::from_fn(next).for_each(|(it, slot)| *slot = Some(map(it))));
        }
    });
    results.into_iter().flatten().collect()
}
