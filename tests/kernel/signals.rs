//! Each signal against the real kernel.

use std::{
    io::{Read, Write},
    net::UdpSocket,
    process::Stdio,
    thread::sleep,
};

use anyhow::{Context, Result, bail};
use lab::{
    cgroup::Cgroup,
    daemon::Daemon,
    host::{Host, Process, Side},
    millis, secs,
    server::{Server, Style},
    wait_until, wire,
};
use rustix::{
    process::Pid,
    thread::{CpuSet, sched_setaffinity},
};
use shedder_common::Tier;

use crate::rig::{PORT, Rig, Skip, assert_has, at, manual, need, outcome, web};

crate::tests![
    cpu_load_moves_the_ladder_down_and_back,
    run_queue_is_per_cpu_of_all_the_services_threads,
    a_saturated_quota_reads_full_and_a_vanished_cgroup_is_unknown_until_it_returns,
    a_throttled_neighbour_sheds_nothing,
    a_cgroup_that_is_full_of_page_cache_sheds_nothing,
    a_containers_queue_is_invisible_until_its_cgroup_is_given,
    queue_and_its_depth_follow_listeners_and_receive_buffers,
    latency_counts_finished_and_waiting_requests_and_long_lived_connections,
    reported_values_shed_combine_and_expire,
    status_says_when_trusted_sources_arrive_unmarked,
];

fn spin(host: &Host, side: Side) -> Result<Process> {
    Process::spawn(side.pin(host.command("sh").args(["-c", "while :; do :; done"])))
}

fn wait_for(daemon: &Daemon, signal: &str, check: impl Fn(Option<f64>) -> bool) -> Result<()> {
    let holds = |service: &shedder::status::ServiceStatus| {
        service.signals.iter().any(|one| one.name == signal && check(one.value))
    };
    daemon.wait_until(&format!("{signal} reads as expected"), secs(8), holds).map(drop)
}

fn between(low: f64, high: f64) -> impl Fn(Option<f64>) -> bool {
    move |value| value.is_some_and(|value| (low..=high).contains(&value))
}

fn cpu_load_moves_the_ladder_down_and_back() -> Result<()> {
    let rig = Rig::new(
        &web("law = \"ladder\"\nsignals.run-queue.limit = 100\nsignals.threads.limit = 100"),
        &[],
    )?;
    let _server = Server::start(&rig.pair.server, Style::Blocked, PORT, 1000.0)?;
    rig.daemon.wait_until("the listener's process is found", secs(8), |service| {
        service.scope.as_ref().is_some_and(|scope| scope.contains("1 CPU"))
    })?;
    wait_for(&rig.daemon, "threads", between(9.0, 9.0))?;
    wait_for(&rig.daemon, "run-queue", between(0.0, 0.1))?;
    let hog = spin(&rig.pair.server, Side::Server)?;
    rig.daemon.wait_until("only P0 is kept", secs(8), |service| service.keep_tier == 0)?;
    assert_eq!(rig.tiers_connecting(), 1);
    drop(hog);
    rig.daemon.wait_until("every tier is kept", secs(20), |service| {
        service.keep_tier == 3 && service.overridden.is_none()
    })?;
    assert_eq!(rig.tiers_connecting(), 4);
    assert_has(
        &rig.daemon.service()?.decisions.into_iter().map(|it| it.message).collect::<String>(),
        &[
            "shedding all but P0 (keep-tier 0): cpu is ",
            "%, and its limit is 100%",
            "admitting everything: ",
        ],
    );
    Ok(())
}

fn run_queue_is_per_cpu_of_all_the_services_threads() -> Result<()> {
    if Side::Server.cpu() == Side::Client.cpu() {
        bail!(Skip("there is only one CPU".into()));
    }
    let rig = Rig::new(&web("signals.run-queue.limit = 100"), &[])?;
    // Its one worker computes for a minute on a request.
    let server = Server::start(&rig.pair.server, Style::Backlog, PORT, 1.0 / 60.0)?;
    let mut busy = rig.connect(Tier::P0)?;
    busy.write_all(b"GET / HTTP/1.1\r\n\r\n")?;
    wait_for(&rig.daemon, "run-queue", between(0.9, 1.1))?;

    let (main, mut other_cpu) = (server.0.0.id() as i32, CpuSet::new());
    other_cpu.set(Side::Client.cpu());
    for task in std::fs::read_dir(format!("/proc/{main}/task"))? {
        let thread = task?.file_name().to_string_lossy().parse()?;
        if thread != main {
            sched_setaffinity(Pid::from_raw(thread), &other_cpu)?;
        }
    }
    wait_for(&rig.daemon, "run-queue", between(0.49, 0.55))
}

fn a_saturated_quota_reads_full_and_a_vanished_cgroup_is_unknown_until_it_returns() -> Result<()> {
    let keys = format!(
        "cgroup = \"{}*\"\nsignals.run-queue.limit = 9\nsignals.cpu-stall.limit = \"100%\"\n\
         signals.slowdown = false",
        Cgroup::name_for("quota")
    );
    let rig = Rig::new(&web(&keys), &[])?;
    for _ in 0..2 {
        wait_for(&rig.daemon, "cpu", |value| value.is_none())?;
        rig.daemon.wait_until("status says why", secs(5), |service| {
            service.warnings.concat().contains("no cgroup matches")
        })?;
        assert!(rig.daemon.service()?.pressure.is_none());
        let cgroup = Cgroup::new("quota.service")?;
        let hog =
            Process::spawn(rig.pair.server.command("sh").args(["-c", "while :; do :; done"]))?;
        cgroup.limit(0.5).and_then(|()| cgroup.adopt(&hog))?;
        wait_for(&rig.daemon, "cpu", between(0.95, 1.0))?;
        wait_for(&rig.daemon, "cpu-stall", between(0.3, 0.7))?;
        wait_for(&rig.daemon, "run-queue", between(0.01, 1.0))?;
        assert!(!rig.daemon.service()?.shedding, "a busy CPU with nobody waiting is not overload");
    }
    Ok(())
}

fn a_throttled_neighbour_sheds_nothing() -> Result<()> {
    let rig = Rig::new(&web("signals.cpu-stall.limit = \"60%\""), &[])?;
    let cgroup = Cgroup::new("throttled")?;
    let hogs = [spin(&rig.pair.server, Side::Server)?, spin(&rig.pair.server, Side::Client)?];
    cgroup.limit(0.02).and_then(|()| hogs.iter().try_for_each(|hog| cgroup.adopt(hog)))?;
    sleep(millis(1000));
    rig.daemon.wait_until("it has settled", secs(8), |service| !service.shedding)?;
    let decisions = rig.daemon.service()?.decisions.len();
    sleep(secs(2));
    assert_eq!(rig.daemon.service()?.decisions.len(), decisions, "{}", rig.daemon.log());
    assert!(rig.daemon.signal("cpu-stall")?.is_some());
    Ok(())
}

fn a_cgroup_that_is_full_of_page_cache_sheds_nothing() -> Result<()> {
    const LIMIT: u64 = 256 << 20;
    let mut cgroup = Cgroup::new("cached")?;
    let usage = cgroup.limit_memory(LIMIT)?;
    // The ladder sheds on a reading alone, whether or not requests wait.
    let keys = "law = \"ladder\"\nsignals = { cpu = false, queue = false }";
    let rig = Rig::new(&web(&format!("cgroup = \"{}\"\n{keys}", cgroup.name)), &[])?;
    // The usual temporary directory may be in memory, where a file is no cache.
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR"))?;
    // Reclaim may empty the cache, so this leaves room for all else that the reader is charged.
    file.as_file().set_len(LIMIT / 100 * 95)?;
    let mut command = rig.pair.server.command("sh");
    command.args(["-c", "read go; cat \"$0\" >/dev/null; echo; read end"]).arg(file.path());
    let mut reader = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
    cgroup.adopt(&reader)?;
    reader.0.stdin.as_mut().context("no input")?.write_all(b"\n")?;
    reader.0.stdout.as_mut().context("no output")?.read_exact(&mut [0])?;

    rig.daemon.wait_until("it is calm", secs(15), |service| {
        service.scope.as_ref().is_some_and(|scope| scope.contains(&cgroup.name))
            && service.pressure.is_some_and(|pressure| pressure < 0.1)
            && !service.shedding
    })?;
    for _ in 0..10 {
        sleep(millis(100));
        assert!(rig.daemon.service()?.pressure.is_some_and(|pressure| pressure < 0.1));
    }
    let used: u64 = std::fs::read_to_string(usage)?.trim().parse()?;
    assert!(used > LIMIT / 10 * 9, "the page cache holds only {used} bytes");
    Ok(())
}

fn a_containers_queue_is_invisible_until_its_cgroup_is_given() -> Result<()> {
    need(&["nft"])?;
    let (rig, container, cgroup) =
        (Rig::new(&web(""), &[])?, Host::new()?, Cgroup::new("container")?);
    let host = &rig.pair.server;
    container.join("eth0", host, "veth0", "203.0.113")?;
    container.sh("ip route add default via 203.0.113.1")?;
    host.sysctl("ipv4/ip_forward", "1")?;
    host.sh(&format!("nft add table ip nat; nft 'add chain ip nat in {{ type nat hook prerouting priority -100; tcp dport {PORT} dnat to 203.0.113.2:80; }}'"))?;
    let server = Server::start(&container, Style::Backlog, 80, 1000.0)?;
    cgroup.adopt(&server.0)?;

    let mut open = rig.connect(Tier::P3)?;
    rig.daemon.keep(Tier::P0)?;
    wire::keep_alive_request(&mut open)?;
    rig.daemon.wait_until("status says so", secs(5), |service| {
        service.warnings.concat().contains("the queue is not visible")
    })?;
    assert_has(&rig.daemon.run("status")?, &["this host forwards", "set `addresses`"]);

    let keys = format!(
        "cgroup = \"{}\"\nobserve-ports = [80]\naddresses = [\"192.0.2.1\"]\nsignals.in-flight.limit = 99",
        cgroup.name
    );
    let Rig { mut daemon, pair } = rig;
    daemon.files.configure(&web(&keys))?;
    daemon.process.stop(rustix::process::Signal::TERM)?;
    daemon.restart(&pair.server, &[])?;
    // The one worker is held by the open connection, so this one waits.
    let _waiting = wire::connect(&pair.client, at(false, PORT), None, None)?;
    wait_for(&daemon, "queue", between(0.2, 20.0))?;
    wait_for(&daemon, "in-flight", between(2.0, 2.0))?;
    assert!(!daemon.run("status")?.contains("forwards"));
    Ok(())
}

fn queue_and_its_depth_follow_listeners_and_receive_buffers() -> Result<()> {
    let config = web("signals.queue-depth.limit = 1000\nobserve-ports = [3000]")
        + "[[service]]\nname = \"dns\"\nports = [\"53/udp\"]";
    let rig = Rig::new(&config, &["--dry-run"])?;
    let (front, back) = (rig.listen(PORT)?, rig.listen(3000)?);
    wait_for(&rig.daemon, "queue", between(0.0, 0.0))?;
    let clients = (
        rig.connect(Tier::P2)?,
        rig.connect(Tier::P2)?,
        wire::connect(&rig.pair.server, ([127, 0, 0, 1], 3000).into(), None, None)?,
    );
    wait_for(&rig.daemon, "queue-depth", between(3.0, 3.0))?;
    wait_for(&rig.daemon, "queue", between(0.3, 20.0))?;
    let (mut asking, _accepted) =
        (clients.0.try_clone()?, [front.accept()?, front.accept()?, back.accept()?]);
    wait_for(&rig.daemon, "queue", between(0.0, 0.0))?;
    asking.write_all(b"unread")?;
    wait_for(&rig.daemon, "queue", between(0.1, 20.0))?;

    let (receiver, sender) = (
        rig.pair.server.enter(|| UdpSocket::bind(at(false, 53)))?,
        rig.pair.client.enter(|| UdpSocket::bind("0.0.0.0:0"))?,
    );
    let dns = || anyhow::Ok(rig.daemon.status()?.services.pop().context("no service")?);
    (0..50).try_for_each(|_| sender.send_to(b"query", at(false, 53)).map(drop))?;
    wait_until("the unread datagrams count", secs(8), || Ok(dns()?.signals[0].value > Some(0.5)))?;
    (0..50).try_for_each(|_| receiver.recv(&mut [0; 8]).map(drop))?;
    wait_until("they no longer do", secs(8), || Ok(dns()?.signals[0].value == Some(0.0))).map(drop)
}

fn latency_counts_finished_and_waiting_requests_and_long_lived_connections() -> Result<()> {
    let rig = Rig::new(&web("signals.latency = { limit = \"1m\", percentile = 50 }"), &[])?;
    // Each request takes 200 ms.
    let server = Server::start(&rig.pair.server, Style::Blocked, PORT, 40.0)?;
    wait_for(&rig.daemon, "latency", between(0.0, 0.0))?;
    let mut kept = rig.connect(Tier::P1)?;
    sleep(millis(1500));
    assert_eq!(rig.daemon.signal("latency")?, Some(0.0), "a silent client is not waiting");
    for is_kept in [true, false] {
        let mut readings = Vec::new();
        for _ in 0..8 {
            wire::keep_alive_request(&mut if is_kept {
                kept.try_clone()?
            } else {
                rig.connect(Tier::P1)?
            })?;
            sleep(millis(50));
            readings.push(rig.daemon.signal("latency")?);
        }
        assert!(between(0.17, 0.3)(readings[7]), "kept alive {is_kept}: {readings:?}");
        wait_for(&rig.daemon, "latency", between(0.0, 0.0))?;
    }
    server.0.signal(rustix::process::Signal::STOP)?;
    kept.write_all(b"GET /keep HTTP/1.1\r\n\r\n")?;
    wait_for(&rig.daemon, "latency", between(1.0, 20.0))
}

fn reported_values_shed_combine_and_expire() -> Result<()> {
    let signals = "[service.signals]\nqueue = false\nslowdown = false\ncpu = false\nmemory-stall = false\napp.pool = { limit = 64, weight = 3 }\napp.lag.limit = 10";
    let rig = Rig::new(&web(signals), &[])?;
    let _listener = rig.listen(PORT)?;
    rig.daemon.wait_until("it warns", secs(5), |service| {
        service.warnings.concat().contains("no signal can be read")
    })?;
    for bad in
        ["report other 1", "report pool -1", "report pool NaN", "report pool 1 --service nope"]
    {
        assert_eq!(outcome(&mut rig.daemon.command(bad))?.0, Some(2), "{bad}");
    }
    rig.daemon.run("report pool 128 --ttl 2s")?;
    rig.daemon.wait_until("it sheds", secs(2), |service| {
        service.keep_tier == 0 && service.deciding_signal.as_deref() == Some("app.pool")
    })?;
    assert_eq!(rig.tiers_connecting(), 1);
    rig.daemon.wait_until("the value expires", secs(5), |service| {
        !service.shedding && service.pressure.is_none()
    })?;

    rig.daemon.files.configure(&web(&format!("combine = \"weighted\"\n{signals}")))?;
    for command in ["reload", "report app.pool 16", "report lag 20"] {
        rig.daemon.run(command)?;
    }
    rig.daemon.wait_until("pressure is the mean", secs(2), |service| {
        service.pressure == Some((3.0 * 0.25 + 2.0) / 4.0)
    })?;
    sleep(millis(500));
    assert_eq!(rig.tiers_connecting(), 4);
    Ok(())
}

fn status_says_when_trusted_sources_arrive_unmarked() -> Result<()> {
    let rig = Rig::new(&manual(""), &[])?;
    let (_listener, warns) = (rig.listen(PORT)?, |service: &shedder::status::ServiceStatus| {
        service.warnings.concat().contains("clearing DSCP")
    });
    lab::wait_until("it warns", secs(5), || {
        wire::connect(&rig.pair.client, at(false, PORT), None, None)?;
        Ok(warns(&rig.daemon.service()?))
    })?;
    rig.connect(Tier::P1)?;
    rig.daemon.wait_until("it no longer does", secs(2), |service| !warns(service)).map(drop)
}
