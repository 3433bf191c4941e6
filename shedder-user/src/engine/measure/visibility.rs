//! How much of a service's requests can be timed.

use crate::engine::{observation::Requests, tuning::Seconds};

/// A port at which no request has been timed for this long shows nothing of the load.
const VISIBILITY_WINDOW: Seconds = 6.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Visibility {
    now: Seconds,
    /// When a request was last timed at a protected port, and at an observed one.
    asked_at: [Option<Seconds>; 2],
    first_asked_at: Option<Seconds>,
    pub is_mostly_untimed: bool,
    pub are_streams: bool,
    pub answers_in_parts: bool,
}

impl Visibility {
    pub(super) fn observe(&mut self, now: Seconds, observed: Option<&Requests>) {
        self.now = now;
        if let Some(&Requests { untimed_share, are_streams, answers_in_parts, .. }) = observed {
            let is_mostly_untimed = untimed_share > Some(0.5);
            *self = Self { is_mostly_untimed, are_streams, answers_in_parts, ..*self };
        }
    }

    pub(super) fn note_request(&mut self, at: Seconds, is_at_backend: bool) {
        self.asked_at[usize::from(is_at_backend)] = Some(at);
        self.first_asked_at.get_or_insert(at);
    }

    /// How long ago the first request was timed.
    pub fn seen_for(&self) -> Option<Seconds> {
        self.first_asked_at.map(|at| self.now - at)
    }

    fn is_recent(&self, at: Option<Seconds>) -> bool {
        at.is_some_and(|at| self.now - at < VISIBILITY_WINDOW)
    }

    /// Whether the protected ports' own requests show the load, rather than those to a backend.
    pub(super) fn sees_the_front(&self) -> bool {
        !self.is_mostly_untimed && self.is_recent(self.asked_at[0])
    }

    /// Whether timed requests show the load, in front or at a backend.
    pub fn sees_requests(&self) -> bool {
        self.sees_the_front() || self.is_recent(self.asked_at[1])
    }
}
