//! Running processes, and what can be measured of them.

use std::{
    fs::{self},
    process::{Child, Command, ExitStatus},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

/// Runs a command that must succeed, and returns its output.
pub fn output(command: &mut Command) -> Result<String> {
    let output =
        command.output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ensure!(
        output.status.success(),
        "{command:?} failed with {}:\n{stdout}{stderr}",
        output.status
    );
    Ok(stdout)
}

/// The CPU time that a process's living threads have used.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    let mut nanos = 0;
    for task in fs::read_dir(format!("/proc/{pid}/task"))? {
        let stat = fs::read_to_string(task?.path().join("schedstat"))?;
        nanos += stat.split(' ').next().unwrap_or_default().parse::<u64>()?;
    }
    Ok(Duration::from_nanos(nanos))
}

/// A child that is killed when dropped.
pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        command
            .spawn()
            .map(Self)
            .with_context(|| format!("cannot start {:?}", command.get_program()))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.0), signal)?)
    }

    pub fn stop(&mut self, signal: Signal) -> Result<ExitStatus> {
        self.signal(signal)?;
        Ok(self.0.wait()?)
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        cpu_time(self.0.id())
    }

    /// The value of a line in its `/proc` status.
    pub fn status_field(&self, name: &str) -> Result<String> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        Ok(value.with_context(|| format!("no {name}"))?.trim().trim_end_matches(" kB").into())
    }

    /// The `/proc` description of each of its open descriptors.
    pub fn descriptors(&self) -> Result<Vec<String>> {
        let entries = fs::read_dir(format!("/proc/{}/fdinfo", self.0.id()))?.flatten();
        Ok(entries.filter_map(|entry| fs::read_to_string(entry.path()).ok()).collect())
    }

    /// The kernel memory of the BPF maps and programs that it holds.
    pub fn locked_bpf_bytes(&self) -> Result<u64> {
        let locked = |info: &String| {
            info.lines().find_map(|line| line.strip_prefix("memlock:")?.trim().parse::<u64>().ok())
        };
        Ok(self.descriptors()?.iter().filter_map(locked).sum())
    }

    pub fn resident_megabytes(&self) -> Result<f64> {
        Ok(self.status_field("VmRSS")?.parse::<f64>()? / 1024.0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
