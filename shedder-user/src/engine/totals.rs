//! Tallies from the kernel's counters and the timed requests.

use std::array::from_fn;

use shedder_common::counters::TierCounters;

use super::{
    Observation,
    measure::InFlight,
    tally::{Tallies, Tally},
};
use crate::config::{Service, Shed};

fn refused_at_first(it: &TierCounters) -> u64 {
    (it.shed + it.would_shed).saturating_sub(it.retries.saturating_sub(it.retries_admitted))
}

pub(super) fn so_far(seen: &Observation, requests: &InFlight, service: &Service) -> Tallies {
    from_fn(|tier| {
        let attempts = &seen.counters.tiers[tier];
        let to_proxy = seen.proxy_connections.map(|it| it[tier]).unwrap_or_default();
        let exempt = if tier == 0 { seen.counters.exempt } else { 0 };
        let turns = seen.turns.map(|it| it.tiers[tier]).unwrap_or_default();
        let (connections, on_open) = match service.shed {
            _ if service.decide.is_some() => (attempts.admitted, 0),
            Shed::Connections => (attempts.admitted + exempt, 0),
            // The gate counts requests only while it holds some, but they are always timed.
            Shed::Auto => (
                attempts.admitted + exempt,
                (requests.on_open[tier] as u64).saturating_sub(turns.would_shed),
            ),
            // A connection that only a dry run let in has its first request too.
            Shed::Requests => (turns.first.saturating_sub(attempts.would_shed), turns.admitted),
        };
        let served = connections + on_open;
        let refused = refused_at_first(attempts)
            + refused_at_first(&to_proxy)
            + turns.shed
            + turns.would_shed;
        let served_later = attempts.retries_admitted + turns.again.saturating_sub(turns.shed_again);
        Tally {
            asked: (served + refused).saturating_sub(served_later),
            served,
            on_open,
            refused,
            unanswered: requests.unanswered[tier],
            answers: requests.responses[tier].total(),
            answer_seconds: requests.responses[tier].seconds,
        }
    })
}
