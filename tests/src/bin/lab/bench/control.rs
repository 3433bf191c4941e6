//! The adaptive law on real sockets: other servers, changing costs, neighbours and floods.

use std::{ops::Range, thread, time::Duration};

use anyhow::Result;
use lab::{
    daemon::Daemon,
    host::{Pair, Process, Side, address},
    load::{Load, Records, mix},
    peers::Peer,
    secs,
    server::{Server, Style},
    wire,
};
use shedder_common::Tier;

use super::{CAPACITY, CONFIG, Figures, PORT, Steal, interleave, print_header, print_row};

const BEFORE: Range<Duration> = secs(0)..secs(1);
const SPIKE: Range<Duration> = secs(1)..secs(11);
const MEASURED: Range<Duration> = secs(5)..secs(11);
const AFTER: Range<Duration> = secs(14)..secs(15);
/// When a scenario's twist, if it has one, begins.
const TWIST: Duration = secs(4);

const LATENCY: &str = "signals.latency = { limit = \"100ms\" }";

#[derive(Clone, Copy, PartialEq)]
enum Twist {
    None,
    Costlier,
    /// A process that takes whatever CPU is left on both cores, with slow clients and long polls.
    Neighbours,
    /// SYNs that never complete, marked as this tier.
    Flood(Tier),
}

struct Scenario {
    name: &'static str,
    /// `None` for Node.
    style: Option<Style>,
    load: f64,
    twist: Twist,
    /// Settings beside the defaults; `None` for no shedder.
    settings: Option<&'static str>,
}

#[rustfmt::skip]
fn scenarios() -> Vec<Scenario> {
    use Style::{Backlog, Blocked, Eager, Unread};
    let plain = |name, style, load| Scenario { name, style, load, twist: Twist::None, settings: Some("") };
    let timed = |name, style| Scenario { settings: Some(LATENCY), ..plain(name, style, 10.0) };
    let flooded = |name, load, tier, settings| Scenario { twist: Twist::Flood(tier), settings, ..plain(name, Some(Backlog), load) };
    vec![
        plain("backlog, 2×", Some(Backlog), 2.0),
        plain("backlog, 10×", Some(Backlog), 10.0),
        Scenario { twist: Twist::Costlier, ..plain("50% costlier, 2×", Some(Backlog), 2.0) },
        Scenario { twist: Twist::Costlier, ..plain("50% costlier, 10×", Some(Backlog), 10.0) },
        plain("blocked workers, 2×", Some(Blocked), 2.0),
        plain("blocked workers, 10×", Some(Blocked), 10.0),
        plain("leaves unread, 10×", Some(Unread), 10.0),
        timed("leaves unread, 10×, `latency`", Some(Unread)),
        plain("reads at once, 10×", Some(Eager), 10.0),
        timed("reads at once, 10×, `latency`", Some(Eager)),
        plain("Node, 10×", None, 10.0),
        timed("Node, 10×, `latency`", None),
        Scenario { twist: Twist::Neighbours, ..plain("neighbours and slow clients, 0.7×", Some(Eager), 0.7) },
        flooded("P1 flood, 0.7×", 0.7, Tier::P1, Some("")),
        flooded("P1 flood, 0.7×, no shedder", 0.7, Tier::P1, None),
        flooded("P1 flood, 2×", 2.0, Tier::P1, Some("")),
        flooded("P1 flood, 2×, no shedder", 2.0, Tier::P1, None),
    ]
}

struct Run {
    records: Records,
    /// During the measured window.
    capacity: f64,
    daemon_cpu: f64,
    steal: f64,
}

fn trial(scenario: &Scenario, seed: u64) -> Result<Run> {
    let Pair { client, server: host } = &Pair::new()?;
    let mut server =
        scenario.style.map(|style| Server::start(host, style, PORT, CAPACITY)).transpose()?;
    let _node = scenario.style.is_none().then(|| Peer::node(host, PORT)).transpose()?;
    let daemon = scenario
        .settings
        .map(|settings| Daemon::start(host, &format!("{CONFIG}{settings}"), &[]))
        .transpose()?;
    let busy = |side: Side| {
        Process::spawn(side.pin(host.command("chrt").args([
            "--idle",
            "0",
            "sh",
            "-c",
            "while :; do :; done",
        ])))
    };
    let _neighbours =
        (scenario.twist == Twist::Neighbours).then(|| [Side::Server, Side::Client].map(busy));

    let calm = mix(CAPACITY, 0.7);
    let phases = [
        (BEFORE.end, calm),
        (SPIKE.end - SPIKE.start, mix(CAPACITY, scenario.load)),
        (AFTER.end - SPIKE.end, calm),
    ];
    let load = Load { seed, ..Load::new((address(false, 1), PORT).into(), &phases) };
    let (steal, cpu_time) = (Steal::start()?, || {
        daemon.as_ref().map_or(Ok(Duration::ZERO), |daemon| daemon.process.cpu_time())
    });
    let run = thread::scope(|scope| -> Result<Run> {
        let records = scope.spawn(|| load.run(client));
        thread::sleep(TWIST);
        let (cpu_before, lasting) = (cpu_time()?, SPIKE.end - TWIST);
        let mut during = CAPACITY;
        match (scenario.twist, &mut server) {
            (Twist::Costlier, Some(server)) => {
                during /= 1.5;
                server.set_capacity(during)?;
                thread::sleep(lasting);
                server.set_capacity(CAPACITY)?;
            }
            (Twist::Neighbours, _) => wire::dawdle(client, load.target, lasting)?,
            (Twist::Flood(tier), _) => thread::scope(|scope| {
                let flood = || {
                    Side::Client
                        .pin_thread()
                        .and_then(|()| wire::flood(client, PORT, tier, 20_000.0, lasting))
                };
                scope.spawn(flood).join().expect("no panic")
            })?,
            _ => thread::sleep(lasting),
        }
        let daemon_cpu = 100.0 * (cpu_time()? - cpu_before).div_duration_f64(lasting);
        Ok(Run {
            records: records.join().expect("no panic")?,
            capacity: during,
            daemon_cpu,
            steal: steal.percent()?,
        })
    })?;
    if let Some(daemon) = daemon.filter(|_| std::env::var_os("SHEDDER_SHOW_LOG").is_some()) {
        eprintln!("{}:\n{}", scenario.name, daemon.log());
    }
    Ok(run)
}

pub fn p99_millis(records: &Records, window: Range<Duration>) -> f64 {
    records.by_tier(window)[0].p99.map_or(f64::INFINITY, |p99| p99.as_secs_f64() * 1e3)
}

pub fn run(rounds: usize, only: &str) -> Result<()> {
    let is_wanted = |scenario: &Scenario| only.split('|').any(|part| scenario.name.contains(part));
    let scenarios: Vec<_> = scenarios().into_iter().filter(is_wanted).collect();
    let runs = interleave(rounds, &scenarios, trial)?;
    print_header(&[
        "scenario",
        "goodput %",
        "P0 %",
        "P1 %",
        "P0 p99 ms",
        "P0 % from the first instant",
        "least-served tier % before",
        "and after",
        "daemon CPU %",
        "steal %",
    ]);
    for (scenario, runs) in scenarios.iter().zip(&runs) {
        let served = |window: Range<Duration>, tiers: Range<usize>| {
            let least = |run: &Run| {
                run.records.by_tier(window.clone())[tiers.clone()]
                    .iter()
                    .map(|tier| tier.share())
                    .fold(1.0, f64::min)
            };
            Figures::of(runs, |run| 100.0 * least(run)).and_lowest(1)
        };
        // Where there is no overload, "before" covers the whole run.
        let before = if scenario.load < 1.0 { BEFORE.start..AFTER.end } else { BEFORE };
        print_row(&[
            scenario.name.into(),
            Figures::of(runs, |run| 100.0 * run.records.goodput(MEASURED) / run.capacity)
                .and_lowest(0),
            served(MEASURED, 0..1),
            served(MEASURED, 1..2),
            Figures::of(runs, |run| p99_millis(&run.records, MEASURED)).and_highest(0),
            served(SPIKE, 0..1),
            served(before, 0..4),
            served(AFTER, 0..4),
            Figures::of(runs, |run| run.daemon_cpu).and_highest(1),
            Figures::of(runs, |run| run.steal).and_highest(0),
        ]);
    }
    Ok(())
}
