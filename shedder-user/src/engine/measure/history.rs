//! Running totals of a backlog's past, kept the more coarsely the older they are.

use std::ops::{Add, Sub};

use crate::engine::tuning::{BASELINE_WINDOW, PerSecond, Requests, Seconds, Share};

/// Totals are kept at intervals of up to this share of their age.
const STEP: Share = 0.2;

/// What went through a backlog, up to an instant or between two.
#[derive(Clone, Copy, Debug, Default)]
pub struct Flow {
    pub seconds: Seconds,
    pub joined: Requests,
    /// Answered after standing in line, and answered ahead of it.
    pub served: Requests,
    pub bypassed: Requests,
    /// Failed by the server, or given up by the client.
    pub lost: Requests,
    /// The time that the served spent in it, added up.
    pub stayed: Seconds,
    /// The answers that took work, and what they took beyond their usual time, added up.
    pub worked: Requests,
    pub waited: Seconds,
}

impl Flow {
    fn combine(self, other: Self, with: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            seconds: with(self.seconds, other.seconds),
            joined: with(self.joined, other.joined),
            served: with(self.served, other.served),
            bypassed: with(self.bypassed, other.bypassed),
            lost: with(self.lost, other.lost),
            waited: with(self.waited, other.waited),
            worked: with(self.worked, other.worked),
            stayed: with(self.stayed, other.stayed),
        }
    }

    pub fn answered(&self) -> Requests {
        self.served + self.bypassed
    }

    pub fn mean_stay(&self) -> Seconds {
        self.stayed / self.served.max(1.0)
    }

    /// How many more came than were answered.
    pub fn excess(&self) -> Requests {
        self.joined - self.answered()
    }

    /// The rate at which requests leave the line at its head.
    pub fn drain_rate(&self) -> PerSecond {
        self.served.max(0.0) / self.seconds
    }
}

impl Add for Flow {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        self.combine(more, |sum, more| sum + more)
    }
}

impl Sub for Flow {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        self.combine(earlier, |later, earlier| later - earlier)
    }
}

/// A stretch of time that ends now, and its two halves.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub whole: Flow,
    pub early: Flow,
    pub late: Flow,
}

/// The oldest is first.
#[derive(Clone, Debug)]
pub(super) struct History(Vec<Flow>);

impl Default for History {
    fn default() -> Self {
        Self(vec![Flow::default()])
    }
}

impl History {
    pub fn add(&mut self, tick: Flow) {
        let now = self.now() + tick;
        self.0.push(now);
        let age = |totals: &Flow| now.seconds - totals.seconds;
        let is_spare =
            |[before, _, after]: &[Flow; 3]| after.seconds - before.seconds < STEP * age(after);
        if let Some(before) = self.0.array_windows().position(is_spare) {
            self.0.remove(before + 1);
        }
        if age(&self.0[1]) > BASELINE_WINDOW {
            self.0.remove(0);
        }
    }

    fn now(&self) -> Flow {
        self.0[self.0.len() - 1]
    }

    /// The totals so long ago, or the oldest that are kept.
    fn ago(&self, seconds: Seconds) -> Flow {
        let at = self.now().seconds - seconds;
        match self.0.partition_point(|it| it.seconds < at) {
            0 => self.0[0],
            next => {
                let [before, after] = [self.0[next - 1], self.0[next]];
                let share = (at - before.seconds) / (after.seconds - before.seconds);
                before.combine(after, |before, after| before + share * (after - before))
            }
        }
    }

    pub fn window(&self, seconds: Seconds) -> Window {
        let (now, start) = (self.now(), self.ago(seconds));
        let middle = self.ago((now.seconds - start.seconds) / 2.0);
        Window { whole: now - start, early: middle - start, late: now - middle }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_stays_small_and_has_a_window_of_every_length() {
        let mut history = History::default();
        for _ in 0..10_000 {
            history.add(Flow { seconds: 0.02, joined: 1.0, ..Flow::default() });
            assert!(history.0.len() < 96);
        }
        for seconds in [0.039, 0.1, 1.0, 7.0, BASELINE_WINDOW / 2.0] {
            let Window { whole, early, late } = history.window(seconds);
            assert!((whole.joined - 50.0 * seconds).abs() < 1e-3, "{whole:?}");
            assert!((early.joined - late.joined).abs() < 1e-3, "{early:?} {late:?}");
        }
    }
}
