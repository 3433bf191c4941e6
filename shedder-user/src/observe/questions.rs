//! What the engine is told of a service whose proxy asks about each request.
//!
//! A request that the proxy hands on is to the backend what a new connection is to any other server,
//! so it is reported as one. The proxy's own connections are no load, and its refusals no answers.

use shedder_common::counters::{ServiceCounters, TierCounters, TierTurns};

use crate::engine::{Observation, request::RequestKind};

pub fn as_connections(mut seen: Observation) -> Observation {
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
    let connections = seen.counters.tiers.iter().map(|tier| tier.admitted + tier.would_shed);
    seen.proxy_connections = Some(connections.sum());
    let tiers = seen.turns.take().unwrap_or_default().tiers.map(attempts);
    seen.counters = ServiceCounters { tiers, ..ServiceCounters::default() };
    for event in seen.requests.iter_mut().flatten().flat_map(|requests| &mut requests.events) {
        if let RequestKind::Asked { first, observed, .. } = &mut event.kind {
            (*first, *observed) = (true, false);
        }
    }
    seen
}
