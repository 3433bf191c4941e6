//! Running totals of a backlog's past, kept the more coarsely the older they are.

use std::ops::Sub;

use crate::engine::tuning::{HISTORY, HISTORY_STEP, PerSecond, Seconds};

/// Amounts of work, up to an instant or between two.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Totals {
    pub seconds: Seconds,
    pub asked: f64,
    /// The variance of `asked` by chance.
    pub variance: f64,
    /// What left the backlog other than by failing.
    pub departed: f64,
    /// Of that, what was answered at once, and what the service answered after it had waited.
    pub bypassed: f64,
    pub served: f64,
    pub abandoned: f64,
    pub failed: f64,
    /// The backlog's length, and the wait of its oldest part, each summed over time.
    pub waited: f64,
    pub aged: f64,
}

impl Totals {
    fn combine(self, other: Self, with: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            seconds: with(self.seconds, other.seconds),
            asked: with(self.asked, other.asked),
            variance: with(self.variance, other.variance),
            departed: with(self.departed, other.departed),
            bypassed: with(self.bypassed, other.bypassed),
            served: with(self.served, other.served),
            abandoned: with(self.abandoned, other.abandoned),
            failed: with(self.failed, other.failed),
            waited: with(self.waited, other.waited),
            aged: with(self.aged, other.aged),
        }
    }

    pub fn excess(&self) -> f64 {
        self.asked - self.departed
    }

    /// What left the backlog after standing in it.
    pub fn passed(&self) -> f64 {
        self.departed - self.bypassed
    }

    pub fn throughput(&self) -> PerSecond {
        self.passed() / self.seconds
    }

    pub fn mean_wait(&self) -> Seconds {
        self.aged / self.seconds
    }

    pub fn mean_len(&self) -> f64 {
        self.waited / self.seconds
    }
}

impl Sub for Totals {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        self.combine(earlier, |later, earlier| later - earlier)
    }
}

/// A stretch of time that ends now.
#[derive(Clone, Copy, Debug)]
pub(super) struct Window {
    pub whole: Totals,
    /// The earlier half and the later, as nearly as the history allows.
    pub halves: [Totals; 2],
}

/// The oldest is first.
#[derive(Clone, Debug, Default)]
pub(super) struct History(Vec<Totals>);

impl History {
    pub fn add(&mut self, tick: Totals) {
        let now = self.now().combine(tick, |sum, more| sum + more);
        self.0.push(now);
        let age = |totals: &Totals| now.seconds - totals.seconds;
        let is_spare = |[before, _, after]: &[Totals; 3]| {
            after.seconds - before.seconds < HISTORY_STEP * age(after)
        };
        if let Some(before) = self.0.array_windows().position(is_spare) {
            self.0.remove(before + 1);
        }
        if age(&self.0[0]) > HISTORY {
            self.0.remove(0);
        }
    }

    fn now(&self) -> Totals {
        self.0.last().copied().unwrap_or_default()
    }

    pub fn last_tick(&self) -> Totals {
        self.now() - self.0.iter().nth_back(1).copied().unwrap_or_default()
    }

    /// Windows of two ticks and more, from the shortest up to `longest`.
    pub fn windows(&self, longest: Seconds) -> impl Iterator<Item = Window> {
        let (now, past) = (self.now(), &self.0[..self.0.len().saturating_sub(1)]);
        let window = move |start: usize| {
            let (first, later) = (past[start], &past[start + 1..]);
            let off_middle = |it: &&Totals| (2.0 * it.seconds - first.seconds - now.seconds).abs();
            let middle = later.iter().min_by(|a, b| off_middle(a).total_cmp(&off_middle(b)))?;
            Some(Window { whole: now - first, halves: [*middle - first, now - *middle] })
        };
        (0..past.len()).rev().filter_map(window).take_while(move |it| it.whole.seconds <= longest)
    }

    /// The shortest window of at least this length.
    pub fn window(&self, seconds: Seconds) -> Option<Window> {
        self.windows(HISTORY).find(|window| window.whole.seconds >= seconds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_stays_small_and_has_a_window_near_every_length() {
        let mut history = History::default();
        for _ in 0..10_000 {
            history.add(Totals { seconds: 0.02, asked: 1.0, ..Totals::default() });
            assert!(history.0.len() < 64);
        }
        for seconds in [0.039, 0.1, 1.0, 7.0, HISTORY / 2.0] {
            let Window { whole, halves } = history.window(seconds).unwrap();
            assert!(whole.seconds < 1.4 * seconds + 0.02, "{whole:?}");
            assert!((whole.asked - 50.0 * whole.seconds).abs() < 1e-3);
            assert!((0.5..=2.01).contains(&(halves[0].seconds / halves[1].seconds)), "{halves:?}");
        }
    }
}
