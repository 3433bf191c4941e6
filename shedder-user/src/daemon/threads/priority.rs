//! Keeping the calling thread on time while the host is short of CPU or memory.

use std::fs;

use anyhow::{Context, Result};
use rustix::mm::{MlockAllFlags, mlockall, munlock};

/// Goes ahead of ordinary threads, but cannot starve them. Returns whether that was allowed.
pub fn raise() -> bool {
    rustix::process::setpriority_process(None, -20).is_ok()
}

/// Likewise, but a wake-up does not interrupt whoever runs. A proxy on the same CPU can then ask
/// many questions in a row, which halves their cost.
pub fn raise_for_batches() {
    set_policy(libc::SCHED_BATCH, 0);
    raise();
}

fn set_policy(policy: i32, priority: i32) -> bool {
    // SAFETY: `sched_param` is plain data, for which zeroes are valid.
    let mut parameters: libc::sched_param = unsafe { std::mem::zeroed() };
    parameters.sched_priority = priority;
    // SAFETY: the handle is the calling thread's, and the parameters outlive the call.
    unsafe { libc::pthread_setschedparam(libc::pthread_self(), policy, &parameters) == 0 }
}

/// Goes ahead of every ordinary thread, for work that is bounded.
pub fn make_real_time() {
    // Real time is not to be had in a cgroup without a real-time budget.
    if !set_policy(libc::SCHED_FIFO, 1) && !raise() {
        log::warn!(
            "the control thread may be late on a busy host: raising its priority needs CAP_SYS_NICE"
        );
    }
}

/// Locks each page that is mapped so far, from its first use: code, stacks and heap. Later mappings
/// stay unlocked, since they would fail once the privilege to lock them is gone.
pub fn lock_memory() -> Result<()> {
    let maps = fs::read_to_string("/proc/self/maps")?;
    let main_stack = maps.lines().find(|line| line.ends_with("[stack]"));
    let bounds = main_stack.and_then(|line| line.split_once(' ')?.0.split_once('-'));
    let (start, end) = bounds.context("no stack in /proc/self/maps")?;
    let (start, end) = (usize::from_str_radix(start, 16)?, usize::from_str_radix(end, 16)?);
    mlockall(MlockAllFlags::CURRENT | MlockAllFlags::ONFAULT)?;
    // For the same reason the main thread's stack, which grows by itself, is unlocked again.
    // SAFETY: the range is a mapping of this process, and unlocking it changes no contents.
    Ok(unsafe { munlock(start as *mut _, end - start) }?)
}
