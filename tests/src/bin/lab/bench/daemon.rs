//! The daemon's CPU and memory: idle, and against the number of sockets, services and cgroups.

use std::{
    net::SocketAddr,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{self, UnixDatagram, UnixListener},
    },
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::Result;
use lab::{
    cgroup::Cgroup,
    daemon::{AUTO, Daemon},
    host::{Host, Pair, Process, address},
    load::{Load, mix, raise_descriptor_limit},
    secs,
    server::{Server, Style},
    wire,
};

use super::{CONFIG, Figures, PORT, interleave, print_header, print_row};

/// Requests a second that the lab's server manages.
const CAPACITY: f64 = 400.0;

/// Twice the longest pause of the daemon's slow work, so that all of it counts.
const LASTING: Duration = secs(10);
/// No service is calm in its first ten seconds of traffic.
const SETTLING: Duration = secs(12);
const EVERY_SOCKET_SIGNAL: &str =
    "signals = { latency = { limit = \"1s\" }, in-flight = { limit = 100000 } }";

const LATENCY: &str = "signals.latency.limit = \"1s\"";

struct Case {
    name: &'static str,
    /// Each service's settings beside the defaults.
    settings: &'static str,
    /// Each has a server of its own. Requests go to the first.
    services: u16,
    /// Held open, and spread over the services.
    sockets: usize,
    /// Matched by the services' glob, each with a process.
    cgroups: usize,
    /// Open beside a Unix listener that the services observe.
    unix_sockets: usize,
    is_loaded: bool,
}

const USUAL: Case = Case {
    name: "",
    settings: "",
    services: 1,
    sockets: 100,
    cgroups: 0,
    unix_sockets: 0,
    is_loaded: true,
};
const COUNTING: Case = Case { settings: EVERY_SOCKET_SIGNAL, ..USUAL };

const CASES: [Case; 8] = [
    Case { name: "idle", sockets: 0, is_loaded: false, ..USUAL },
    Case { name: "0.7× load, 100 open sockets", ..USUAL },
    Case { name: "0.7× load, 15,000 open sockets", sockets: 15_000, ..USUAL },
    Case { name: "with `latency` and `in-flight`, 100", ..COUNTING },
    Case { name: "with `latency` and `in-flight`, 15,000", sockets: 15_000, ..COUNTING },
    Case {
        name: "64 services with `latency`, 15,000",
        settings: LATENCY,
        services: 64,
        sockets: 15_000,
        ..USUAL
    },
    Case { name: "a glob over 500 cgroups", cgroups: 500, ..USUAL },
    Case {
        name: "`observe-sockets` among 15,000 Unix sockets",
        settings: "observe-sockets = [\"@pool\"]",
        unix_sockets: 15_000,
        ..USUAL
    },
];

impl Case {
    fn ports(&self) -> impl Iterator<Item = u16> + Clone {
        PORT..PORT + self.services
    }

    fn config(&self) -> String {
        let glob = format!("cgroup = \"{}*\"\n", Cgroup::name_for("many"));
        let keys = format!("{}{}\n", if self.cgroups > 0 { &glob } else { "" }, self.settings);
        let other = |port| format!("[[service]]\nname = \"{port}\"\nports = [{port}]\n{keys}");
        format!("{CONFIG}{keys}{}", self.ports().skip(1).map(other).collect::<String>())
    }
}

fn sleeper_in(cgroup: &Cgroup, host: &Host) -> Result<Process> {
    let sleeper = Process::spawn(host.command("sleep").arg("600"))?;
    cgroup.adopt(&sleeper).map(|()| sleeper)
}

fn trial(case: &Case, _: u64) -> Result<[f64; 4]> {
    let (Pair { client, server }, target) = (&Pair::new()?, (address(false, 1), PORT).into());
    let cgroups = (0..case.cgroups).map(|number| Cgroup::new(&format!("many{number}")));
    let cgroups: Vec<_> = cgroups.collect::<Result<_>>()?;
    let _sleepers: Vec<_> =
        cgroups.iter().map(|cgroup| sleeper_in(cgroup, server)).collect::<Result<_>>()?;
    let servers = case.ports().map(|port| Server::start(server, Style::Eager, port, CAPACITY));
    let servers: Vec<_> = servers.collect::<Result<_>>()?;
    cgroups.first().map(|cgroup| cgroup.adopt(&servers[0].0)).transpose()?;
    let open = |port| {
        let target = SocketAddr::new(address(false, 1), port);
        let socket = wire::socket(target, None, None)?;
        socket.connect(&target.into()).map(|()| socket)
    };
    let ports = case.ports().cycle().take(case.sockets);
    let _open: Vec<_> = client.enter(|| ports.map(open).collect::<Result<_, _>>())?;
    let _unix = server.enter(|| {
        let listener = UnixListener::bind_addr(&net::SocketAddr::from_abstract_name("pool")?)?;
        let others = (0..case.unix_sockets).map(|_| UnixDatagram::unbound());
        others.collect::<Result<Vec<_>, _>>().map(|others| (listener, others))
    })?;
    let starting = Instant::now();
    let daemon = Daemon::start(server, &case.config(), &AUTO)?;
    let start = starting.elapsed();
    let load = Load::new(target, &[(SETTLING + LASTING, mix(CAPACITY, 0.7))]);
    let (before, cpu, after) = thread::scope(|scope| {
        let loading = scope.spawn(|| case.is_loaded.then(|| load.run(client)).transpose());
        sleep(SETTLING);
        let (before, cpu_before) = (daemon.status()?, daemon.process.cpu_time()?);
        sleep(LASTING);
        let measured = (before, daemon.process.cpu_time()? - cpu_before, daemon.status()?);
        loading.join().expect("no panic").map(|_| measured)
    })?;
    Ok([
        100.0 * cpu.div_duration_f64(LASTING),
        (after.ticks - before.ticks) as f64 / LASTING.as_secs_f64(),
        daemon.process.resident_megabytes()?,
        start.as_secs_f64(),
    ])
}

pub fn run(rounds: usize, only: &str) -> Result<()> {
    raise_descriptor_limit()?;
    let cases: Vec<_> = CASES.into_iter().filter(|case| case.name.contains(only)).collect();
    let runs = interleave(rounds, &cases, trial)?;
    print_header(&["case", "% of a core", "ticks a second", "resident MB", "seconds to start"]);
    for (case, runs) in cases.iter().zip(&runs) {
        let cell =
            |column: usize, decimals| Figures::of(runs, |run| run[column]).and_highest(decimals);
        print_row(&[case.name.into(), cell(0, 2), cell(1, 0), cell(2, 1), cell(3, 2)]);
    }
    Ok(())
}
