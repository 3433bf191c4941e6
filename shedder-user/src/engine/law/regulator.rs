//! Finding the rate at which one signal stays within its limit, and letting go when that is needless
//! or does not help.
//!
//! Capacity is the rate at which the backlog drains while there is one. The admitted rate is that,
//! corrected by how far the backlog is from its aim. With no backlog there is nothing to measure, so
//! the estimate grows, faster the longer that lasts, until a backlog forms or nothing is refused.

use super::{
    detector::Detector,
    history::Window,
    hold::{Allowance, Hold},
    strain::{Aim, Strain},
    throughput::memory,
};
use crate::engine::{Futility, estimators::Traffic, tuning::*};

#[derive(Clone, Debug, Default)]
pub(super) struct Regulator {
    pub detector: Detector,
    len: Option<f64>,
    /// Rises while over and falls twice as fast while not, so that a brief dip does not reset it.
    seconds_over: Seconds,
    seconds_quiet: Seconds,
    is_strained: bool,
    /// Whether the strain will not pass by itself.
    pub is_overloaded: bool,
    pub hold: Option<Hold>,
    /// Why it let go of a backlog that still stands.
    pub futility: Option<Futility>,
}

impl Regulator {
    /// Whether the service works flat out and is still over the limit.
    pub fn is_strained(&self) -> bool {
        self.is_strained
    }

    /// Whether the backlog has been getting shorter, although its oldest part may wait ever longer.
    pub fn is_draining(&self) -> bool {
        self.detector.history.window(PATIENCE).is_some_and(
            |Window { whole, halves: [early, late] }| {
                early.mean_len() - late.mean_len() > STILL_SHARE * whole.passed().max(1.0) / 2.0
            },
        )
    }

    pub fn step(
        &mut self,
        traffic: &Traffic,
        strain: &Strain,
        enforced: bool,
    ) -> Option<Allowance> {
        let (elapsed, len) = (traffic.elapsed, strain.backlog.len);
        // At the first look, what has just arrived may be all that waits, and is then not served.
        let previous = self.len.replace(len).unwrap_or((len - traffic.work.arrived).max(0.0));
        self.detector.observe(traffic, strain, len - previous);
        let is_over = strain.is_standing && (strain.pressure >= 1.0 || strain.is_conclusive);
        let change = if is_over { elapsed } else { -PATIENCE_RECOVERY * elapsed };
        self.seconds_over = (self.seconds_over + change).clamp(0.0, PATIENCE);
        let is_stalled = self.detector.is_stalled(traffic);
        self.futility = self.futility.filter(|futility| match futility {
            Futility::Stalled => is_stalled,
            _ => self.seconds_over > 0.0,
        });
        let is_level = matches!(strain.aim, Aim::Limit);
        self.is_strained =
            is_over && (is_level || self.hold.is_some() || strain.is_conclusive && !is_stalled);
        let persists = || self.detector.has_long_stood(strain) && !self.is_draining();
        self.is_overloaded = self.is_strained && (is_level || self.hold.is_some() || persists());

        let mut hold = self.hold.take().or_else(|| self.engage(traffic, strain))?;
        let allowance = hold.step(traffic, strain, previous, &self.detector, enforced);
        let is_binding = traffic.refused > 0 && allowance.rate < BINDING_RATE * traffic.demand()[3];
        let is_needed = is_binding || is_over && (is_level || !allowance.fits(traffic.load()[3]));
        self.seconds_quiet = if is_needed { 0.0 } else { self.seconds_quiet + elapsed };
        if enforced && !is_level {
            self.check_effect(&mut hold, traffic, strain);
        }
        if self.seconds_quiet >= RELEASE_AFTER || hold.was_needless() || self.futility.is_some() {
            self.detector.start_over();
            return None;
        }
        self.hold = Some(hold);
        Some(allowance)
    }

    fn engage(&mut self, traffic: &Traffic, strain: &Strain) -> Option<Hold> {
        let throughput = match strain.aim {
            Aim::Limit => (strain.is_standing && self.seconds_over >= LEVEL_PATIENCE)
                .then(|| self.detector.in_line.rate()),
            _ if strain.backlog.len < LEAST_BACKLOG => None,
            _ => self.detector.overload(traffic, strain, self.futility.is_none()),
        }?;
        (self.seconds_quiet, self.futility) = (0.0, None);
        Some(Hold::new(throughput, traffic, strain))
    }

    /// A deep cut must shorten a queue. If the backlog only stands still, it is no queue for capacity.
    fn check_effect(&mut self, hold: &mut Hold, traffic: &Traffic, strain: &Strain) {
        if self.detector.silence > 2.0 * LONGEST_STALL {
            self.futility = Some(Futility::Stalled);
            return;
        }
        let usual = strain.progress.map_or(0.0, |progress| progress.usual_time);
        let patience = if strain.progress.is_some() { EFFECT_TIME } else { LONG_EFFECT_TIME };
        let patience =
            patience.max(strain.wait.max(usual)).max(memory(self.detector.in_line.rate(), traffic));
        let history = &self.detector.history;
        let is_in_vain = |window: &Window| is_still(window, strain, hold.aimed_time);
        // Behind a queue, the answers would not have fallen with the cut.
        let has_fallen = |Window { whole, .. }: &Window| {
            let most = whole.passed() + STEADY_SIGMAS * (whole.passed() * traffic.grain()).sqrt();
            hold.seconds_cutting >= whole.seconds + strain.wait
                && most < FALLEN_SHARE * hold.best * whole.seconds
        };
        let stays_over = |Window { whole, halves }: &Window| {
            let [early, late] = halves.map(|half| half.mean_len());
            hold.seconds_over_aim >= whole.seconds
                && (early - late).abs() <= STILL_SHARE * early.max(late) + traffic.grain()
        };
        let soon = history.window(patience).filter(has_fallen).filter(is_in_vain);
        let later = || history.window(patience.max(LONG_EFFECT_TIME) + patience).filter(stays_over);
        let Some(Window { whole, .. }) = soon.or_else(|| later().filter(is_in_vain)) else {
            return;
        };
        if traffic.load()[3] > SPIKE * traffic.demand()[3] {
            self.futility = Some(Futility::OpenConnections);
        } else if matches!(strain.aim, Aim::Busy(_)) {
            hold.rebase(whole.mean_wait().min(whole.waited / whole.passed()));
        } else if strain.is_standing {
            self.futility = Some(Futility::NoFaster);
        }
    }
}

/// Whether the backlog is served without spilling, slower than is aimed for, and gets no faster or slower.
fn is_still(window: &Window, strain: &Strain, aimed_time: Seconds) -> bool {
    let (whole, [early, late]) = (window.whole, window.halves.map(|half| half.mean_wait()));
    (early - late).abs() <= STILL_SHARE * early.max(late)
        && whole.served >= STEADY_SAMPLE
        && whole.failed + whole.abandoned < STILL_SHARE * whole.served
        && whole.waited > aimed_time * whole.passed()
        && !strain.backlog.is_nearly_full()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use shedder_common::counters::ServiceCounters;

    use super::*;
    use crate::engine::{TICK, reading::Backlog};

    /// Runs a fluid queue under a regulator for 20 s. Returns the last wait, and the last and the
    /// lowest rate admitted.
    fn hold(capacity: impl Fn(u32) -> PerSecond, demand: PerSecond) -> (Seconds, [PerSecond; 2]) {
        let (mut regulator, mut traffic) = (Regulator::default(), Traffic::default());
        let (mut counters, tick) = (ServiceCounters::default(), TICK.as_secs_f64());
        let (mut len, mut wait, mut offered, mut admitted) = (0.0, 0.0, 0.0, 0.0);
        let [mut rate, mut lowest] = [demand; 2];
        for step in 0..1000 {
            (offered, admitted) = (offered + demand * tick, admitted + rate * tick);
            counters.tiers[3].admitted = admitted as u64;
            counters.tiers[3].shed = (offered - admitted) as u64;
            traffic.observe(TICK * step, &counters, Default::default(), false);
            len = (len + traffic.work.arrived - capacity(step) * tick).max(0.0);
            wait = len / capacity(0);
            let backlog = Backlog { len, room: None, counted: true };
            let strain = Strain::of(wait / 0.02, backlog, Aim::Wait(0.01), wait);
            let allowance = regulator.step(&traffic, &strain, true);
            rate = allowance.map_or(demand, |allowance| allowance.rate.min(demand));
            lowest = lowest.min(rate);
        }
        (wait, [rate, lowest])
    }

    #[test]
    fn a_queue_read_later_than_the_counters_shows_no_work_by_a_stalled_server() {
        let (mut regulator, mut traffic) = (Regulator::default(), Traffic::default());
        let mut counters = ServiceCounters::default();
        for step in 0..300_u32 {
            // Every two seconds the observer is held up between the two, while twenty more arrive.
            let arrived = 2 * step + 20 * (step / 100);
            let len = f64::from(arrived + if step % 100 == 99 { 20 } else { 0 });
            counters.tiers[3].admitted = arrived.into();
            let now = TICK * (step + 10 * (step / 100));
            traffic.observe(now, &counters, Default::default(), false);
            let (backlog, wait) = (Backlog { len, room: None, counted: true }, now.as_secs_f64());
            let strain = Strain::of(wait / 0.02, backlog, Aim::Wait(0.01), wait);
            assert!(regulator.step(&traffic, &strain, true).is_none(), "step {step}");
            assert!(step < 20 || regulator.detector.is_stalled(&traffic), "step {step}");
        }
    }

    #[test]
    fn what_waits_at_the_first_look_shows_no_work_by_a_stalled_server() {
        for first in 0..30_u32 {
            let (mut regulator, mut traffic) = (Regulator::default(), Traffic::default());
            let mut counters = ServiceCounters::default();
            traffic.observe(Default::default(), &counters, Default::default(), false);
            for step in 1..300 {
                let len = first + 2 * step;
                counters.tiers[3].admitted = len.into();
                traffic.observe(TICK * step, &counters, Default::default(), false);
                let backlog = Backlog { len: len.into(), room: Some(4096.0), counted: true };
                let wait = (TICK * (step - 1)).as_secs_f64();
                let strain = Strain::of(wait / 0.02, backlog, Aim::Wait(0.01), wait);
                assert!(regulator.step(&traffic, &strain, true).is_none(), "{first}, step {step}");
            }
        }
    }

    proptest! {
        #![proptest_config(crate::engine::seeded())]

        #[test]
        fn an_overload_settles_at_capacity_with_a_short_wait(
            capacity in 200.0..50_000.0, load in 1.2..20.0
        ) {
            let (wait, [rate, _]) = hold(|_| capacity, capacity * load);
            prop_assert!(wait < 0.04 && (rate / capacity - 1.0).abs() < 0.05, "{wait} s, {rate}/s");
        }

        #[test]
        fn a_queue_read_out_of_step_with_the_counters_does_not_get_a_stalled_server_shed(
            per_tick in 1..3_u32, misread_at in prop::sample::select(vec![1, 2, 3, 50]), error in -5..=5
        ) {
            let (mut regulator, mut traffic) = (Regulator::default(), Traffic::default());
            let mut counters = ServiceCounters::default();
            traffic.observe(Default::default(), &counters, Default::default(), false);
            for step in 1..300 {
                let arrived = 10 + per_tick * step;
                counters.tiers[3].admitted = arrived.into();
                traffic.observe(TICK * step, &counters, Default::default(), false);
                let len = arrived.saturating_add_signed(if step == misread_at { error } else { 0 });
                let backlog = Backlog { len: len.into(), room: Some(4096.0), counted: true };
                let wait = (TICK * (step - 1)).as_secs_f64();
                let strain = Strain::of(wait / 0.02, backlog, Aim::Wait(0.01), wait);
                prop_assert!(regulator.step(&traffic, &strain, true).is_none(), "step {step}");
            }
        }

        #[test]
        fn demand_within_capacity_is_left_alone_through_a_stall(
            capacity in 20.0..50_000.0, load in 0.01..0.95, stalled_ticks in 0..200_u32
        ) {
            let stalling = |tick| f64::from(!(200..200 + stalled_ticks).contains(&tick)) * capacity;
            prop_assert_eq!(hold(stalling, capacity * load).1[1], capacity * load);
        }
    }
}
