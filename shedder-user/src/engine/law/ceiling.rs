//! What is known of capacity while nothing is wrong, and the limit that the kernel applies by it.
//!
//! A crowd that comes at once, or one tick of a hundredfold spike, queues seconds of work before the
//! daemon can look.

use super::decision::Situation;
use crate::engine::{headroom::is_beaten, measure::Ratio, tuning::*};

#[derive(Clone, Copy, Debug)]
pub(super) struct Measured {
    pub capacity: PerSecond,
    pub age: Seconds,
    /// The response time then. If that changes much, so has capacity.
    pub response_time: Seconds,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Limit {
    pub rate: PerSecond,
    /// What may arrive at once.
    pub burst: Requests,
}

#[derive(Debug, Default)]
pub(super) struct Ceiling {
    pub measured: Option<Measured>,
    /// The highest throughput in calm, since capacity was measured.
    pub calm_peak: PerSecond,
    delivered: Ratio,
    limit: Option<Limit>,
}

impl Ceiling {
    pub fn note_capacity(&mut self, capacity: PerSecond, response_time: Seconds) {
        self.measured = Some(Measured { capacity, age: 0.0, response_time });
        (self.calm_peak, self.delivered) = Default::default();
    }

    /// For a tick on which the law is not engaged.
    pub fn learn(&mut self, Situation { signals, .. }: &Situation) {
        let (demand, requests) = (&signals.demand, &signals.requests);
        let elapsed = demand.elapsed;
        let delivered = requests.backlog.delivered(demand.arrived);
        self.delivered.add(delivered, elapsed, elapsed / requests.backlog.averaging_time());
        let certain = self.delivered.above
            - SIGMAS * (self.delivered.above.max(0.0) * requests.backlog.request_weight).sqrt();
        if signals.unread.standing_for == 0.0 {
            self.calm_peak = self.calm_peak.max(certain / self.delivered.below.max(HORIZON / 2.0));
        }
        self.measured =
            self.measured.map(|it| Measured { age: it.age + elapsed, ..it }).filter(|it| {
                it.age < CAPACITY_LIFETIME
                    && it.response_time <= SPIKE * requests.response_time()
                    && !is_beaten(it.capacity, self.calm_peak)
            });
    }

    /// The most that the service is known to manage.
    pub fn capacity(&self, Situation { signals, .. }: &Situation) -> Option<PerSecond> {
        let requests = &signals.requests;
        let bounds = [signals.capacity_by_cpu(), requests.capacity_bound()];
        let bound = bounds.into_iter().flatten().filter(|it| it.is_finite()).reduce(f64::min);
        let known = self.measured.map(|it| it.capacity).or(bound)?;
        Some(known.max(signals.demand.usual()))
    }

    pub fn limit(&mut self, situation: &Situation) -> Option<Limit> {
        let requests = &situation.signals.requests;
        let wanted = self.capacity(situation).map(|capacity| {
            // A bound from crowding is mostly several times too high.
            let share = if requests.capacity_bound() == Some(capacity) {
                TRIGGER_SHARE / FEW
            } else {
                TRIGGER_SHARE
            };
            let lasts = share * situation.max_wait() + requests.backlog.usual_time;
            // A burst may be all pages, where the usual mix is mostly static files.
            let pages = (requests.backlog.usual_time / requests.response_time()).min(1.0);
            Limit { rate: SPIKE * capacity, burst: (pages * capacity * lasts).max(LEAST_BURST) }
        });
        // Every change is a write to the kernel.
        let is_near = |old: &Limit, new: &Limit| {
            [old.rate / new.rate, old.burst / new.burst]
                .iter()
                .all(|it| (it - 1.0).abs() < ALIKE_SHARE)
        };
        self.limit = wanted.map(|new| self.limit.filter(|old| is_near(old, &new)).unwrap_or(new));
        self.limit
    }
}
