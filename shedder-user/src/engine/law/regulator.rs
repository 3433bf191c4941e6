//! The states of the law for one backlog.

use super::{
    cut::Cut,
    limiter::{Allowance, Limiter},
    rules,
    subject::Subject,
};
use crate::engine::{ReleaseReason, Rule, measure::Demand, tuning::*};

#[derive(Clone, Copy, Debug, Default)]
pub(super) enum State {
    #[default]
    Calm,
    /// A cut that spares P1.
    Trial(Cut),
    /// P0 and P1 are too much by themselves, and there is no doubt of the overload.
    Limiting(Cut),
    /// Refusing did not help, and is not tried again unless the backlog far outgrows this.
    Released(ReleaseReason, Requests),
}

/// What a regulator is told beside its backlog.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub demand: &'a Demand,
    /// The most that the service is known to manage.
    pub capacity: Option<PerSecond>,
    /// False while dry-run, pause or an override keeps decisions from taking effect.
    pub is_enforced: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Regulator {
    pub state: State,
    /// Whether requests turn out to be slower by themselves, so that their baseline must be learnt anew.
    pub wants_baseline: bool,
}

impl Regulator {
    pub fn cut(&self) -> Option<&Cut> {
        match &self.state {
            State::Trial(cut) | State::Limiting(cut) => Some(cut),
            State::Calm | State::Released(..) => None,
        }
    }

    pub fn step(&mut self, subject: &Subject, context: Context) -> Option<Allowance> {
        self.wants_baseline = false;
        if self.cut().is_none() {
            self.watch(subject, context);
        }
        let mut cut = *self.cut()?;
        let mut allowance = cut.step(subject, context.demand, context.is_enforced);
        if matches!(self.state, State::Trial(_)) {
            allowance.assured[1] = f64::MAX;
        }
        self.state = self.judge(cut, subject, context);
        self.cut().map(|_| allowance)
    }

    /// Leaves `Calm` or `Released`.
    fn watch(&mut self, subject: &Subject, Context { demand, capacity, .. }: Context) {
        let backlog = subject.backlog;
        let is_over = match self.state {
            State::Released(ReleaseReason::Stalled, _) => backlog.silent_for == 0.0,
            _ => backlog.standing_for == 0.0,
        };
        let is_new = |rule: &Rule| match self.state {
            State::Released(_, len) => *rule != Rule::Collapse && backlog.len > SPIKE * len,
            _ => true,
        };
        if let Some(rule) = rules::overload(subject, demand, capacity).filter(is_new) {
            let (episode, share) = (backlog.episode(), backlog.line_share());
            let drained = episode.whole.drain_rate() / share;
            // Nothing says that a service has become slower, where a surge explains its queue.
            let others = [episode.late.drain_rate() / share, backlog.throughput(), demand.usual()];
            let first = match rule {
                Rule::Spike | Rule::Surge => others.into_iter().fold(drained, f64::max),
                _ => drained,
            };
            self.state = State::Trial(Cut::new(
                rule,
                Limiter::new(first, episode.late.seconds.min(HORIZON)),
            ));
        } else if is_over {
            self.state = State::Calm;
        } else if subject.seems_late && !subject.is_conclusive && !demand.surging().contains(&true)
        {
            self.wants_baseline = rules::is_settled(subject, backlog.moving_for / 2.0);
        }
    }

    /// Leaves `Trial` or `Limiting`.
    fn judge(&mut self, mut cut: Cut, subject: &Subject, context: Context) -> State {
        let (backlog, demand) = (subject.backlog, context.demand);
        let is_limiting = matches!(self.state, State::Limiting(_));
        if backlog.silent_for > 2.0 * LONGEST_STALL {
            return State::Released(ReleaseReason::Stalled, 0.0);
        }
        if context.is_enforced && is_in_vain(&cut, subject) {
            let has_fallen = cut.fallen_for >= cut.strained_for / FEW;
            if has_fallen || !subject.is_conclusive || !subject.has_baseline {
                cut.undo();
                self.wants_baseline = true;
            } else if is_limiting && cut.strained_for > LONGEST_STALL / 2.0 {
                return State::Released(ReleaseReason::NoFaster, backlog.len);
            }
        }
        // Where many answers need not wait, refusing P1 costs it more than the queue does.
        let recent = backlog.window(backlog.averaging_time()).whole;
        let is_partial = recent.served < TELLING_SHARE * recent.worked;
        let upper_fits = demand.load()[1] < FITTING_SHARE * cut.limiter.capacity() || is_partial;
        // While answers come too late for anybody, P1 loses nothing by making way for P0.
        let is_hopeless = cut.rule == Rule::Collapse
            && backlog.episode().late.mean_stay() > subject.trigger / TRIGGER_SHARE;
        // What a stall dammed up looks like a spike, for a tick or two.
        let holds = is_borne_out(&cut, subject, demand);
        cut.borne_out_for = f64::from(holds) * (cut.borne_out_for + demand.elapsed);
        let is_beyond_doubt = cut.borne_out_for > FEW * TICK.as_secs_f64();
        if cut.quiet_for > RELEASE_DELAY.max(2.0 * backlog.usual_time) {
            State::Calm
        } else if is_limiting && is_hopeless || !upper_fits && (is_limiting || is_beyond_doubt) {
            State::Limiting(cut)
        } else {
            State::Trial(cut)
        }
    }
}

/// Whether the backlog stays as it is, however little is admitted. Then it is no queue, or not of our making.
fn is_in_vain(cut: &Cut, subject: &Subject) -> bool {
    let settling_time = rules::settling_time(subject.backlog);
    let seconds = match subject.has_baseline {
        true => (cut.strained_for / FEW).max(cut.fallen_for.min(SURGE * settling_time)),
        false => cut.seconds.min(settling_time),
    };
    rules::is_settled(subject, seconds) && !cut.is_bypassed()
}

/// Whether P0 and P1 overload the service by themselves, beyond doubt.
fn is_borne_out(cut: &Cut, subject: &Subject, demand: &Demand) -> bool {
    let (backlog, upper, capacity) = (subject.backlog, demand.load()[1], cut.limiter.capacity());
    let wait_at = |rate: PerSecond| backlog.wait_at(backlog.line_share() * rate) / subject.trigger;
    let at_best = capacity.max(demand.usual());
    let is_spike = upper > SPIKE * at_best.max(cut.best) && wait_at(at_best) > TELLING_SHARE;
    // The lower tiers go first, and for long enough to outlast a burst.
    let is_queue = cut.seconds > RELEASE_DELAY
        && upper > capacity
        && wait_at(capacity) > NEARLY_FULL
        && !backlog.is_stalled()
        && rules::is_queue(subject);
    // With no surge, it has long delivered much less than it used to, and no less for being cut.
    let has_slowed = cut.rule == Rule::Backlog
        && demand.usual() > SURGE * cut.best
        && upper > FITTING_SHARE * capacity
        && cut.strained_for > LONGEST_AVERAGE
        && cut.fallen_for == 0.0
        && !backlog.is_stalled();
    is_spike || is_queue || has_slowed || cut.rule == Rule::Collapse && backlog.silent_for > 0.0
}
