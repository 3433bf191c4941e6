//! The kernel's clocks.

use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, Timespec, clock_getres, clock_gettime};

fn duration(time: Timespec) -> Duration {
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The time since boot, not counting suspension.
pub fn now() -> Duration {
    duration(clock_gettime(ClockId::Monotonic))
}

/// The length of a kernel tick.
pub fn coarse_step() -> Duration {
    duration(clock_getres(ClockId::MonotonicCoarse))
}

/// The CPU time that the calling thread has used.
pub fn thread_cpu() -> Duration {
    duration(clock_gettime(ClockId::ThreadCPUTime))
}

/// A moment on the monotonic clock, with the wall time to show for it.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    pub at: Duration,
    pub shown: SystemTime,
}

impl Deadline {
    pub fn after(lasting: Duration) -> Self {
        Self { at: now() + lasting, shown: SystemTime::now() + lasting }
    }
}
