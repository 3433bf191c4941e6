//! What an engine leaves for its successor, across a restart.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use shedder_common::{
    Tier,
    gate::{LEASE, Meter},
};

use super::{
    Gate,
    tuning::{BASELINE_WINDOW, PerSecond, Seconds},
};

/// All zeroes are no memory.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Memory {
    version: u32,
    taken_at: Moment,
    leased_at: Moment,
    keep: u32,
    meter: Meter,
    learnt: Learnt,
}

/// What has been learnt of a service. Zero is for what has not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Learnt {
    /// The response time with no queue, and the rate of requests.
    pub usual_time: Seconds,
    pub usual_rate: PerSecond,
    /// For each tier, the count of its requests' times, their sum and that of their squares.
    pub times: [[f64; 3]; 4],
    /// The capacity that was last measured, how long ago, and the response time then.
    pub capacity: PerSecond,
    pub capacity_age: Seconds,
    pub response_time: Seconds,
    /// Nonzero if the law is engaged, and the capacity that it holds to.
    pub is_engaged: u64,
    pub held_capacity: PerSecond,
}

/// Seconds and nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Moment([u32; 2]);

impl From<Duration> for Moment {
    fn from(at: Duration) -> Self {
        Self([at.as_secs() as u32, at.subsec_nanos()])
    }
}

impl From<Moment> for Duration {
    fn from(Moment([seconds, nanos]): Moment) -> Self {
        Self::new(seconds.into(), nanos)
    }
}

/// A gate that the law closed, and when it was last written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lease {
    pub gate: Gate,
    pub since: Duration,
}

impl Lease {
    pub fn holds(&self, now: Duration) -> bool {
        (self.since..self.since + Duration::from_nanos(LEASE)).contains(&now)
    }
}

impl Memory {
    /// Raised whenever a field changes its meaning.
    const VERSION: u32 = 1;

    pub(super) fn new(now: Duration, Lease { gate, since }: Lease, learnt: Learnt) -> Self {
        Self {
            version: Self::VERSION,
            taken_at: now.into(),
            leased_at: since.into(),
            keep: gate.keep as u32,
            meter: gate.meter,
            learnt,
        }
    }

    /// `None` if it is of another version or another clock, and so means nothing.
    pub fn age(&self, now: Duration) -> Option<Duration> {
        now.checked_sub(self.taken_at.into()).filter(|_| self.version == Self::VERSION)
    }

    /// What still holds of what was learnt. The law stays engaged only while its gate stands.
    pub(super) fn learnt(&self, now: Duration) -> Option<Learnt> {
        let age = self
            .age(now)
            .map(|age| age.as_secs_f64())
            .filter(|age| *age < 2.0 * BASELINE_WINDOW)?;
        let is_engaged = if self.lease(now).is_some() { self.learnt.is_engaged } else { 0 };
        Some(Learnt { capacity_age: self.learnt.capacity_age + age, is_engaged, ..self.learnt })
    }

    /// The closed gate, while it stands.
    pub fn lease(&self, now: Duration) -> Option<Lease> {
        self.age(now)?;
        let gate = Gate { keep: *Tier::ALL.get(self.keep as usize)?, meter: self.meter };
        Some(Lease { gate, since: self.leased_at.into() })
            .filter(|it| gate != Gate::OPEN && it.holds(now))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{
        config::Source,
        engine::{Engine, Observation, Override, TICK, Unknown},
    };

    const START: Duration = Duration::from_secs(100);
    const END: Duration = Duration::from_secs(102);
    const CLOSED: Gate = Gate::keeping(Tier::P0);

    fn engine(keys: &str) -> Engine {
        let text = format!(
            "[[service]]\nname = 'a'\nports = [1]\nlaw = 'ladder'\n{keys}
             signals = {{ queue = false, cpu = false, memory-stall = false, app.a.limit = 1, app.b.limit = 1 }}"
        );
        Engine::new(Arc::new(Source::default().parse(&text).unwrap().services.remove(0)), TICK)
    }

    fn step(engine: &mut Engine, now: Duration, value: Option<f64>) -> Option<Gate> {
        engine.report("a", value.ok_or(Unknown::Pending), Duration::MAX);
        engine.step(now, &Observation::default()).gate
    }

    fn shedding(keys: &str) -> Engine {
        let mut engine = engine(keys);
        assert_eq!(step(&mut engine, START, Some(2.0)), Some(CLOSED));
        engine
    }

    fn resumed() -> Engine {
        let mut next = engine("");
        next.resume(START + TICK, &shedding("").memory(START));
        next
    }

    #[test]
    fn a_carried_gate_is_never_renewed_however_often_it_is_handed_on() {
        let mut memory = shedding("").memory(START);
        for now in (1..).map(|ticks| START + TICK * ticks).take_while(|now| *now < END) {
            let mut next = engine("");
            next.resume(now, &memory);
            assert_eq!((step(&mut next, now, None), next.summary(now).keep), (None, Tier::P0));
            memory = next.memory(now);
        }
        assert_eq!(memory.lease(END), None);
        assert_eq!(step(&mut resumed(), END, None), Some(Gate::OPEN));
    }

    #[test]
    fn the_laws_own_decision_takes_over() {
        let now = START + Duration::from_secs(1);
        assert_eq!(step(&mut resumed(), now, Some(2.0)), Some(CLOSED));
        assert_eq!(step(&mut resumed(), now, Some(0.0)), Some(Gate::OPEN));
    }

    #[test]
    fn a_calm_signal_does_not_open_it_while_another_is_still_to_be_read() {
        let mut engine = resumed();
        engine.report("b", Err(Unknown::Pending), Duration::MAX);
        assert_eq!(step(&mut engine, START + TICK, Some(0.0)), None);
    }

    #[test]
    fn a_pause_ends_it_for_good() {
        let mut engine = resumed();
        engine.set_paused(true);
        assert_eq!(engine.enforce(START + TICK).gate, Some(Gate::OPEN));
        engine.set_paused(false);
        assert_eq!(engine.enforce(START + TICK).gate, None);
    }

    #[test]
    fn only_a_gate_that_the_law_enforces_is_remembered() {
        assert!(shedding("").memory(START).lease(START).is_some());
        assert_eq!(shedding("dry-run = true").memory(START).lease(START), None);
        let mut overridden = engine("");
        overridden.set_override(Some(Override { keep: Tier::P0, until: START + TICK }));
        overridden.enforce(START);
        for now in [START, START + TICK] {
            assert_eq!(overridden.memory(now).lease(now), None);
        }
    }

    #[test]
    fn a_memory_of_another_version_or_clock_means_nothing() {
        let memory = shedding("").memory(START);
        assert_eq!(memory.lease(START - TICK), None);
        assert_eq!(Memory { version: Memory::VERSION + 1, ..memory }.lease(START), None);
        assert_eq!(Memory { keep: 4, ..memory }.lease(START), None);
        assert_eq!(Memory::zeroed().lease(Duration::ZERO), None);
    }
}
