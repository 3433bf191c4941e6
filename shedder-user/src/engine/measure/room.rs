//! Finding how many requests may wait in a server, from when it begins to fail them.

use super::backlog::Backlog;
use crate::engine::tuning::*;

/// Any server fails this share of its requests now and then.
const FAILURES_ALLOWED: Share = 0.002;

/// The failures of late, beyond the usual.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RoomFinder(Requests);

impl RoomFinder {
    /// `usual` is the share of such requests that fail in calm.
    pub fn note_request(&mut self, usual: Share) {
        self.0 -= 2.0 * usual + FAILURES_ALLOWED;
    }

    pub fn note_failure(&mut self) {
        self.0 += 1.0;
    }

    /// The room after this tick. Failures with no queue have another cause, such as a restart.
    /// It grows while nothing fails, and is forgotten once it would outlast `max_wait`.
    pub fn end_tick(
        &mut self,
        backlog: &Backlog,
        is_late: bool,
        max_wait: Seconds,
    ) -> Option<Requests> {
        let has_queue = backlog.queued() >= FEW;
        let is_found = self.0 > FEW - 0.5 && is_late && has_queue;
        self.0 = if is_found || !has_queue { 0.0 } else { self.0.clamp(0.0, FEW) };
        let grown =
            backlog.room.map(|room| room * (backlog.last_tick.seconds / EVIDENCE_WINDOW).exp());
        let grown = grown.filter(|room| *room < backlog.proven * max_wait);
        is_found.then(|| backlog.queued()).into_iter().chain(grown).reduce(f64::min)
    }
}
