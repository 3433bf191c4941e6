//! Setting the alarm by which the kernel wakes the daemon, which otherwise seldom looks at a calm service.

use shedder_common::{connection::Event, maps::Nanos, protocol::Marks};

use crate::engine::tuning::{ALIKE_SHARE, LEAST_RATE, LONGEST_AVERAGE, PerSecond, Share};

/// What leaks from its bucket, as a share of the recent requests. It must be well over the eighth that stays of each.
const LEAK: Share = 0.4;

#[derive(Clone, Default)]
pub struct Alarm {
    pub has_rung: bool,
    /// The reported requests and the seconds, both fading.
    requests: f64,
    seconds: f64,
    faded_at: Option<Nanos>,
    set_to: PerSecond,
}

impl Alarm {
    pub fn hear(&mut self, event: &Event) {
        self.requests += f64::from(event.marks.has(Marks::BEGUN));
        self.has_rung |= event.is_alarm != 0;
    }

    /// The time in which one request is to leak, if that has changed.
    pub fn adjust(&mut self, now: Nanos) -> Option<Nanos> {
        let elapsed = now.saturating_sub(self.faded_at.replace(now)?) as f64 / 1e9;
        let kept = (-elapsed / LONGEST_AVERAGE).exp();
        (self.requests, self.seconds) = (self.requests * kept, (self.seconds + elapsed) * kept);
        let rate = LEAK * (self.requests / self.seconds).max(LEAST_RATE);
        // Every change is a write to the kernel.
        ((rate - self.set_to).abs() > ALIKE_SHARE * rate).then(|| {
            self.set_to = rate;
            (1e9 / rate) as Nanos
        })
    }
}
