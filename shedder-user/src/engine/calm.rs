//! Telling when nothing is afoot, so that the daemon need seldom look.

use super::{Known, Observation, law::Decision, measure::Backlog, signals::Signals, tuning::*};
use crate::config::{Service, SignalKind};

pub(super) fn is_astir(
    service: &Service,
    (observation, signals): (&Observation, &Signals),
    decision: &Decision,
) -> bool {
    let (requests, demand) = (&signals.requests, &signals.demand);
    // Only a timed request can ring the kernel's alarm.
    let has_alarm = requests.state().is_ok()
        && service.decide.is_none()
        && service.ports.iter().all(|spec| spec.is_tcp());
    let has_rung = observation.requests.iter().flatten().any(|it| it.is_alarming);
    let is_queue = |it: &Backlog| {
        let harmless = it.throughput() * requests.max_wait() * CALM_SHARE;
        let most = it.room.map_or(harmless, |room| harmless.min(ROOM_SHARE * room));
        it.queued() >= most.max(FEW * it.request_weight)
    };
    !has_alarm
        // The ceiling is learnt soonest from many short ticks.
        || requests.visibility.seen_for().is_some_and(|seconds| seconds < EVIDENCE_WINDOW)
        || has_rung
        || decision.is_engaged()
        || decision.is_alert
        || decision.is_provisional
        || demand.refused > 0
        || requests.is_starving()
        || is_queue(&requests.backlog)
        || is_queue(&signals.unread)
}

/// Whether a value that is reported for an `app` signal cannot wait.
pub(super) fn is_telling(service: &Service, name: &str, value: &Known<f64>) -> bool {
    service.signals.iter().any(|signal| {
        matches!(&signal.kind, SignalKind::App(it) if it == name)
            && value.as_ref().is_ok_and(|value| *value >= signal.limit)
    })
}
