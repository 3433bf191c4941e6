//! An engaged regulator: the rate that holds a backlog's wait at the target, and what that achieves.
//!
//! ```text
//! rate = capacity + (target queue − queue) / horizon
//! ```

use super::{
    forecast::Forecast,
    limiter::{Allowance, Limiter},
    subject::Subject,
};
use crate::engine::{Rule, measure::Demand, tuning::*};

#[derive(Clone, Copy, Debug)]
pub(super) struct Cut {
    pub rule: Rule,
    pub limiter: Limiter,
    pub forecast: Forecast,
    pub seconds: Seconds,
    /// For how long nothing has been refused, and for how long the queue has been far over its target.
    pub quiet_for: Seconds,
    pub strained_for: Seconds,
    /// The most that the service has been seen to deliver, and for how long it has delivered much less.
    pub best: PerSecond,
    pub fallen_for: Seconds,
    /// For how long P0 and P1 have been too much by themselves.
    pub borne_out_for: Seconds,
    /// How long ago the lower tiers last asked most of capacity over open connections, past the gate.
    bypassed_ago: Seconds,
}

impl Cut {
    pub fn new(rule: Rule, limiter: Limiter) -> Self {
        Self {
            rule,
            limiter,
            forecast: Forecast::default(),
            seconds: 0.0,
            quiet_for: 0.0,
            strained_for: 0.0,
            best: 0.0,
            fallen_for: 0.0,
            borne_out_for: 0.0,
            bypassed_ago: f64::MAX,
        }
    }

    /// Clients that wait for their answers ask in bursts, so this outlasts a gap.
    pub fn is_bypassed(&self) -> bool {
        self.bypassed_ago < LONGEST_AVERAGE
    }

    /// Starts again from what the service delivered before it was cut too far.
    pub fn undo(&mut self) {
        let capacity = self.limiter.capacity();
        self.limiter = Limiter::new(self.best.clamp(capacity, SPIKE * capacity), HORIZON);
        (self.strained_for, self.fallen_for, self.best) = (0.0, 0.0, 0.0);
    }

    /// `is_enforced` is false while dry-run, pause or an override keeps decisions from taking effect.
    pub fn step(&mut self, subject: &Subject, demand: &Demand, is_enforced: bool) -> Allowance {
        let (backlog, share) = (subject.backlog, subject.backlog.line_share());
        let horizon = HORIZON.max(2.0 * subject.target).max(backlog.usual_time);
        // A guess at capacity must not make room for itself.
        let drain_rate = share * self.limiter.capacity().min(backlog.proven);
        let (queued, target) = (backlog.queued(), subject.target_queue(drain_rate));
        if is_enforced {
            self.forecast = Forecast::default();
        }
        // A few long polls that are not yet known as such can pass for a short queue.
        let is_no_queue =
            subject.is_prompt && queued < FEW * target && self.seconds > backlog.averaging_time();
        if is_no_queue || queued < BUSY_SHARE * target {
            self.limiter.probe(demand, horizon);
        } else if !is_enforced {
            self.forecast.measure(subject, demand, &mut self.limiter);
        } else if !backlog.is_stalled() {
            let delivered = backlog.delivered(demand.arrived);
            self.limiter.measure(delivered, demand.elapsed, SURGE * backlog.averaging_time());
        }
        let capacity = self.limiter.capacity();
        let held =
            if is_enforced { queued } else { self.forecast.queue(subject, demand, capacity) };
        // A short accept queue overflows before a slow correction takes effect.
        let lasts =
            subject.room.filter(|_| subject.is_in_kernel).map_or(f64::MAX, |room| room / capacity);
        let horizon = horizon.min(2.0 * lasts.max(TICK.as_secs_f64())) * share;
        let correction = (target - held) / horizon;

        let lasted = |so_far: Seconds, holds| if holds { so_far + demand.elapsed } else { 0.0 };
        let (is_far_over, fitting) = (queued > SPIKE * target, FITTING_SHARE * capacity);
        self.strained_for = lasted(
            self.strained_for,
            is_far_over && (queued - target) / horizon > ALIKE_SHARE * capacity,
        );
        self.quiet_for = lasted(
            self.quiet_for,
            demand.refused == 0 && (!is_far_over || is_enforced && demand.load()[3] < fitting),
        );
        let has_fallen = self.has_fallen(subject, queued > target / 2.0);
        self.fallen_for = lasted(self.fallen_for, has_fallen);
        let bypassing = demand.ungated()[3] - demand.ungated()[1];
        self.bypassed_ago =
            lasted(self.bypassed_ago, bypassing < capacity.min(backlog.proven) / 2.0);
        self.seconds += demand.elapsed;

        // Clients that gave up have left the count, but a silent server may still be working for them.
        let correction =
            if backlog.is_stalled() && is_enforced { correction.min(0.0) } else { correction };
        // Tiers that fit are spared, unless the wait is dangerous and refusing them would shorten it.
        let wait = backlog.wait_at(drain_rate) - (queued - held) / drain_rate.max(LEAST_RATE);
        let is_bearable = wait < NEARLY_FULL * subject.trigger || self.is_bypassed();
        let assured = f64::from(is_bearable) * fitting;
        Allowance {
            rate: capacity + correction,
            capacity,
            assured: [f64::MAX, 0.0, assured, assured],
        }
    }

    /// Whether the service delivers much less than it did, and its answers are late all the same.
    /// Behind a queue, it would go on delivering as much until they were prompt.
    fn has_fallen(&mut self, subject: &Subject, has_queue: bool) -> bool {
        let backlog = subject.backlog;
        let recent = backlog.window(backlog.averaging_time().min(self.seconds)).whole;
        let doubt = (recent.worked.max(0.0) * backlog.request_weight).sqrt();
        let earlier = if subject.is_conclusive { 0.0 } else { self.best };
        self.best = earlier.max((recent.worked - doubt) / recent.seconds.max(HORIZON));
        let is_late =
            recent.waited > subject.target * recent.worked || subject.is_starving && has_queue;
        is_late && recent.worked + doubt / 2.0 < FALLEN_SHARE * self.best * recent.seconds
    }
}
