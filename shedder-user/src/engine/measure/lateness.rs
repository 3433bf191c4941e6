//! Whether requests that have not changed take longer than they used to.
//!
//! Each request adds how surprising its time is, which is 1 on average, and each that ends takes off
//! somewhat more than that. So the sums stay near zero unless requests are late (a CUSUM test).

use crate::engine::tuning::{LATE_EVIDENCE, SURPRISE_ALLOWED};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Lateness {
    /// For each tier: of all its requests, and of those that were answered.
    of_all: [f64; 4],
    of_answered: [f64; 4],
    /// What this tick adds to those.
    change: [[f64; 4]; 2],
}

impl Lateness {
    /// A request's wait has become more surprising by so much.
    pub fn wait(&mut self, tier: usize, more: f64) {
        self.change[0][tier] += more;
    }

    /// `answer` is the surprise of its answer, if it had one.
    pub fn end(&mut self, tier: usize, answer: Option<f64>) {
        self.change[0][tier] -= SURPRISE_ALLOWED;
        self.change[1][tier] += answer.map_or(0.0, |surprise| surprise - SURPRISE_ALLOWED);
    }

    pub fn end_tick(&mut self) {
        let changes = std::mem::take(&mut self.change);
        for (sums, changes) in [&mut self.of_all, &mut self.of_answered].into_iter().zip(changes) {
            for (sum, change) in sums.iter_mut().zip(changes) {
                *sum = (*sum + change).clamp(0.0, 2.0 * LATE_EVIDENCE);
            }
        }
    }

    /// What a surging tier asks may be slow by nature, as long polls are. So only its answers count.
    pub fn is_evident(&self, is_surging: [bool; 4]) -> bool {
        self.sum(is_surging) >= LATE_EVIDENCE
    }

    pub fn sum(&self, is_surging: [bool; 4]) -> f64 {
        let of =
            |tier: usize| if is_surging[tier] { self.of_answered[tier] } else { self.of_all[tier] };
        (0..4).map(of).sum::<f64>()
    }
}
