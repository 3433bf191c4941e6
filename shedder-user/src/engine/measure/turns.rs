//! The turns that the gate judged, and the requests on open connections that it did not.

use std::time::Duration;

use shedder_common::counters::{TurnCounters, zip_words};

use super::{average::Ratio, demand::OnOpen};
use crate::engine::tuning::{HORIZON, Requests, SIGMAS, Seconds};

#[derive(Default)]
pub struct Turns {
    /// The last totals.
    counted: Option<TurnCounters>,
    /// For each tier, the turns let in over the requests timed on open connections.
    judged: [Ratio; 4],
    pub untracked_at: Option<Duration>,
}

impl Turns {
    /// Takes what the gate has counted out of the `timed` requests, which are only a sample.
    pub fn account(
        &mut self,
        (now, elapsed): (Duration, Seconds),
        totals: Option<TurnCounters>,
        (timed, request_weight): ([Requests; 4], f64),
    ) -> OnOpen {
        let earlier = std::mem::replace(&mut self.counted, totals);
        let growth =
            totals.zip(earlier).map(|(new, old)| zip_words(new, &old, u64::saturating_sub));
        let TurnCounters { tiers: turns, untracked } = growth.unwrap_or_default();
        self.untracked_at = (untracked > 0).then_some(now).or(self.untracked_at);
        let ungated = std::array::from_fn(|tier| {
            let (judged, passed) =
                (&mut self.judged[tier], turns[tier].admitted + turns[tier].would_shed);
            judged.add(passed as f64, timed[tier], elapsed / HORIZON);
            let chance = SIGMAS * (judged.above * (request_weight - 1.0)).sqrt();
            if judged.below - judged.above > chance {
                (timed[tier] - passed as f64).max(0.0)
            } else {
                0.0
            }
        });
        OnOpen { ungated, turns }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::TICK;

    #[test]
    fn only_requests_that_the_gate_did_not_count_are_beyond_its_reach() {
        let (mut turns, mut totals) = (Turns::default(), TurnCounters::default());
        let mut on_open = OnOpen::default();
        for tick in 0..100 {
            for (tier, judged) in totals.tiers.iter_mut().zip([10, 9, 5, 0]) {
                tier.admitted += judged;
            }
            on_open = turns.account((TICK * tick, 0.02), Some(totals), ([10.0; 4], 2.0));
        }
        assert_eq!(on_open.ungated, [0.0, 0.0, 5.0, 10.0]);
        assert_eq!(on_open.turns.map(|tier| tier.admitted), [10, 9, 5, 0]);
    }
}
