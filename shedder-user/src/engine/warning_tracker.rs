//! Which warnings hold for a service, and which of them are news.

use std::time::Duration;

use shedder_common::rules::Action;

use super::{
    law::Decision,
    signals::Signals,
    tuning::{FEW, RATE_SAMPLE, Requests, Seconds},
    warning::{Inaction, WARNING_DELAY, Warning},
};
use crate::config::{Service, Shed, SignalKind};

/// How long a mark, or the lack of one, is remembered. Marked traffic may be rare.
const MARK_WINDOW: Seconds = 600.0;
/// A warning that comes back within this long is not logged again.
const WARNING_PAUSE: Seconds = 60.0;

#[derive(Default)]
pub struct WarningTracker {
    /// How long shedding has left a signal over its limit, nothing has been answered, latency
    /// has been over its limit without shedding, the load has been beyond the gate's reach, and
    /// P0 or P1 has been failing.
    lasted: [Seconds; 5],
    /// The requests of P0 and P1 lost of late, beyond chance.
    upper_losses: Requests,
    was_engaged: bool,
    warnings: Vec<Warning>,
    /// The warnings that have held lately, and when they last did.
    announced: Vec<(Warning, Duration)>,
}

impl WarningTracker {
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }

    /// Returns the warnings to announce.
    pub fn step(
        &mut self,
        now: Duration,
        service: &Service,
        signals: &Signals,
        decision: &Decision,
        (is_enforced, is_refusing): (bool, bool),
    ) -> Vec<Warning> {
        let age = |at: Duration| now.saturating_sub(at).as_secs_f64();
        let is_recent = |at: Option<Duration>| at.is_some_and(|at| age(at) < MARK_WINDOW);
        let is_left_alone = !decision.is_engaged() && !is_refusing;
        let over = || signals.readings().iter().filter(|it| it.pressure() >= Some(1.0));
        // What an overload cost is no news once it is over.
        let has_ended = std::mem::replace(&mut self.was_engaged, decision.is_engaged())
            && !decision.is_engaged();
        let kept = f64::from(!has_ended) * (-signals.demand.elapsed / WARNING_DELAY).exp();
        self.upper_losses =
            (kept * self.upper_losses + signals.requests.upper_losses).clamp(0.0, RATE_SAMPLE);
        let may_reach_more =
            is_enforced && service.unit() != Shed::Requests && service.evict.is_empty();
        let conditions = [
            decision.is_strained
                && !decision.is_draining
                && is_refusing
                && service.evict.is_empty(),
            is_left_alone && decision.is_stalled && decision.released.is_none(),
            is_left_alone
                && !decision.is_stalled
                && over().any(|it| matches!(it.signal.kind, SignalKind::Latency { .. })),
            decision.is_strained && !decision.is_stalled && decision.is_bypassed && may_reach_more,
            self.upper_losses >= FEW,
        ];
        let demand = &signals.demand;
        for (lasted, holds) in self.lasted.iter_mut().zip(conditions) {
            *lasted = if holds { *lasted + demand.elapsed } else { 0.0 };
        }
        let [unrelieved, stalled, out_of_reach, ungated, failing] =
            self.lasted.map(|it| it > WARNING_DELAY);
        let marks_missing = is_recent(demand.unmarked_at) && !is_recent(demand.marked_at);
        let visibility = signals.requests.visibility;
        let holds = service.shed == Shed::Requests && service.actions[1..].contains(&Action::Drop);
        let of_note = [
            (holds && (visibility.are_streams || visibility.is_mostly_untimed))
                .then_some(Warning::HeldChannels),
            signals.blindness(service).map(Warning::Blind),
            decision.released.map(Warning::LetGo),
            signals
                .turns
                .untracked_at
                .filter(|at| age(*at) < WARNING_PAUSE)
                .map(|_| Warning::Untracked),
            (ungated && decision.released.is_none()).then_some(Warning::OpenConnections),
            stalled.then_some(Warning::Stalled),
            out_of_reach.then_some(Warning::LatencyOutOfReach),
        ];
        self.warnings =
            of_note.into_iter().flatten().chain(signals.stuck_listeners(service)).collect();
        // Any of those is the reason already.
        if failing && self.warnings.is_empty() && !decision.p0_overload && !decision.is_draining {
            self.warnings.push(match demand.surging().contains(&true) {
                _ if is_left_alone && decision.is_stalled => Warning::Stalled,
                _ if decision.is_bypassed && may_reach_more => Warning::OpenConnections,
                _ if is_refusing && is_enforced => Warning::Unrelieved,
                _ if decision.is_engaged() && !is_enforced => {
                    Warning::Failing(Inaction::NotEnforced)
                }
                true => Warning::Failing(Inaction::Unproven),
                false => Warning::Failing(Inaction::NoSurge),
            });
        }

        self.announced.retain(|(_, at)| age(*at) < WARNING_PAUSE);
        let mut news = Vec::new();
        for warning in &self.warnings {
            match self.announced.iter_mut().find(|(known, _)| known == warning) {
                Some((_, at)) => *at = now,
                None => news.push(warning.clone()),
            }
        }
        self.announced.extend(news.iter().map(|warning| (warning.clone(), now)));
        let for_status_only = [
            decision.p0_overload.then_some(Warning::P0Overload),
            (unrelieved && !ungated && !self.warnings.contains(&Warning::Unrelieved))
                .then_some(Warning::Unrelieved),
            decision.doubt.filter(|_| service.dry_run).map(Warning::Unpredictable),
            marks_missing.then_some(Warning::MarksMissing),
        ];
        self.warnings.extend(for_status_only.into_iter().flatten());
        news
    }
}
