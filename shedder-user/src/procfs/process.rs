//! What can be learnt about processes by id.

use std::{collections::BTreeSet, fs, path::Path, time::Duration};

use rustix::{
    process::Pid,
    thread::{CpuSet, sched_getaffinity},
};

use super::{parse, read};

/// Servers open their listeners early, so they have low descriptor numbers.
const DESCRIPTORS_SEARCHED: usize = 256;

fn numbered_entries(directory: &Path) -> impl Iterator<Item = u32> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The inode of each socket that a process holds, with that process, as far as we may look. Init is
/// left out: it holds the sockets that it activates services with.
pub fn held_sockets(proc: &Path) -> Vec<(u32, u32)> {
    let held_by = |pid: u32| {
        let directory = proc.join(format!("{pid}/fd"));
        numbered_entries(&directory).take(DESCRIPTORS_SEARCHED).filter_map(move |fd| {
            let target = fs::read_link(directory.join(fd.to_string())).ok()?;
            let inode = target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?;
            Some((inode.parse().ok()?, pid))
        })
    };
    numbered_entries(proc).filter(|pid| *pid != 1).flat_map(held_by).collect()
}

/// The CPUs that any thread of the processes may run on. This covers cpusets too.
pub fn allowed_cpus(proc: &Path, pids: &[u32]) -> BTreeSet<usize> {
    // SAFETY: the call takes no pointer.
    let online = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
    let mut cpus = BTreeSet::new();
    let threads = pids.iter().flat_map(|pid| numbered_entries(&proc.join(format!("{pid}/task"))));
    // The main threads need no listing, which `hidepid` may forbid, and most have every CPU.
    for thread in pids.iter().copied().chain(threads) {
        if let Some(set) =
            Pid::from_raw(thread as i32).and_then(|id| sched_getaffinity(Some(id)).ok())
        {
            cpus.extend(
                (0..CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).take(set.count() as usize),
            );
        }
        if cpus.len() as libc::c_long == online {
            break;
        }
    }
    cpus
}

/// The CPU time that all of a process's threads have used.
pub fn cpu_time(pid: u32) -> Option<Duration> {
    let mut clock = 0;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: each call writes only to the local that it is given.
    let known = unsafe {
        libc::clock_getcpuclockid(pid as i32, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    known.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

fn stat(directory: &Path) -> Option<(bool, u64)> {
    parse::thread_stat(&read(&directory.join("stat")).ok()?)
}

pub fn threads(proc: &Path, pid: u32) -> u64 {
    stat(&proc.join(pid.to_string())).map_or(0, |(_, threads)| threads)
}

pub fn runnable_threads(proc: &Path, pid: u32) -> u64 {
    let tasks = proc.join(format!("{pid}/task"));
    let states = numbered_entries(&tasks).filter_map(|task| stat(&tasks.join(task.to_string())));
    states.filter(|(is_runnable, _)| *is_runnable).count() as u64
}
