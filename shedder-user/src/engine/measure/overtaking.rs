//! Requests that later ones have overtaken. They are long polls, which hold nobody up, or they starve:
//! behind a pool that only some requests need, or in a server that takes the newest first.

use super::{baseline::Baseline, lateness::Lateness};
use crate::engine::tuning::*;

/// The median of this many answers is not swayed by one that was quick.
const ANSWERS: usize = 5;

#[derive(Clone, Debug)]
pub(super) struct Overtaking {
    /// For the last few answers: when they were asked, and how long they took.
    latest: [(Seconds, Seconds); ANSWERS],
    /// The service has got to the requests that came at this time.
    front: Seconds,
    /// The time of those answers, over the usual.
    slowdown: Times,
    starvation: Lateness,
    starved_at: Seconds,
    /// Whether requests have starved of late, or in the overload that is being shed for.
    pub is_starving: bool,
    /// For each tier, the long polls of late.
    polls: [Requests; 4],
}

impl Default for Overtaking {
    fn default() -> Self {
        Self {
            latest: [(0.0, 0.0); _],
            front: 0.0,
            slowdown: 1.0,
            starvation: Lateness::default(),
            starved_at: f64::MIN,
            is_starving: false,
            polls: [0.0; 4],
        }
    }
}

impl Overtaking {
    /// A request that nothing had overtaken is answered.
    pub fn note_answer(&mut self, asked: Seconds, latency: Seconds) {
        self.latest.rotate_right(1);
        self.latest[0] = (asked, latency);
    }

    pub fn begin_tick(&mut self, baseline: &Baseline) {
        let median =
            |mut all: [f64; ANSWERS]| *all.select_nth_unstable_by(ANSWERS / 2, f64::total_cmp).1;
        self.front = median(self.latest.map(|it| it.0)).max(self.front);
        let usual = baseline.response_time.max(INSTANT);
        self.slowdown = (median(self.latest.map(|it| it.1)) / usual).max(1.0);
    }

    /// Whether a request would have been answered by now, had it kept its place in line.
    pub fn has_passed(&self, asked: Seconds, own_time: Seconds) -> bool {
        asked + own_time < self.front
    }

    /// Adds what a waiting request shows of starvation, beyond the `counted` that it showed before.
    pub fn note_wait(
        &mut self,
        tier: usize,
        asked: Seconds,
        counted: &mut Nats,
        baseline: &Baseline,
    ) {
        let surprise = baseline.surprise(tier, (self.front - asked) / self.slowdown);
        let evidence = (surprise - STARVED_SURPRISE).max(*counted);
        self.starvation.wait(tier, evidence - std::mem::replace(counted, evidence));
    }

    pub fn note_end(&mut self, tier: usize) {
        self.starvation.wait(tier, -STARVATION_ALLOWED);
    }

    /// A request has outstayed any queue. It was a long poll if others were answered promptly meanwhile.
    pub fn note_overdue(&mut self, tier: usize, asked: Seconds, now: Seconds) {
        let was_passed = self.front - asked > TELLING_SHARE * (now - asked);
        self.polls[tier] += f64::from(was_passed && self.slowdown < 2.0 * SPIKE);
    }

    /// `may_judge` is false until the baseline could have seen long polls.
    pub fn end_tick(
        &mut self,
        (now, elapsed): (Seconds, Seconds),
        may_judge: bool,
        is_surging: [bool; 4],
        is_engaged: bool,
    ) {
        self.starvation.end_tick();
        // The lower tiers' long polls may have begun with no surge to tell of it.
        let evidence = self.starvation.sum([is_surging[0], is_surging[1], true, true]);
        if may_judge && evidence >= LATE_EVIDENCE {
            self.starved_at = now;
        }
        self.is_starving =
            now - self.starved_at < EVIDENCE_WINDOW / 2.0 || self.is_starving && is_engaged;
        let kept = (-elapsed / EVIDENCE_WINDOW).exp();
        self.polls = self.polls.map(|polls| (polls * kept).min(SURGE_EVIDENCE));
    }

    pub fn forget_starvation(&mut self) {
        *self =
            Self { latest: self.latest, front: self.front, polls: self.polls, ..Self::default() };
    }

    pub fn has_just_starved(&self, now: Seconds) -> bool {
        now - self.starved_at < TREND_WINDOW
    }

    /// For each tier, whether its overtaken requests still count as waiting.
    pub fn are_waiting(&self) -> [bool; 4] {
        self.polls.map(|polls| self.is_starving || polls < FEW / 2.0)
    }
}
