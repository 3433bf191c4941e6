//! What became of a tier's connections or requests, as its clients would count them.

use std::array::from_fn;

use shedder_common::counters::TierCounters;

use super::{Observation, measure::InFlight, tuning::Seconds};
use crate::config::Shed;

/// The last three are of the timed requests.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    /// First tries.
    pub asked: u64,
    /// Admitted, at any try.
    pub served: u64,
    /// Refused at the first try. In a dry run, those that would have been.
    pub refused: u64,
    pub unanswered: f64,
    pub answers: f64,
    pub answer_seconds: Seconds,
}

pub type Tallies = [Tally; 4];

fn refused_at_first(it: &TierCounters) -> u64 {
    (it.shed + it.would_shed).saturating_sub(it.retries.saturating_sub(it.retries_admitted))
}

pub(super) fn so_far(seen: &Observation, requests: &InFlight, unit: Shed) -> Tallies {
    from_fn(|tier| {
        let attempts = &seen.counters.tiers[tier];
        let to_proxy = seen.proxy_connections.map(|it| it[tier]).unwrap_or_default();
        let turns = seen.turns.map(|it| it.tiers[tier]);
        let exempt = if tier == 0 { seen.counters.exempt } else { 0 };
        let first = turns.filter(|_| unit == Shed::Requests).map(|it| it.first);
        // A connection that only a dry run let in has its first request too.
        let first = first.map(|count| count.saturating_sub(attempts.would_shed));
        let turns = turns.unwrap_or_default();
        let served = first.unwrap_or(attempts.admitted + exempt) + turns.admitted;
        let refused = refused_at_first(attempts)
            + refused_at_first(&to_proxy)
            + turns.shed
            + turns.would_shed;
        let served_later = attempts.retries_admitted + turns.again.saturating_sub(turns.shed_again);
        Tally {
            asked: (served + refused).saturating_sub(served_later),
            served,
            refused,
            unanswered: requests.unanswered[tier],
            answers: requests.responses[tier].total(),
            answer_seconds: requests.responses[tier].seconds,
        }
    })
}

pub fn since(later: &Tallies, earlier: &Tallies) -> Tallies {
    from_fn(|tier| {
        let (later, earlier) = (later[tier], earlier[tier]);
        Tally {
            asked: later.asked.saturating_sub(earlier.asked),
            served: later.served.saturating_sub(earlier.served),
            refused: later.refused.saturating_sub(earlier.refused),
            unanswered: later.unanswered - earlier.unanswered,
            answers: later.answers - earlier.answers,
            answer_seconds: later.answer_seconds - earlier.answer_seconds,
        }
    })
}
