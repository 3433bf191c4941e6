//! Keeping servers and clients on different CPUs.

use std::{os::unix::process::CommandExt, process::Command};

use anyhow::Result;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Servers get the first CPU that we may use, and clients the last.
#[derive(Clone, Copy)]
pub enum Side {
    Server,
    Client,
}

impl Side {
    pub fn cpu(self) -> usize {
        let allowed = sched_getaffinity(Some(rustix::process::getpid())).expect("affinity");
        let mut cpus = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu));
        let cpu = if matches!(self, Self::Server) { cpus.next() } else { cpus.next_back() };
        cpu.expect("some CPU is allowed")
    }

    fn set(self) -> CpuSet {
        let mut set = CpuSet::new();
        set.set(self.cpu());
        set
    }

    pub fn pin_thread(self) -> Result<()> {
        Ok(sched_setaffinity(None, &self.set())?)
    }

    pub fn pin(self, command: &mut Command) -> &mut Command {
        let set = self.set();
        // SAFETY: between fork and exec this makes one system call and allocates nothing.
        unsafe { command.pre_exec(move || Ok(sched_setaffinity(None, &set)?)) }
    }
}
