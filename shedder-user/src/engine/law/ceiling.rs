//! A limit that the kernel applies before the next tick, far above anything that the service can take.
//!
//! One tick of a hundredfold spike queues two seconds of work. There is a ceiling only while
//! something is known of capacity: it was measured, or calm traffic bounds it.

use crate::engine::{
    estimators::{Traffic, fade},
    tuning::*,
};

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
    /// The work that may arrive at once.
    pub burst: f64,
}

#[derive(Debug, Default)]
pub(super) struct Ceiling {
    pub measured: Option<Measured>,
    /// Fading sums of time, of the time with a queue, and of the work that arrived.
    seen: [f64; 3],
    limit: Option<Limit>,
}

impl Ceiling {
    pub fn note_capacity(&mut self, capacity: PerSecond, traffic: &Traffic) {
        let response_time = traffic.timed.response_time;
        self.measured = Some(Measured { capacity, age: 0.0, response_time });
    }

    /// For a tick on which the law is not engaged. `proven` is the highest throughput of late.
    pub fn step(&mut self, traffic: &Traffic, has_queue: bool, proven: PerSecond) -> Option<Limit> {
        let (elapsed, response_time) = (traffic.elapsed, traffic.timed.response_time);
        let tick = [elapsed, f64::from(has_queue) * elapsed, traffic.work.arrived];
        let kept = 1.0 - fade(elapsed, PROOF_MEMORY);
        self.seen = std::array::from_fn(|index| self.seen[index] * kept + tick[index]);
        self.measured =
            self.measured.map(|it| Measured { age: it.age + elapsed, ..it }).filter(|it| {
                it.age < CAPACITY_LIFETIME && it.response_time <= CEILING_MARGIN * response_time
            });

        // A service has a queue only while it is busy, so it can do no more than it did in that time.
        let [seconds, with_queue, arrived] = self.seen;
        let is_telling = with_queue >= (BUSY_SHARE * seconds).max(BUSY_TIME);
        let by_queue = (is_telling && arrived >= CAPACITY_SAMPLE).then(|| {
            (CEILING_MARGIN * arrived / with_queue)
                .max(CEILING_RISE * proven.max(arrived / seconds))
        });
        let by_crowding = traffic.timed.capacity_bound.map(|bound| BOUND_MARGIN * bound);
        let most = self.measured.map(|it| CEILING_MARGIN * it.capacity).or(by_crowding);
        let wanted = most.map(|most| most.max(CEILING_MARGIN * proven)).or(by_queue).map(|rate| {
            let lasting = CEILING_BURST.max(CEILING_RESPONSES * response_time);
            let burst = (lasting * proven).max(LEAST_BURST * traffic.mean_cost());
            Limit { rate: rate.min(by_queue.unwrap_or(rate)), burst }
        });
        // Every change is a write to the kernel.
        let is_near = |old: &Limit, new: &Limit| (old.rate / new.rate - 1.0).abs() < STILL_SHARE;
        self.limit = wanted.map(|new| self.limit.filter(|old| is_near(old, &new)).unwrap_or(new));
        self.limit
    }
}
