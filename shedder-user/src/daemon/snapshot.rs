//! A service's part of the status, with the warnings that follow from it.

use std::time::Duration;

use shedder_common::{Tier, classify::Marking, counters::ServiceCounters};

use super::service::ServiceState;
use crate::{
    signals::{NOT_YET, site::Site},
    status::{
        self, Health, Marks, OverrideStatus, Replies, ServiceStatus, SignalStatus, TierStatus,
    },
};

/// How long shedding may leave a signal over its limit before that is worth a warning.
const RELIEF_EXPECTED: Duration = Duration::from_secs(3);
/// How long a mark, or the lack of one, is remembered.
const MARK_MEMORY: Duration = Duration::from_mins(10);

pub fn service(now: Duration, state: &ServiceState, counters: &ServiceCounters) -> ServiceStatus {
    let ServiceState { config, decision, closed, .. } = state;
    let signals =
        config.signals.iter().zip(&state.readings).map(|(signal, reading)| SignalStatus {
            name: signal.kind.to_string(),
            value: reading.value.as_ref().ok().copied(),
            limit: signal.limit,
            unit: signal.kind.unit(),
            state: if reading.value.is_ok() { Health::Ok } else { Health::Unknown },
            reason: reading.value.as_ref().err().cloned(),
        });
    let tiers = Tier::ALL.into_iter().zip(counters.tiers).map(|(tier, counts)| TierStatus {
        tier,
        admitted: counts.admitted,
        shed: counts.shed,
        would_shed: counts.would_shed,
        retries: counts.retries,
        retries_admitted: counts.retries_admitted,
        evicted: closed.evicted[tier.index()],
        would_evict: closed.would_evict[tier.index()],
    });
    let mut status = ServiceStatus {
        name: config.name.clone(),
        ports: config.ports.iter().map(ToString::to_string).collect(),
        law: config.law.to_string(),
        shedding: state.stance.shedding,
        keep_tier: state.stance.keep as u8,
        since: status::timestamp(state.since),
        dry_run: config.dry_run,
        overridden: state.overridden.map(|overridden| OverrideStatus {
            keep_tier: overridden.keep as u8,
            until: status::timestamp(overridden.until.shown),
            remaining_seconds: overridden.until.at.saturating_sub(now).as_secs_f64(),
        }),
        pressure: decision.pressure,
        deciding_signal: decision.deciding.map(|at| config.signals[at].kind.to_string()),
        admit_rate: decision.rate.map(|rate| rate.0),
        capacity: decision.capacity.map(|rate| rate.0),
        p0_overload: decision.p0_overload,
        scope: state.sensor.site().map(Site::describe),
        signals: signals.collect(),
        tiers: tiers.collect(),
        exempt: counters.exempt,
        marks: Marks {
            trusted: counters.markings[Marking::Trusted as usize],
            missing: counters.markings[Marking::Missing as usize],
            ignored: counters.markings[Marking::Ignored as usize],
        },
        replies: Replies {
            reset: counters.resets,
            http_503: counters.responses_503,
            dropped: counters.replies_dropped,
            failed: counters.replies_failed,
        },
        most_shed: state.shed_sources.top(),
        decisions: state.events.iter().cloned().collect(),
        warnings: Vec::new(),
    };
    status.warnings = warnings(now, state, &status);
    status
}

fn warnings(now: Duration, state: &ServiceState, status: &ServiceStatus) -> Vec<String> {
    let unknown = |signal: &SignalStatus| {
        let why = signal.reason.as_ref().filter(|why| *why != NOT_YET)?;
        Some(format!("signal {} is unknown: {why}", signal.name))
    };
    let mut warnings: Vec<_> = status.signals.iter().filter_map(unknown).collect();
    let is_blind = warnings.len() == status.signals.len();
    let is_recent = |at: Option<Duration>| at.is_some_and(|at| now - at < MARK_MEMORY);
    let is_unrelieved = state.unrelieved_since.is_some_and(|since| now - since > RELIEF_EXPECTED);
    let conditions = [
        (is_blind, "every signal is unknown, so everything is admitted"),
        (
            status.p0_overload,
            "P0 alone is more than the service can take, and P0 is never shed; add capacity or a quota",
        ),
        (
            is_unrelieved && state.config.evict.is_empty(),
            "shedding is not lowering pressure; if the load comes over connections that are already open, set `evict`",
        ),
        (
            is_recent(state.unmarked_at) && !is_recent(state.marked_at),
            "sources are trusted but nothing from them arrives marked; something on the path may be clearing DSCP",
        ),
    ];
    warnings.extend(
        conditions.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.to_owned()),
    );
    warnings.extend(state.closed.failure.clone());
    warnings
}
