//! Parsers for the text in `/proc` and cgroup files.

use std::time::Duration;

/// A CPU's time so far, in clock ticks. Stolen time is in none of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuTimes {
    pub tasks: u64,
    pub interrupts: u64,
    /// With iowait, which an idle io_uring server shows all the time.
    pub idle: u64,
}

/// Each online CPU's number and times, from `/proc/stat`.
pub fn cpu_times(stat: &str) -> impl Iterator<Item = (usize, CpuTimes)> {
    stat.lines().take_while(|line| line.starts_with("cpu")).filter_map(|line| {
        let mut fields = line.split_ascii_whitespace();
        let cpu = fields.next()?.strip_prefix("cpu")?.parse().ok()?;
        let mut sum = |count| {
            (0..count).try_fold(0_u64, |sum, _| sum.checked_add(fields.next()?.parse().ok()?))
        };
        let (tasks, idle, interrupts) = (sum(3)?, sum(2)?, sum(2)?);
        Some((cpu, CpuTimes { tasks, interrupts, idle }))
    })
}

/// The host's runnable threads, from `/proc/loadavg`.
pub fn runnable(loadavg: &str) -> Option<u64> {
    loadavg.split_ascii_whitespace().nth(3)?.split_once('/')?.0.parse().ok()
}

/// How long some task has been stalled so far, from a PSI file.
pub fn stalled(pressure: &str) -> Option<Duration> {
    let some = pressure.lines().find(|line| line.starts_with("some "))?;
    let total = some.split_ascii_whitespace().find_map(|field| field.strip_prefix("total="))?;
    total.parse().ok().map(Duration::from_micros)
}

/// A cgroup's CPU time so far, from version 2's `cpu.stat` or version 1's `cpuacct.usage`.
pub fn cpu_usage(text: &str) -> Option<Duration> {
    match text.lines().find_map(|line| line.strip_prefix("usage_usec ")) {
        Some(micros) => micros.trim().parse().ok().map(Duration::from_micros),
        None => text.trim().parse().ok().map(Duration::from_nanos),
    }
}

/// A quota in CPUs, from a quota and a period as in `cpu.max`. `max` and `-1` are no quota.
pub fn cpu_quota(text: &str) -> Option<f64> {
    let mut fields =
        text.split_ascii_whitespace().map(|field| field.parse::<u32>().ok().filter(|n| *n > 0));
    Some(f64::from(fields.next()??) / f64::from(fields.next()??))
}

/// Whether a thread is runnable, and how many threads its process has, from its `stat` file.
pub fn thread_stat(stat: &str) -> Option<(bool, u64)> {
    // The command name may hold spaces and parentheses.
    let mut fields = stat.rsplit_once(')')?.1.split_ascii_whitespace();
    Some((fields.next()? == "R", fields.nth(16)?.parse().ok()?))
}

/// A process's cgroup in the hierarchy with `controller`, or `""` for version 2, from its `cgroup` file.
pub fn membership<'a>(cgroups: &'a str, controller: &str) -> Option<&'a str> {
    cgroups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|name| name == controller).then(|| path.trim_start_matches('/'))
    })
}
