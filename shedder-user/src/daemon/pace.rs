//! Keeping recurring work cheap however much of it there is.

use std::time::Duration;

use crate::clock;

/// Work waits this many times as long as it took, which holds it to half a percent of a core.
const REST: u32 = 200;

pub struct Pace {
    /// The least time between rounds, and the most: past that, what is known is too old to use.
    period: [Duration; 2],
    cost: Duration,
    due: Duration,
}

impl Pace {
    pub const fn between(shortest: Duration, longest: Duration) -> Self {
        Self { period: [shortest, longest], cost: Duration::ZERO, due: Duration::ZERO }
    }

    pub fn wait(&self) -> Duration {
        self.due.saturating_sub(clock::now())
    }

    pub fn hurry(&mut self) {
        self.due = Duration::ZERO;
    }

    pub fn set_shortest(&mut self, shortest: Duration) {
        if std::mem::replace(&mut self.period[0], shortest) > shortest {
            self.due = self.due.min(clock::now() + (self.cost * REST).min(self.period[1]));
        }
    }

    pub fn when_due(&mut self, work: impl FnOnce(Duration)) {
        let now = clock::now();
        if now < self.due {
            return;
        }
        let cpu = clock::thread_cpu();
        work(now);
        // One costly round, such as a search for a new listener's process, is no reason to slow down.
        let cost = clock::thread_cpu() - cpu;
        let usual = std::mem::replace(&mut self.cost, cost).min(cost);
        self.due = clock::now() + (usual * REST).clamp(self.period[0], self.period[1]);
    }
}
