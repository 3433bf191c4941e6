//! What the engine is told of a service whose proxy asks about each request.
//!
//! A request that the proxy hands on is to the backend what a new connection is to any other server,
//! so it is reported as one. The proxy's own connections are no load, and its refusals no answers.

use std::collections::BTreeSet;

use shedder_common::counters::{ServiceCounters, TierCounters, TierTurns};

use crate::{
    config::Service,
    engine::{
        Observation,
        request::{RequestEvent, RequestKind},
    },
};

pub fn as_connections(mut seen: Observation, service: &Service) -> Observation {
    let attempts = |TierTurns { admitted, shed, would_shed, .. }| {
        let passed = admitted + would_shed;
        TierCounters {
            admitted,
            shed,
            would_shed,
            watched: passed,
            completed: passed,
            ..TierCounters::default()
        }
    };
    seen.proxy_connections = Some(seen.counters.tiers);
    let tiers = seen.turns.take().unwrap_or_default().tiers.map(attempts);
    seen.counters = ServiceCounters { tiers, ..ServiceCounters::default() };
    let is_observed = |spec| service.observe_ports.iter().any(|it| it.overlap(spec).is_some());
    if service.ports.iter().any(is_observed) {
        seen.requests.iter_mut().flatten().for_each(|it| forget_refusals(&mut it.events));
    }
    for event in seen.requests.iter_mut().flatten().flat_map(|requests| &mut requests.events) {
        if let RequestKind::Asked { first, observed, .. } = &mut event.kind {
            (*first, *observed) = (true, false);
        }
    }
    seen
}

/// A server that asks for itself is timed where it refuses, and what it refuses was never in its queue.
fn forget_refusals(events: &mut Vec<RequestEvent>) {
    let ids = |is_wanted: fn(&RequestKind) -> bool| -> BTreeSet<_> {
        events.iter().filter(|it| is_wanted(&it.kind)).map(|it| it.id).collect()
    };
    let unheard_of = &ids(|kind| *kind == RequestKind::Failed)
        & &ids(|kind| matches!(kind, RequestKind::Asked { .. }));
    events.retain(|event| !unheard_of.contains(&event.id));
    for event in events.iter_mut().filter(|it| it.kind == RequestKind::Failed) {
        event.kind = RequestKind::Forgotten;
    }
}
