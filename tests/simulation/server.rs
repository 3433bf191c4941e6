//! A pool of workers. It works on a request even if its client has left, which is what makes
//! overload collapse it.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
};

use crate::scenario::{Order, Scenario};

pub fn nanos(seconds: f64) -> u64 {
    (seconds * 1e9) as u64
}

pub struct Server<'a> {
    scenario: &'a Scenario,
    /// Each request with its cost.
    waiting: VecDeque<(usize, f64)>,
    /// Each by the `progress` at which it is done.
    running: BinaryHeap<Reverse<(u64, usize)>>,
    /// The work that a request which had always been running would have got.
    progress: f64,
    now: f64,
    pub is_frozen: bool,
    pub busy_seconds: f64,
}

impl<'a> Server<'a> {
    pub fn new(scenario: &'a Scenario) -> Self {
        let (waiting, running) = Default::default();
        Self {
            scenario,
            waiting,
            running,
            progress: 0.0,
            now: 0.0,
            is_frozen: false,
            busy_seconds: 0.0,
        }
    }

    fn speed(&self) -> f64 {
        let share = self.scenario.workers as f64 / self.running.len() as f64;
        if self.is_frozen { 0.0 } else { share.min(1.0) }
    }

    pub fn advance_to(&mut self, now: f64) {
        let work = self.speed() * (now - std::mem::replace(&mut self.now, now));
        self.progress += work;
        self.busy_seconds += work * self.running.len() as f64;
    }

    pub fn has_free_worker(&self) -> bool {
        let is_shared = self.scenario.order == Order::Shared;
        !self.is_frozen && (is_shared || self.running.len() < self.scenario.workers)
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.has_free_worker()
    }

    pub fn add(&mut self, request: usize, cost: f64) {
        self.waiting.push_back((request, cost));
    }

    /// Gives a waiting request to a free worker, if there is one of each.
    pub fn start_one(&mut self) -> Option<usize> {
        let (request, cost) = match self.scenario.order {
            _ if !self.has_free_worker() => None,
            Order::NewestFirst => self.waiting.pop_back(),
            _ => self.waiting.pop_front(),
        }?;
        self.running.push(Reverse((nanos(self.progress + cost), request)));
        Some(request)
    }

    pub fn next_finish(&self) -> Option<f64> {
        let Reverse((done_at, _)) = self.running.peek().filter(|_| !self.is_frozen)?;
        Some(self.now + (*done_at as f64 / 1e9 - self.progress).max(0.0) / self.speed())
    }

    pub fn finish(&mut self) -> usize {
        self.running.pop().expect("one is running").0.1
    }
}
