//! Which warnings hold for a service, and which of them are news.

use std::time::Duration;

use shedder_common::rules::Action;

use super::{
    law::Decision,
    reading::Evidence,
    signals::Signals,
    tuning::{MARK_MEMORY, RELIEF_EXPECTED, Seconds, UNTRACKED_MEMORY, WARNING_PAUSE},
    warning::Warning,
};
use crate::config::{Service, Shed};

#[derive(Default)]
pub struct Vigil {
    /// How long shedding has left a signal over its limit, nothing has been answered, latency
    /// has been over its limit without shedding, and the load has been beyond the gate's reach.
    lasted: [Seconds; 4],
    warnings: Vec<Warning>,
    /// The warnings that have held lately, and when they last did.
    announced: Vec<(Warning, Duration)>,
}

impl Vigil {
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
        is_refusing: bool,
    ) -> Vec<Warning> {
        let age = |at: Duration| now.saturating_sub(at).as_secs_f64();
        let is_recent = |at: Option<Duration>| at.is_some_and(|at| age(at) < MARK_MEMORY);
        let is_left_alone = !decision.is_engaged() && !is_refusing;
        let over = || signals.readings().iter().filter(|it| it.pressure() >= Some(1.0));
        let conditions = [
            decision.strained && !decision.draining && is_refusing && service.evict.is_empty(),
            is_left_alone && decision.stalled && decision.futility.is_none(),
            is_left_alone
                && !decision.stalled
                && over().any(|it| matches!(it.evidence, Evidence::Latency(..))),
            (decision.is_engaged() || over().any(|it| matches!(it.evidence, Evidence::Line(..))))
                && !decision.stalled
                && signals.traffic.is_mostly_ungated()
                && service.shed == Shed::Connections
                && service.evict.is_empty(),
        ];
        let traffic = &signals.traffic;
        for (lasted, holds) in self.lasted.iter_mut().zip(conditions) {
            *lasted = if holds { *lasted + traffic.elapsed } else { 0.0 };
        }
        let [unrelieved, stalled, out_of_reach, ungated] =
            self.lasted.map(|it| it > RELIEF_EXPECTED);
        let marks_missing = is_recent(traffic.unmarked_at) && !is_recent(traffic.marked_at);
        let holds = service.shed == Shed::Requests && service.actions[1..].contains(&Action::Drop);
        let of_note = [
            (holds && (signals.requests.are_streams || signals.requests.is_mostly_untimed()))
                .then_some(Warning::HeldChannels),
            signals.blindness(service).map(Warning::Blind),
            decision.futility.map(Warning::LetGo),
            signals
                .turns
                .untracked_at
                .filter(|at| age(*at) < UNTRACKED_MEMORY)
                .map(|_| Warning::Untracked),
            (ungated && decision.futility.is_none()).then_some(Warning::OpenConnections),
            stalled.then_some(Warning::Stalled),
            out_of_reach.then_some(Warning::LatencyOutOfReach),
        ];
        self.warnings =
            of_note.into_iter().flatten().chain(signals.stuck_listeners(service)).collect();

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
            (unrelieved && !ungated).then_some(Warning::Unrelieved),
            marks_missing.then_some(Warning::MarksMissing),
        ];
        self.warnings.extend(for_status_only.into_iter().flatten());
        news
    }
}
