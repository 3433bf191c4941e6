//! Goodput by tier against load: shedder beside no protection, its ladder, nftables and HAProxy.

use std::{ops::Range, path::Path, time::Duration};

use anyhow::Result;
use lab::{
    daemon::Daemon,
    host::{Pair, address},
    load::{Load, Records, mix},
    millis,
    peers::{Peer, nftables},
    secs,
    server::{Server, Style},
};

use super::{CAPACITY, CONFIG, Figures, PORT, Steal, interleave, plot, print_header, print_row};

const LOADS: [f64; 5] = [0.7, 1.4, 2.0, 4.0, 10.0];
const CALM: Duration = secs(1);
const MEASURED: Range<Duration> = secs(3)..secs(7);

#[derive(Clone, Copy, PartialEq)]
enum Guard {
    Nothing,
    Shedder,
    Ladder,
    Nftables,
    Haproxy,
}

const GUARDS: [(Guard, &str); 5] = [
    (Guard::Nothing, "nothing"),
    (Guard::Shedder, "shedder"),
    (Guard::Ladder, "shedder's ladder"),
    (Guard::Nftables, "nftables"),
    (Guard::Haproxy, "HAProxy"),
];

/// P0 and P1 pass, and the rest share what this server is known to have left.
const NFTABLES: &str = "tcp flags & (syn | ack) != syn accept
ip dscp { ef, af31 } accept
tcp dport 8080 limit rate 180/second burst 8 packets accept
tcp dport 8080 drop";

const HAPROXY: &str = "global
  maxconn 8000
  nbthread 1
defaults
  mode http
  timeout connect 1s
  timeout client 5s
  timeout server 5s
  timeout queue 100ms
listen web
  bind :8080
  http-request set-priority-class int(1) if { path /P1 }
  http-request set-priority-class int(2) if { path /P2 }
  http-request set-priority-class int(3) if { path /P3 }
  server app 127.0.0.1:8081 maxconn 2
";

fn trial(guard: Guard, load: f64, seed: u64) -> Result<(Records, f64)> {
    let Pair { client, server } = &Pair::new()?;
    let _server =
        Server::start(server, Style::Backlog, PORT + u16::from(guard == Guard::Haproxy), CAPACITY)?;
    let _haproxy =
        (guard == Guard::Haproxy).then(|| Peer::haproxy(server, PORT, HAPROXY)).transpose()?;
    (guard == Guard::Nftables).then(|| nftables(server, NFTABLES)).transpose()?;
    let _daemon = match guard {
        Guard::Shedder => Some(Daemon::start(server, CONFIG, &[])?),
        Guard::Ladder => Some(Daemon::start(server, CONFIG, &["--law", "ladder"])?),
        _ => None,
    };
    let phases = [(CALM, mix(CAPACITY, 0.7)), (MEASURED.end - CALM, mix(CAPACITY, load))];
    let steal = Steal::start()?;
    let records =
        Load { seed, ..Load::new((address(false, 1), PORT).into(), &phases) }.run(client)?;
    Ok((records, steal.percent()?))
}

fn percent_of_capacity(records: &Records, window: Range<Duration>) -> [f64; 4] {
    let seconds = (window.end - window.start).as_secs_f64();
    records.by_tier(window).map(|tier| 100.0 * tier.served as f64 / seconds / CAPACITY)
}

pub fn run(rounds: usize, only: &str, plots: &Path) -> Result<()> {
    let guards: Vec<_> = GUARDS.into_iter().filter(|(_, name)| name.contains(only)).collect();
    let subjects: Vec<_> =
        LOADS.iter().flat_map(|load| guards.iter().map(move |guard| (*guard, *load))).collect();
    let runs =
        interleave(rounds, &subjects, |((guard, _), load), seed| trial(*guard, *load, seed))?;

    print_header(&[
        "load",
        "protection",
        "goodput %",
        "P0 served %",
        "P1 served %",
        "P0 p99 ms",
        "steal %",
    ]);
    for (((_, name), load), runs) in subjects.iter().zip(&runs) {
        let served = |tier: usize| {
            Figures::of(runs, |run| 100.0 * run.0.by_tier(MEASURED)[tier].share()).and_lowest(1)
        };
        print_row(&[
            format!("{load}×"),
            (*name).into(),
            Figures::of(runs, |run| 100.0 * run.0.goodput(MEASURED) / CAPACITY).and_lowest(0),
            served(0),
            served(1),
            Figures::of(runs, |run| super::control::p99_millis(&run.0, MEASURED)).and_highest(0),
            Figures::of(runs, |run| run.1).and_highest(0),
        ]);
    }

    let median = |runs: &[(Records, f64)], window: Range<Duration>| {
        [0, 1, 2, 3].map(|tier| {
            Figures::of(runs, |run| percent_of_capacity(&run.0, window.clone())[tier]).median()
        })
    };
    let (mut by_load, mut over_time) = (Vec::new(), Vec::new());
    for (index, (_, name)) in guards.iter().enumerate() {
        let own: Vec<_> = runs.iter().skip(index).step_by(guards.len()).collect();
        by_load.push((
            *name,
            LOADS.iter().zip(&own).map(|(load, runs)| (*load, median(runs, MEASURED))).collect(),
        ));
        let starts = (0..MEASURED.end.as_millis() as u64).step_by(500).map(millis);
        let at_most_load = |start: Duration| {
            (start.as_secs_f64() + 0.25, median(own[LOADS.len() - 1], start..start + millis(500)))
        };
        over_time.push((*name, starts.map(at_most_load).collect()));
    }
    plot::stacked(
        &plots.join("goodput-by-load.svg"),
        "offered load, times capacity",
        10.0,
        &by_load,
    )?;
    plot::stacked(
        &plots.join("goodput-over-time.svg"),
        "seconds; 10× load from 1 s",
        MEASURED.end.as_secs_f64(),
        &over_time,
    )
}
