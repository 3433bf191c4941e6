//! Looking less often at services to which little happens, where there are many.

use std::time::Duration;

/// So few cost next to nothing.
const FEW_SERVICES: usize = 8;
const QUIET_AFTER: Duration = Duration::from_secs(2);
/// Well within the time for which an engine trusts an observation.
const QUIET_PERIOD: Duration = Duration::from_millis(500);
/// So many new requests are looked at at once. Fewer are no queue.
const TELLING_REQUESTS: usize = 4;

#[derive(Default)]
pub struct Quiet {
    stirred_at: Duration,
    /// The number of the period in which it was last looked at. They share a grid, and so their listings.
    period: u128,
}

impl Quiet {
    pub fn stir(&mut self, now: Duration) {
        self.stirred_at = now;
    }

    /// Whether to observe it on this tick, among so many `services`, with so many `requests` since the last look.
    pub fn is_due(&mut self, now: Duration, services: usize, requests: usize) -> bool {
        let period = now.as_millis() / QUIET_PERIOD.as_millis();
        let is_new_period = std::mem::replace(&mut self.period, period) != period;
        services <= FEW_SERVICES
            || now < self.stirred_at + QUIET_AFTER
            || is_new_period
            || requests >= TELLING_REQUESTS
    }
}
