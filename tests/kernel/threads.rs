//! The control thread stays on time, and says when it was not.

use std::{fs, path::PathBuf, thread::sleep};

use anyhow::{Context, Result, bail};
use lab::{
    daemon::{Daemon, shedder},
    load::{Load, mix},
    millis, secs,
    server::{Server, Style},
    source, wait_until,
};
use rustix::process::Signal;

use crate::rig::{PORT, Rig, Skip, TRUST, at, manual, need, outcome, web};

crate::tests![
    a_late_tick_is_counted,
    a_calm_daemon_sleeps_until_requests_leap,
    only_the_control_thread_is_real_time,
    the_control_threads_stack_and_code_are_locked_within_the_units_limit,
    a_server_that_accepts_at_once_is_protected_among_idle_services_as_it_is_alone,
];

fn a_late_tick_is_counted() -> Result<()> {
    let rig = Rig::new(&manual(""), &[])?;
    wait_until("it ticks", secs(5), || Ok(rig.daemon.status()?.ticks > 0))?;
    let before = rig.daemon.status()?.late_ticks;
    rig.daemon.process.signal(Signal::STOP)?;
    sleep(millis(600));
    rig.daemon.process.signal(Signal::CONT)?;
    wait_until("the missed ticks count", secs(5), || {
        Ok(rig.daemon.status()?.late_ticks >= before + 20)
    })?;
    let status = rig.daemon.status()?;
    wait_until("ticks are on time again", secs(10), || {
        let later = rig.daemon.status()?;
        Ok(later.ticks - status.ticks > 25 + later.late_ticks - status.late_ticks)
    })
    .map(drop)
}

fn a_calm_daemon_sleeps_until_requests_leap() -> Result<()> {
    let rig = Rig::new(&manual(""), &[])?;
    let _server = Server::start(&rig.pair.server, Style::Eager, PORT, 2000.0)?;
    // Asking for the status is a tick too, so it is asked only twice.
    let ticks_in = |work: &dyn Fn() -> Result<()>| {
        let before = rig.daemon.status()?.ticks;
        work()?;
        sleep(secs(2));
        anyhow::Ok(rig.daemon.status()?.ticks - before)
    };
    let leap = Load::new(at(false, PORT), &[(millis(300), mix(2000.0, 0.5))]);
    // The first ten seconds of traffic are watched closely, whatever happens.
    leap.run(&rig.pair.client)?;
    sleep(secs(12));
    let asleep = ticks_in(&|| Ok(()))?;
    let woken = ticks_in(&|| leap.run(&rig.pair.client).map(drop))?;
    assert!(asleep < 20 && woken > 30, "{asleep} ticks, and then {woken}");
    Ok(())
}

/// Each thread's name and `/proc` directory.
fn threads(daemon: &Daemon) -> Result<Vec<(String, PathBuf)>> {
    let tasks = fs::read_dir(format!("/proc/{}/task", daemon.process.0.id()))?;
    let named = |path: PathBuf| Ok((fs::read_to_string(path.join("comm"))?.trim().into(), path));
    tasks.map(|task| named(task?.path())).collect()
}

fn only_the_control_thread_is_real_time() -> Result<()> {
    need(&["chrt"])?;
    if outcome(std::process::Command::new("chrt").args(["--fifo", "1", "true"]))?.0 != Some(0) {
        bail!(Skip("this cgroup has no real-time budget".into()));
    }
    let rig = Rig::new(&web(""), &[])?;
    let mut real_time = Vec::new();
    for (name, path) in threads(&rig.daemon)? {
        // The forty-first field is the scheduling policy, of which 1 and 2 are real time.
        let stat = fs::read_to_string(path.join("stat"))?;
        real_time.extend(matches!(stat.split(' ').nth(40), Some("1" | "2")).then_some(name));
    }
    assert_eq!(real_time, ["tick"]);
    Ok(())
}

fn the_control_threads_stack_and_code_are_locked_within_the_units_limit() -> Result<()> {
    let rig = Rig::new(&web(""), &[])?;
    let mut threads = threads(&rig.daemon)?.into_iter();
    let (_, task) = threads.find(|(name, _)| name == "tick").context("no control thread")?;
    let hex = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
    // While a thread waits, this file ends with its stack pointer and its program counter.
    let mut stack = None;
    wait_until("the control thread waits", secs(5), || {
        stack = fs::read_to_string(task.join("syscall"))?.rsplit(' ').nth(1).and_then(hex);
        Ok(stack.is_some())
    })?;
    let (maps, binary) = (fs::read_to_string(task.join("smaps"))?, shedder().canonicalize()?);
    let is_needed = |line: &&str| {
        let range = line.split(' ').next().and_then(|range| range.split_once('-'));
        range.is_some_and(|(start, end)| (hex(start)..hex(end)).contains(&stack))
            || line.contains(" r-xp ") && line.ends_with(&*binary.to_string_lossy())
    };
    let mut lines = maps.lines();
    let mut needed = 0;
    while let Some(mapping) = lines.find(is_needed) {
        let flags = lines.find(|line| line.starts_with("VmFlags:")).context("no flags")?;
        assert!(flags.split(' ').any(|flag| flag == "lo"), "{mapping}\n{}", rig.daemon.log());
        needed += 1;
    }
    assert_eq!(needed, 2);

    // The limit counts address space, most of which the allocator has only reserved.
    let unit = fs::read_to_string(source("shedder-user/dist/shedder.service"))?;
    let limit = unit.lines().find_map(|it| it.strip_prefix("LimitMEMLOCK=")?.strip_suffix('M'));
    let limit: u64 = limit.context("the unit has no LimitMEMLOCK")?.parse()?;
    let locked: u64 = rig.daemon.process.status_field("VmLck")?.parse()?;
    assert!(locked < limit * 1024 / 2, "{locked} kB are locked");
    Ok(())
}

fn a_server_that_accepts_at_once_is_protected_among_idle_services_as_it_is_alone() -> Result<()> {
    const CAPACITY: f64 = 200.0;
    let served = |idle: u16| {
        let ports = 9000..9000 + idle;
        let others: String = ports
            .clone()
            .map(|port| format!("[[service]]\nname = \"{port}\"\nports = [{port}]\n"))
            .collect();
        // It comes last, so that whatever is done in turn reaches it last.
        let config = format!("{TRUST}{others}[[service]]\nname = \"web\"\nports = [{PORT}]");
        let rig = Rig::new(&config, &[])?;
        let start = |port| Server::start(&rig.pair.server, Style::Eager, port, CAPACITY);
        let _servers: Vec<_> = ports.chain([PORT]).map(start).collect::<Result<_>>()?;
        wait_until("every server is found", secs(30), || {
            let is_found = |scope: &String| scope.contains("1 CPU");
            Ok(rig
                .daemon
                .status()?
                .services
                .iter()
                .all(|it| it.scope.as_ref().is_some_and(is_found)))
        })?;
        let phases = [(secs(3), mix(CAPACITY, 0.6)), (secs(6), mix(CAPACITY, 4.0))];
        let records = Load::new(at(false, PORT), &phases).run(&rig.pair.client)?;
        let [p0, p1, ..] = records.by_tier(secs(6)..secs(9));
        anyhow::Ok([p0.share(), p1.share()])
    };
    let (alone, crowded) = (served(0)?, served(63)?);
    println!("P0 and P1 served: {alone:.3?} alone, {crowded:.3?} among 63");
    assert!(crowded[0] > 0.8 && crowded[0] > alone[0] - 0.1 && crowded[1] > alone[1] - 0.2);
    Ok(())
}
