//! The queue that the score measures against. It knows tiers, costs and deadlines.
//!
//! A job takes the worker of a lower tier's, which later goes on where it stopped. A job that can no
//! longer be in time is dropped. A tier that has dropped one takes its newest first until it has caught
//! up: its oldest would start with no time to spare, and any interruption would waste them.

use std::collections::{BTreeMap, VecDeque};

use super::{
    Seconds, Workload,
    workers::{Job, Progress, Scheduler, nanos},
};

/// Keeps a job that is finished just in time from being late by a rounding error.
const MARGIN: Seconds = 1e-6;

#[derive(Default)]
struct Tier {
    waiting: VecDeque<Job>,
    interrupted: Vec<Job>,
    /// By the `done` at which each is finished.
    running: BTreeMap<(u64, usize), Job>,
    is_behind: bool,
}

impl Tier {
    fn take(&mut self, is_late: impl Fn(&Job) -> bool) -> Option<Job> {
        while self.waiting.pop_front_if(|job| is_late(job)).is_some() {
            self.is_behind = true;
        }
        self.is_behind &= !self.waiting.is_empty();
        let next = || match self.interrupted.pop() {
            None if self.is_behind => self.waiting.pop_back(),
            None => self.waiting.pop_front(),
            interrupted => interrupted,
        };
        std::iter::from_fn(next).find(|job| !is_late(job))
    }
}

pub struct Ideal<'a> {
    workload: &'a Workload,
    tiers: [Tier; 4],
    now: Seconds,
    /// The work that a job which had always been running would have got by `now`.
    done: Seconds,
}

impl<'a> Ideal<'a> {
    pub fn new(workload: &'a Workload) -> Self {
        Self { workload, tiers: Default::default(), now: 0.0, done: 0.0 }
    }

    /// The `done` at which the next job is finished, and its tier.
    fn first_finish(&self) -> Option<(u64, usize)> {
        let firsts = self.tiers.iter().map(|tier| tier.running.first_key_value());
        firsts.zip(0..).filter_map(|(first, tier)| Some((first?.0.0, tier))).min()
    }

    /// Starts the highest job that can have a worker.
    fn start_one(&mut self) -> Option<()> {
        let (speed, done) = (&self.workload.speed, self.done);
        let is_late = |job: &Job| done + job.work + MARGIN > speed.integral(job.due_by);
        let running: usize = self.tiers.iter().map(|tier| tier.running.len()).sum();
        let lowest = self.tiers.iter().rposition(|tier| !tier.running.is_empty());
        let victim = lowest.filter(|_| running == self.workload.workers);
        let job = self.tiers[..victim.unwrap_or(4)].iter_mut().find_map(|it| it.take(is_late))?;
        if let Some(victim) = victim.map(|tier| &mut self.tiers[tier]) {
            let ((finish, _), job) = victim.running.pop_last()?;
            victim.interrupted.push(Job { work: finish as f64 / 1e9 - done, ..job });
        }
        self.tiers[job.tier].running.insert((nanos(done + job.work), job.id), job);
        Some(())
    }
}

impl Scheduler for Ideal<'_> {
    fn add(&mut self, _: Seconds, job: Job) {
        self.tiers[job.tier].waiting.push_back(job);
    }

    fn poll(&mut self, now: Seconds) -> Option<(usize, Progress)> {
        (self.now, self.done) = (now, self.workload.speed.integral(now));
        if let Some((_, tier)) = self.first_finish().filter(|it| it.0 <= nanos(self.done) + 1) {
            return Some((self.tiers[tier].running.pop_first()?.1.id, Progress::Finished));
        }
        while self.start_one().is_some() {}
        None
    }

    fn next_change(&self) -> Seconds {
        self.first_finish().map_or(Seconds::INFINITY, |(finish, _)| {
            self.workload.speed.reaches(self.now, (finish as f64 / 1e9 - self.done).max(0.0))
        })
    }

    /// It leaves nothing in the kernel's queue.
    fn is_idle(&self) -> bool {
        true
    }

    /// Only shedder would ask.
    fn busy_time(&self) -> Seconds {
        0.0
    }
}
