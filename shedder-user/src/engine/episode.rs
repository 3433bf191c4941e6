//! Episodes of shedding: the many changes of one overload, summed up for the operator.

use std::{array::from_fn, fmt, time::Duration};

use shedder_common::Tier;

use super::{
    Cause, Doubt,
    measure::Ratio,
    tally::{Tallies, Tally, since},
    timeline::Timeline,
    tuning::{Seconds, Share},
};
use crate::{config::Rate, histogram::Histogram, text};

/// Shedding that resumes within this long belongs to the same incident.
pub const EPISODE_GAP: Duration = Duration::from_secs(10);
/// An incident's peak load is the mean over this long, so that one tick's burst is not it.
const PEAK_WINDOW: Seconds = 1.0;
/// A dry run's counts are no forecast if it was in doubt for this much of the time.
const DOUBTFUL_SHARE: Share = 0.25;

#[derive(Clone, Debug, PartialEq)]
pub struct Episode {
    pub began: Duration,
    /// Until it last shed.
    pub length: Duration,
    pub cause: Cause,
    pub dry_run: bool,
    pub doubt: Option<Doubt>,
    pub lowest_keep: Tier,
    pub peak: Rate,
    pub capacity: Option<Rate>,
    pub tallies: Tallies,
    pub responses: [Histogram; 4],
    pub timeline: Timeline,
}

impl fmt::Display for Episode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (seconds, peak) = (self.length.as_secs_f64(), text::rate(self.peak.0));
        let (did, refused) = if self.dry_run {
            ("would have shed", "would have refused")
        } else {
            ("shed", "refused")
        };
        write!(
            f,
            "admitting everything again; {did} for {seconds:.1}s, with up to {peak}/s offered"
        )?;
        if let Some(doubt) = self.doubt {
            return write!(f, "; {doubt}");
        }
        self.capacity.map_or(Ok(()), |it| write!(f, " to a capacity of {}/s", text::rate(it.0)))?;
        let by_tier = |count: fn(&Tally) -> u64| {
            text::list(
                Tier::ALL.map(|tier| format!("{tier} {}", count(&self.tallies[tier.index()]))),
            )
        };
        write!(f, "; served {}; {refused} {}", by_tier(|it| it.served), by_tier(|it| it.refused))
    }
}

/// What is in force on a tick that sheds.
pub(super) struct Shedding {
    pub keep: Tier,
    pub dry_run: bool,
    pub doubt: Option<Doubt>,
    pub cause: Cause,
    pub capacity: Option<Rate>,
}

pub(super) enum Turn {
    Began(Box<Episode>),
    Ended(Box<Episode>),
}

/// A service's totals so far.
#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub at: Duration,
    pub tallies: Tallies,
    pub responses: [Histogram; 4],
}

impl Totals {
    fn asked(&self) -> u64 {
        self.tallies.iter().map(|it| it.asked).sum()
    }
}

#[derive(Default)]
pub(super) struct Episodes {
    pub last: Option<Totals>,
    prelude: Timeline,
    /// With the totals from before it.
    open: Option<Box<(Episode, Totals)>>,
    /// When the offered load began to be counted, and its total then.
    window: (Duration, u64),
    /// The mean capacity over it.
    delivered: Ratio,
    /// The latest doubt in it, and for how long there was any.
    doubted: (Option<Doubt>, Seconds),
}

impl Episodes {
    pub fn open(&self) -> Option<&Episode> {
        self.open.as_ref().map(|open| &open.0)
    }

    pub fn step(&mut self, totals: Totals, shedding: Option<Shedding>) -> Option<Turn> {
        let before = self.last.replace(totals).unwrap_or(totals);
        let turn = match shedding {
            Some(shedding) => self.shed(&before, &totals, shedding),
            None => self.admit(&totals),
        };
        self.prelude.slide(totals.at, &totals.tallies);
        self.open.iter_mut().for_each(|open| open.0.timeline.grow(totals.at, &totals.tallies));
        turn
    }

    fn admit(&mut self, totals: &Totals) -> Option<Turn> {
        self.window = (totals.at, totals.asked());
        let (episode, first) = &mut **self.open.as_mut()?;
        // Its clients give up only later.
        for (tally, all) in episode.tallies.iter_mut().zip(since(&totals.tallies, &first.tallies)) {
            tally.unanswered = all.unanswered;
        }
        let is_over = totals.at > episode.began + episode.length + EPISODE_GAP;
        self.open.take_if(|_| is_over).map(|open| Turn::Ended(open.0.into()))
    }

    fn shed(&mut self, before: &Totals, totals: &Totals, shedding: Shedding) -> Option<Turn> {
        let Shedding { keep, dry_run, doubt, cause, capacity } = shedding;
        let is_new = self.open.is_none();
        let (episode, first) = &mut **self.open.get_or_insert_with(|| {
            self.window = (before.at, before.asked());
            (self.delivered, self.doubted) = Default::default();
            let episode = Episode {
                began: before.at,
                length: Duration::ZERO,
                cause,
                dry_run,
                doubt,
                lowest_keep: keep,
                peak: Rate(0.0),
                capacity,
                tallies: Default::default(),
                responses: Default::default(),
                timeline: self.prelude.clone(),
            };
            Box::new((episode, *before))
        });
        episode.length = totals.at.saturating_sub(episode.began);
        episode.tallies = since(&totals.tallies, &first.tallies);
        episode.responses =
            from_fn(|tier| totals.responses[tier].plus(&first.responses[tier], -1.0));
        episode.lowest_keep = episode.lowest_keep.min(keep);
        let tick = totals.at.saturating_sub(before.at).as_secs_f64();
        capacity.inspect(|Rate(rate)| self.delivered.add(rate * tick, tick, 0.0));
        self.doubted = (doubt.or(self.doubted.0), self.doubted.1 + doubt.map_or(0.0, |_| tick));
        episode.capacity = self.delivered.get().map(Rate);
        episode.dry_run &= dry_run;
        let is_doubtful = self.doubted.1 > DOUBTFUL_SHARE * episode.length.as_secs_f64();
        episode.doubt = self.doubted.0.filter(|_| episode.dry_run && is_doubtful);
        let seconds = totals.at.saturating_sub(self.window.0).as_secs_f64();
        let rate = totals.asked().saturating_sub(self.window.1) as f64 / seconds.max(PEAK_WINDOW);
        episode.peak = Rate(episode.peak.0.max(rate));
        if seconds >= PEAK_WINDOW {
            self.window = (totals.at, totals.asked());
        }
        is_new.then(|| Turn::Began(episode.clone().into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::Source,
        engine::{Authority, Observation, TICK, totals},
    };

    #[test]
    fn a_lull_belongs_to_its_episode_and_a_minute_does_not() {
        let (mut episodes, mut seen, mut ended) =
            (Episodes::default(), Observation::default(), Vec::new());
        let config = Source::default().parse("[[service]]\nname = 'a'\nports = [1]").unwrap();
        for at in (0..).map(|tick| tick * TICK).take_while(|at| at.as_secs() < 100) {
            let sheds = [5..10, 13..20, 80..82].iter().any(|spike| spike.contains(&at.as_secs()));
            seen.counters.tiers[0].admitted += 1;
            // Half of the refusals are of retransmissions.
            seen.counters.tiers[3].shed += 8 * u64::from(sheds);
            seen.counters.tiers[3].retries += 4 * u64::from(sheds);
            let shedding = sheds.then_some(Shedding {
                keep: Tier::P2,
                dry_run: false,
                doubt: None,
                cause: Cause {
                    authority: Authority::Law,
                    rule: None,
                    signal: None,
                    admitting: None,
                    usual_time: 0.0,
                },
                capacity: None,
            });
            let tallies = totals::so_far(&seen, &Default::default(), &config.services[0]);
            if let Some(Turn::Ended(episode)) =
                episodes.step(Totals { at, tallies, ..Totals::default() }, shedding)
            {
                ended.push((
                    episode.length.as_secs(),
                    episode.tallies[0].served,
                    episode.tallies[3].refused,
                    episode.peak.0.round() as u64,
                    episode.timeline.marks[0].0.as_secs(),
                ));
            }
        }
        let ticks = Duration::from_secs(1).div_duration_f64(TICK) as u64;
        assert_eq!(
            ended,
            [(15, 15 * ticks, 48 * ticks, 5 * ticks, 0), (2, 2 * ticks, 8 * ticks, 5 * ticks, 49)]
        );
    }
}
