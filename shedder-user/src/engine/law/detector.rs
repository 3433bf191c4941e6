//! Telling an overload from what looks like one.
//!
//! A backlog alone proves nothing: a stall, a slow upstream and chance all make one. It is overload
//! when more is asked than the service delivers *while it works steadily*. A stalled service
//! delivers nothing, and one that only got slower catches up.

use super::{
    history::{History, Totals, Window},
    strain::Strain,
    throughput::Throughput,
};
use crate::engine::{TICK, estimators::Traffic, tuning::*};

/// The time since the backlog began to stand.
#[derive(Clone, Copy, Debug)]
struct Episode {
    seconds: Seconds,
    /// How long before that its oldest part arrived.
    lead: Seconds,
    /// What the service had shown it can do until then, in all and through the backlog.
    proven: PerSecond,
    proven_in_line: PerSecond,
    /// The time since the service last stalled, if the backlog may be left from that.
    since_stall: Option<Seconds>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Detector {
    pub history: History,
    /// Of all the work, and of that which passes through the backlog.
    pub in_all: Throughput,
    pub in_line: Throughput,
    episode: Option<Episode>,
    /// The time since anything in the backlog was served.
    pub silence: Seconds,
    /// The time since the timed requests showed a stall, if that is short.
    since_stall: Option<Seconds>,
    /// Work that the backlog showed before the counters did, which are read first.
    uncounted: f64,
}

impl Detector {
    /// `growth` is the change in the backlog's length.
    pub fn observe(&mut self, traffic: &Traffic, strain: &Strain, growth: f64) {
        let (seconds, work) = (traffic.elapsed, traffic.work);
        let progress = strain.progress.unwrap_or_default();
        let departed = work.arrived + work.later - growth - progress.failed;
        // When the counters catch up, it looks as if that work had come and been served.
        let truly_departed = (departed - self.uncounted).max(0.0);
        self.uncounted = (self.uncounted - departed).clamp(0.0, strain.backlog.len.max(0.0));
        let served = strain.progress.map_or(truly_departed, |progress| progress.served_late);
        let bypassed = (work.arrived + work.later) * (1.0 - strain.share());
        self.history.add(Totals {
            seconds,
            asked: work.asked,
            variance: work.variance,
            departed,
            bypassed,
            served,
            abandoned: progress.abandoned,
            failed: progress.failed,
            waited: strain.backlog.len * seconds,
            aged: strain.wait * seconds,
        });
        let is_silent = strain.is_standing && strain.progress.map_or(served, |it| it.served) < 0.5;
        self.silence = if is_silent { self.silence + seconds } else { 0.0 };

        let since_stall = self.since_stall.map(|since| since + seconds).filter(|it| *it < PATIENCE);
        self.since_stall = if traffic.timed.is_stalled { Some(0.0) } else { since_stall };
        let begun = self.begin(strain.wait);
        self.episode = strain.is_standing.then(|| {
            let episode = self.episode.unwrap_or(begun);
            let since_stall = episode.since_stall.map(|since| since + seconds);
            let since_stall = if self.is_stalled(traffic) { Some(0.0) } else { since_stall };
            Episode { seconds: episode.seconds + seconds, since_stall, ..episode }
        });
        self.in_all.add(departed, traffic);
        self.in_line.add(departed - bypassed, traffic);
    }

    fn begin(&self, lead: Seconds) -> Episode {
        let (proven, proven_in_line) = (self.in_all.proven, self.in_line.proven);
        Episode { seconds: 0.0, lead, proven, proven_in_line, since_stall: self.since_stall }
    }

    pub fn is_stalled(&self, traffic: &Traffic) -> bool {
        self.silence > STALL.max(STALL_RESPONSES * traffic.timed.response_time)
    }

    /// Whether a backlog that no stall left is deep enough to lose clients, and is not new.
    pub fn has_long_stood(&self, strain: &Strain) -> bool {
        let is_old = |it: Episode| it.since_stall.is_none() && it.seconds >= STANDING_PATIENCE;
        strain.wait >= HARMFUL_WAIT && self.episode.is_some_and(is_old)
    }

    /// Discards the evidence so far.
    pub fn start_over(&mut self) {
        self.episode =
            self.episode.map(|it| Episode { since_stall: it.since_stall, ..self.begin(0.0) });
    }

    /// The throughput through the backlog, if the service is overloaded. Unless `heeds_standing`, only growth counts.
    pub fn overload(
        &self,
        traffic: &Traffic,
        strain: &Strain,
        heeds_standing: bool,
    ) -> Option<PerSecond> {
        let case = Case { traffic, strain, episode: self.episode?, proven: self.in_all.proven };
        let tick = self.history.last_tick();
        if strain.backlog.is_nearly_full() && case.is_spike(&tick) && tick.served > 0.0 {
            return Some(case.episode.proven_in_line.max(self.in_line.rate()));
        }
        let tick = traffic.elapsed.min(2.0 * TICK.as_secs_f64());
        let mut windows = self.history.windows(case.episode.seconds + case.episode.lead + tick);
        windows.find_map(|window| {
            if case.is_surge(&window) {
                return Some(case.episode.proven_in_line.max(self.in_line.rate()));
            }
            let is_overload = case.is_slow_growth(&window)
                || heeds_standing && (case.is_standing(&window) || case.is_collapse(&window));
            is_overload.then(|| window.whole.throughput().max(0.0))
        })
    }
}

/// The tests, each on one window.
struct Case<'a> {
    traffic: &'a Traffic,
    strain: &'a Strain,
    episode: Episode,
    /// With what the service has delivered during the episode.
    proven: PerSecond,
}

impl Case<'_> {
    /// The requests that one observed departure stands for.
    fn weight(&self) -> f64 {
        self.strain.progress.map_or(1.0, |progress| progress.weight)
    }

    /// The size of the pieces that the backlog is seen in.
    fn grain(&self) -> f64 {
        self.traffic.grain() * self.weight()
    }

    /// The length that chance hardly ever gives a queue at nine tenths of its capacity.
    fn telling_len(&self) -> f64 {
        TELLING_BACKLOG * (1.0 + self.traffic.timed.unevenness) * self.grain()
    }

    fn exceeds_proven(&self, totals: &Totals, times: Times) -> bool {
        let is_from_start = self.episode.seconds < totals.seconds + PATIENCE;
        let proven = totals.seconds * if is_from_start { self.episode.proven } else { self.proven };
        totals.asked >= times * proven
            && totals.asked - proven > SURGE_SIGMAS * totals.variance.sqrt()
    }

    fn is_spike(&self, totals: &Totals) -> bool {
        self.episode.proven > 0.0
            && self.exceeds_proven(totals, SPIKE)
            && totals.asked > SPIKE * totals.departed
    }

    /// Whether more was asked than delivered, beyond chance and in both halves.
    fn grows(&self, Window { whole, halves }: &Window) -> bool {
        let spread = self.traffic.timed.unevenness * self.traffic.grain() * whole.departed.max(0.0);
        let chance = SURGE_SIGMAS * (whole.variance + spread).sqrt();
        let least = chance.max(SURGE_SIGMAS.powi(2) * self.grain());
        // What a stall leaves stands for long, and chance has many tries at lengthening it.
        let telling =
            self.telling_len() * if self.episode.since_stall.is_some() { 2.0 } else { 1.0 };
        // With workers to spare, departures echo earlier arrivals and are as random as those.
        let echo =
            SURGE_SIGMAS * (2.0 * halves[0].mean_len().min(whole.departed) * self.grain()).sqrt();
        whole.excess() >= least.min(telling).max(echo)
            && halves.iter().all(|it| it.excess() >= HALF_SHARE * whole.excess())
    }

    /// Whether the service worked throughout, and at one rate.
    fn is_steady(&self, Window { whole, halves }: &Window) -> bool {
        let [early, late] = halves.map(|half| half.served / half.seconds * whole.seconds / 2.0);
        let chance = STEADY_SIGMAS * (whole.served.max(0.0) * self.grain()).sqrt();
        let least = STEADY_SAMPLE * self.weight() * self.traffic.mean_cost();
        whole.served >= least
            && early.min(late) >= least / 4.0
            && (early - late).abs() <= chance.max(STEADY_SHARE * whole.served)
    }

    /// Whether the backlog would take `seconds` to work off at `rate`.
    fn is_deep(&self, rate: PerSecond, seconds: Seconds) -> bool {
        let usual = self.strain.progress.map_or(0.0, |it| it.usual_time);
        self.strain.backlog.len >= rate * (usual + seconds)
            || self.strain.wait - usual >= seconds
            || self.strain.backlog.is_nearly_full()
    }

    /// Whether a queue has stalled and not moved on. One reading that is off by a few looks like
    /// work done, but only in one half.
    fn stands_still(&self, Window { halves, .. }: &Window) -> bool {
        self.strain.backlog.counted
            && self.strain.progress.is_none()
            && self.episode.since_stall.is_some()
            && halves.iter().any(|half| half.served < 0.5)
    }

    /// More is asked than ever before, and the service works flat out or is drowning.
    fn is_surge(&self, window: &Window) -> bool {
        let Window { whole, halves } = window;
        let missing =
            self.strain.progress.map_or(self.episode.proven * self.strain.wait, |it| it.missing);
        let late = (missing + whole.served.max(0.0) / self.traffic.mean_cost()) / self.weight();
        let is_drowning = |(times, answers): (Times, Requests)| {
            late >= answers
                && halves.iter().all(|half| half.asked - half.bypassed > times * half.passed())
                && self.exceeds_proven(whole, times)
        };
        let spikes = [(SPIKE, MISSING_ANSWERS), (STEEP_SPIKE, MISSING_ANSWERS / 2.0)];
        self.exceeds_proven(whole, SURGE)
            && self.grows(window)
            && self.is_deep(self.episode.proven_in_line.max(whole.throughput()), SURGE_WAIT)
            && (spikes.into_iter().any(is_drowning) && !self.stands_still(window)
                || self.is_steady(window) && self.builds(window))
    }

    fn lasted(&self, window: &Window, seconds: Seconds) -> bool {
        let least = seconds.max(PATIENCE_RESPONSES * self.traffic.timed.response_time);
        (least..=self.episode.since_stall.unwrap_or(f64::MAX).min(self.episode.seconds))
            .contains(&window.whole.seconds)
    }

    /// No more is asked than before, but the service has been delivering less.
    fn is_slow_growth(&self, window: &Window) -> bool {
        let (whole, is_long) = (window.whole, self.lasted(window, LONG_PATIENCE));
        // Where most requests are overtaken, the line's length is largely chance.
        let is_in_turn = whole.served >= PROMPT_SHARE * whole.passed();
        self.lasted(window, PATIENCE)
            && (is_long
                || is_in_turn && whole.passed() * COLLAPSE_RATIO > whole.asked - whole.bypassed)
            && whole.served >= 2.0 * STEADY_SAMPLE * self.weight()
            && self.grows(window)
            && self.builds(window)
            && self.is_steady(window)
            && self.is_deep(whole.throughput(), if is_long { SURGE_WAIT } else { HARMFUL_WAIT })
    }

    /// Whether the excess shows as a longer backlog and a longer wait, or has nowhere to stay.
    fn builds(&self, Window { whole, halves: [early, late] }: &Window) -> bool {
        // An even excess would make the difference half of itself.
        let least = whole.excess() / 4.0;
        let wait = least / (whole.asked - whole.bypassed) * whole.seconds;
        let spills = self.strain.backlog.is_nearly_full() || whole.failed >= 2.0 * least;
        late.mean_len() - early.mean_len() >= least && late.mean_wait() - early.mean_wait() >= wait
            || spills && self.episode.since_stall.is_none_or(|since| since > LONG_PATIENCE)
    }

    /// A long queue stands and does not drain, as when clients wait for an answer before they ask again.
    fn is_standing(&self, window: &Window) -> bool {
        let Window { whole, halves: [early, late] } = window;
        // What is left of a stall drains slowly at a high load, and that takes long to see.
        let is_measured = self.episode.since_stall.is_none()
            || whole.served >= DRAIN_SAMPLE * (1.0 + self.traffic.timed.unevenness) * self.grain();
        self.strain.is_conclusive
            && self.lasted(window, STANDING_PATIENCE)
            && self.is_steady(window)
            && is_measured
            && self.strain.backlog.len >= self.telling_len()
            && early.mean_len() >= self.telling_len()
            && late.mean_len() >= STANDING_SHARE * early.mean_len()
            && whole.asked >= STANDING_SHARE * whole.departed
    }

    /// Clients give up and nobody is answered, so there is no throughput to judge by. Only refusing
    /// can show whether that is a stall, and it costs these clients nothing.
    fn is_collapse(&self, Window { whole, halves: [_, late] }: &Window) -> bool {
        let Some(progress) = self.strain.progress else { return false };
        let patience = if progress.knows_usual { LONGEST_STALL } else { 0.0 };
        whole.seconds >= patience.max(STALL)
            && late.abandoned >= TELLING_BACKLOG * self.grain()
            && late.abandoned >= HALF_SHARE * late.asked
            && whole.served * COLLAPSE_RATIO < whole.abandoned
    }
}
