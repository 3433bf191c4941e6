//! The kernel's clocks.

use std::time::Duration;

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
