//! Episodes of shedding: the many changes of one overload, summed up for the operator.

use std::{array::from_fn, fmt, time::Duration};

use shedder_common::Tier;

use super::{Cause, Observation, tuning::Seconds};
use crate::{
    config::{Rate, Shed},
    text,
};

/// Shedding that resumes within this long belongs to the same incident.
const EPISODE_GAP: Seconds = 10.0;
/// An incident's peak load is the mean over this long, so that one tick's burst is not it.
const PEAK_WINDOW: Seconds = 1.0;

/// Connections or requests by tier. A retransmission is not refused a second time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub served: [u64; 4],
    pub refused: [u64; 4],
}

impl Tally {
    fn so_far(Observation { counters, turns, .. }: &Observation, unit: Shed) -> Self {
        let turns = |tier: usize| turns.map(|turns| turns.tiers[tier]);
        let served = |tier: usize| {
            let exempt = if tier == 0 { counters.exempt } else { 0 };
            let first = turns(tier).filter(|_| unit == Shed::Requests).map(|it| it.first);
            first.unwrap_or(counters.tiers[tier].admitted + exempt)
                + turns(tier).map_or(0, |it| it.admitted)
        };
        let refused = |tier: usize| {
            let it = counters.tiers[tier];
            let again = it.retries.saturating_sub(it.retries_admitted);
            (it.shed + it.would_shed).saturating_sub(again)
                + turns(tier).map_or(0, |it| it.shed + it.would_shed)
        };
        Self { served: from_fn(served), refused: from_fn(refused) }
    }

    fn since(self, earlier: Self) -> Self {
        Self {
            served: from_fn(|tier| self.served[tier].saturating_sub(earlier.served[tier])),
            refused: from_fn(|tier| self.refused[tier].saturating_sub(earlier.refused[tier])),
        }
    }

    fn offered(self) -> u64 {
        self.served.iter().chain(&self.refused).sum()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Episode {
    pub began: Duration,
    /// Until it last shed.
    pub length: Duration,
    pub cause: Cause,
    pub dry_run: bool,
    pub lowest_keep: Tier,
    pub peak: Rate,
    pub capacity: Option<Rate>,
    pub tally: Tally,
}

impl fmt::Display for Episode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (seconds, peak) = (self.length.as_secs_f64(), self.peak.0);
        let (did, refused) = if self.dry_run {
            ("would have shed", "would have refused")
        } else {
            ("shed", "refused")
        };
        write!(
            f,
            "admitting everything again; {did} for {seconds:.1}s, with up to {peak:.0}/s offered"
        )?;
        self.capacity.map_or(Ok(()), |rate| write!(f, " to a capacity of {:.0}/s", rate.0))?;
        let by_tier = |counts: [u64; 4]| {
            text::list(Tier::ALL.map(|tier| format!("{tier} {}", counts[tier.index()])))
        };
        write!(
            f,
            "; served {}; {refused} {}",
            by_tier(self.tally.served),
            by_tier(self.tally.refused)
        )
    }
}

/// What is in force on a tick that sheds.
pub(super) struct Shedding {
    pub keep: Tier,
    pub dry_run: bool,
    pub cause: Cause,
    pub capacity: Option<Rate>,
}

pub(super) enum Turn {
    Began(Episode),
    Ended(Episode),
}

#[derive(Default)]
pub(super) struct IncidentLog {
    last: Option<(Duration, Tally)>,
    /// With the totals from before it.
    open: Option<(Episode, Tally)>,
    /// When the offered load began to be counted, and its total then.
    window: (Duration, u64),
}

impl IncidentLog {
    pub fn open(&self) -> Option<&Episode> {
        self.open.as_ref().map(|open| &open.0)
    }

    pub fn step(
        &mut self,
        now: Duration,
        (observation, unit): (&Observation, Shed),
        shedding: Option<Shedding>,
    ) -> Option<Turn> {
        let totals = Tally::so_far(observation, unit);
        let (then, before) = self.last.replace((now, totals)).unwrap_or((now, totals));
        let Some(Shedding { keep, dry_run, cause, capacity }) = shedding else {
            self.window = (now, totals.offered());
            let is_over =
                |it: &Episode| now.saturating_sub(it.began + it.length).as_secs_f64() > EPISODE_GAP;
            return self.open.take_if(|open| is_over(&open.0)).map(|open| Turn::Ended(open.0));
        };
        let is_new = self.open.is_none();
        let (episode, first) = self.open.get_or_insert_with(|| {
            self.window = (then, before.offered());
            let (length, peak, tally) = (Duration::ZERO, Rate(0.0), Tally::default());
            (
                Episode {
                    began: then,
                    length,
                    cause,
                    dry_run,
                    lowest_keep: keep,
                    peak,
                    capacity,
                    tally,
                },
                before,
            )
        });
        (episode.length, episode.tally) = (now.saturating_sub(episode.began), totals.since(*first));
        (episode.lowest_keep, episode.capacity) =
            (episode.lowest_keep.min(keep), capacity.or(episode.capacity));
        episode.dry_run &= dry_run;
        let seconds = now.saturating_sub(self.window.0).as_secs_f64();
        let rate = totals.offered().saturating_sub(self.window.1) as f64 / seconds.max(PEAK_WINDOW);
        episode.peak = Rate(episode.peak.0.max(rate));
        if seconds >= PEAK_WINDOW {
            self.window = (now, totals.offered());
        }
        is_new.then(|| Turn::Began(episode.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::{Authority, TICK};

    #[test]
    fn a_lull_belongs_to_its_episode_and_a_minute_does_not() {
        let (mut incidents, mut seen, mut ended) =
            (IncidentLog::default(), Observation::default(), Vec::new());
        for now in (0..).map(|tick| tick * TICK).take_while(|now| now.as_secs() < 100) {
            let sheds = [5..10, 13..20, 80..82].iter().any(|spike| spike.contains(&now.as_secs()));
            seen.counters.tiers[0].admitted += 1;
            // Half of the refusals are of retransmissions.
            seen.counters.tiers[3].shed += 8 * u64::from(sheds);
            seen.counters.tiers[3].retries += 4 * u64::from(sheds);
            let cause =
                Cause { authority: Authority::Law, rule: None, signal: None, admitting: None };
            let shedding =
                sheds.then_some(Shedding { keep: Tier::P2, dry_run: false, cause, capacity: None });
            if let Some(Turn::Ended(episode)) =
                incidents.step(now, (&seen, Shed::Connections), shedding)
            {
                ended.push((
                    episode.length.as_secs(),
                    episode.tally.served[0],
                    episode.tally.refused[3],
                    episode.peak.0.round() as u64,
                ));
            }
        }
        let ticks = Duration::from_secs(1).div_duration_f64(TICK) as u64;
        assert_eq!(
            ended,
            [(15, 15 * ticks, 48 * ticks, 5 * ticks), (2, 2 * ticks, 8 * ticks, 5 * ticks)]
        );
    }
}
