//! A server's workers and the queue before them, with time as an argument.
//!
//! They work on a request even if its client has left, which is what makes overload collapse them.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
};

use super::{Order, Seconds, Workload};

#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub id: usize,
    pub work: Seconds,
    /// Only the ideal queue knows these two.
    pub tier: usize,
    pub due_by: Seconds,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    Started,
    Finished,
    Rejected,
}

pub trait Scheduler {
    fn add(&mut self, now: Seconds, job: Job);
    /// What has become of a job by `now`. Call it until there is nothing.
    fn poll(&mut self, now: Seconds) -> Option<(usize, Progress)>;
    /// When there will be more, if nothing is added. Infinite if never.
    fn next_change(&self) -> Seconds;
    /// Whether a job would start at once.
    fn is_idle(&self) -> bool;
    /// The time that workers have been busy, added up.
    fn busy_time(&self) -> Seconds;
}

/// For ordering times, and comparing them without rounding errors.
pub fn nanos(seconds: Seconds) -> u64 {
    (seconds * 1e9).round() as u64
}

pub struct Workers<'a> {
    workload: &'a Workload,
    /// Each with when it came.
    waiting: VecDeque<(Seconds, Job)>,
    /// Each by the `done` at which it is finished.
    running: BinaryHeap<Reverse<(u64, usize)>>,
    /// The work that a job which had always been running would have got by `now`.
    done: Seconds,
    now: Seconds,
    busy_time: Seconds,
}

impl<'a> Workers<'a> {
    pub fn new(workload: &'a Workload) -> Self {
        let (waiting, running) = Default::default();
        Self { workload, waiting, running, done: 0.0, now: 0.0, busy_time: 0.0 }
    }

    pub fn is_working(&self) -> bool {
        !self.running.is_empty() && self.workload.speed.at(self.now) > 0.0
    }

    /// How much of a worker each running job has.
    fn share(&self) -> f64 {
        (self.workload.workers as f64 / self.running.len() as f64).min(1.0)
    }

    fn has_free_worker(&self) -> bool {
        self.workload.order == Order::Shared || self.running.len() < self.workload.workers
    }

    fn advance(&mut self, now: Seconds) {
        if now > self.now {
            let speed = &self.workload.speed;
            self.done += (speed.integral(now) - speed.integral(self.now)) * self.share();
            if self.is_working() && speed.at((self.now + now) / 2.0) > 0.0 {
                self.busy_time += (now - self.now) * self.share() * self.running.len() as f64;
            }
            self.now = now;
        }
    }

    fn next_finish(&self) -> Seconds {
        self.running.peek().map_or(Seconds::INFINITY, |Reverse((done, _))| {
            let left = (*done as f64 / 1e9 - self.done).max(0.0);
            self.workload.speed.reaches(self.now, left / self.share())
        })
    }

    fn next_expiry(&self) -> Seconds {
        match (self.workload.order, self.waiting.front()) {
            (Order::Expiring(after), Some((came, _))) => self.workload.speed.resumes(came + after),
            _ => Seconds::INFINITY,
        }
    }
}

impl Scheduler for Workers<'_> {
    fn add(&mut self, now: Seconds, job: Job) {
        self.waiting.push_back((now, job));
    }

    fn poll(&mut self, now: Seconds) -> Option<(usize, Progress)> {
        self.advance(now);
        let order = self.workload.order;
        if nanos(self.next_finish()) <= nanos(now) + 1 {
            return Some((self.running.pop()?.0.1, Progress::Finished));
        }
        if self.next_expiry() <= now {
            return Some((self.waiting.pop_front()?.1.id, Progress::Rejected));
        }
        if self.has_free_worker() {
            let (_, job) = match order {
                Order::NewestFirst => self.waiting.pop_back(),
                _ => self.waiting.pop_front(),
            }?;
            self.running.push(Reverse((nanos(self.done + job.work), job.id)));
            return Some((job.id, Progress::Started));
        }
        let is_overfull = matches!(order, Order::Bounded(room) if self.waiting.len() > room);
        Some((self.waiting.pop_back_if(|_| is_overfull)?.1.id, Progress::Rejected))
    }

    fn next_change(&self) -> Seconds {
        self.next_finish().min(self.next_expiry())
    }

    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.has_free_worker()
    }

    fn busy_time(&self) -> Seconds {
        self.busy_time
    }
}
