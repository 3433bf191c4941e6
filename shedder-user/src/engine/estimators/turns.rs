//! The turns that the gate judged, and the requests on open connections that it did not.

use std::time::Duration;

use shedder_common::counters::{TurnCounters, zip_words};

use super::{average::fade, traffic::Timed};
use crate::engine::tuning::*;

#[derive(Default)]
pub struct Turns {
    /// The last totals, and when they were read.
    counted: Option<(Duration, TurnCounters)>,
    /// For each tier, fading sums of the requests timed on open connections, and of the turns let in.
    sums: [[Requests; 2]; 4],
    pub untracked_at: Option<Duration>,
}

impl Turns {
    /// Moves what the gate has counted out of the timed requests, which are only a sample.
    pub fn account(&mut self, now: Duration, totals: Option<TurnCounters>, timed: Timed) -> Timed {
        let earlier = std::mem::replace(&mut self.counted, totals.map(|totals| (now, totals)));
        let Some(((then, earlier), totals)) = earlier.zip(totals) else { return timed };
        let growth = zip_words(totals, &earlier, u64::saturating_sub);
        self.untracked_at = (growth.untracked > 0).then_some(now).or(self.untracked_at);
        let kept = 1.0 - fade(now.saturating_sub(then).as_secs_f64(), MIX_MEMORY);
        let mut later = timed.later;
        for ((sums, turns), later) in self.sums.iter_mut().zip(growth.tiers).zip(&mut later) {
            let passed = (turns.admitted + turns.would_shed) as f64;
            *sums = [sums[0] * kept + *later, sums[1] * kept + passed];
            let unjudged = sums[0] - sums[1];
            let is_telling = unjudged > UNJUDGED_SHARE * sums[0] + STEADY_SAMPLE;
            *later *= if is_telling { unjudged / sums[0] } else { 0.0 };
        }
        Timed { later, turns: growth.tiers, ..timed }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::TICK;

    #[test]
    fn only_requests_that_the_gate_did_not_count_are_beyond_its_reach() {
        let (mut turns, mut totals) = (Turns::default(), TurnCounters::default());
        let mut timed = Timed::default();
        for tick in 0..100 {
            for (tier, judged) in totals.tiers.iter_mut().zip([10, 9, 5, 0]) {
                tier.admitted += judged;
            }
            let seen = Timed { later: [10.0; 4], ..Timed::default() };
            timed = turns.account(TICK * tick, Some(totals), seen);
        }
        assert_eq!(timed.later.map(f64::round), [0.0, 0.0, 5.0, 10.0]);
        assert_eq!(timed.turns.map(|tier| tier.admitted), [10, 9, 5, 0]);
    }
}
