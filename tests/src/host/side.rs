//! Keeping servers and clients on different CPUs.

use std::{fs, os::unix::process::CommandExt, process::Command, time::Duration};

use anyhow::{Context, Result};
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

    /// How long its CPU has worked since boot.
    pub fn busy_time(self) -> Result<Duration> {
        let (stat, name) = (fs::read_to_string("/proc/stat")?, format!("cpu{} ", self.cpu()));
        let line = stat.lines().find_map(|line| line.strip_prefix(&name)).context("no such CPU")?;
        let times: Vec<u32> = line.split(' ').map(str::parse).collect::<Result<_, _>>()?;
        // User, nice, system, and both kinds of interrupt, in hundredths of a second.
        Ok([0, 1, 2, 5, 6].map(|column| times[column] * Duration::from_millis(10)).iter().sum())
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
