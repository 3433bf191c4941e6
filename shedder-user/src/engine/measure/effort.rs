//! The share of requests that take work, where others, such as static files, are answered at once.
//!
//! It is kept apart for the first request of a connection and the later ones: a page, and then its files.

use super::average::Ratio;
use crate::engine::tuning::*;

#[derive(Clone, Copy, Debug, Default)]
pub struct Effort([Ratio; 2]);

impl Effort {
    pub(super) fn add(&mut self, is_first: bool, took_work: bool) {
        self.0[usize::from(!is_first)].add(
            took_work.into(),
            1.0,
            1.0 / (RATE_SAMPLE * RATE_SAMPLE),
        );
    }

    /// Of these first and later requests, those that take work.
    pub fn of(&self, requests: [Requests; 2]) -> Requests {
        let shares = self.0.map(|it| it.get().unwrap_or(1.0).max(LEAST_LINE_SHARE));
        requests[0] * shares[0] + requests[1] * shares[1]
    }
}
