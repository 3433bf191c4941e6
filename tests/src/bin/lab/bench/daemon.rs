//! The daemon's CPU and memory: idle, and against the number of open sockets.

use std::thread::sleep;

use anyhow::Result;
use lab::{
    daemon::Daemon,
    host::{Pair, address},
    load::{Load, mix, raise_descriptor_limit},
    secs,
    server::{Server, Style},
    wire,
};

use super::{CAPACITY, CONFIG, Figures, PORT, interleave, print_header, print_row};

const EVERY_SOCKET_SIGNAL: &str =
    "signals = { latency = { limit = \"1s\" }, in-flight = { limit = 100000 } }";

/// Its name, the settings beside the defaults, the sockets held open, and whether requests arrive.
type Case = (&'static str, &'static str, usize, bool);

const CASES: [Case; 5] = [
    ("idle", "", 0, false),
    ("0.7× load, 100 open sockets", "", 100, true),
    ("0.7× load, 15,000 open sockets", "", 15_000, true),
    ("with `latency` and `in-flight`, 100", EVERY_SOCKET_SIGNAL, 100, true),
    ("with `latency` and `in-flight`, 15,000", EVERY_SOCKET_SIGNAL, 15_000, true),
];

fn trial(&(_, settings, sockets, is_loaded): &Case, _: u64) -> Result<[f64; 3]> {
    let (Pair { client, server }, target) = (&Pair::new()?, (address(false, 1), PORT).into());
    let _server = Server::start(server, Style::Eager, PORT, CAPACITY)?;
    let open = |_| {
        let socket = wire::socket(target, None, None)?;
        socket.connect(&target.into()).map(|()| socket)
    };
    let _open: Vec<_> = client.enter(|| (0..sockets).map(open).collect::<Result<_, _>>())?;
    let daemon = Daemon::start(server, &format!("{CONFIG}{settings}"), &[])?;
    sleep(secs(1));
    let (before, cpu_before, lasting) = (daemon.status()?, daemon.process.cpu_time()?, secs(5));
    if is_loaded {
        Load::new(target, &[(lasting, mix(CAPACITY, 0.7))]).run(client)?;
    } else {
        sleep(lasting);
    }
    let (cpu, after) = (daemon.process.cpu_time()? - cpu_before, daemon.status()?);
    let per_tick =
        (after.tick_cpu_seconds - before.tick_cpu_seconds) / (after.ticks - before.ticks) as f64;
    Ok([
        100.0 * cpu.div_duration_f64(lasting),
        per_tick * 1e6,
        daemon.process.resident_megabytes()?,
    ])
}

pub fn run(rounds: usize) -> Result<()> {
    raise_descriptor_limit()?;
    let runs = interleave(rounds, &CASES, trial)?;
    print_header(&["case", "% of a core", "µs per tick", "resident MB"]);
    for ((name, ..), runs) in CASES.iter().zip(&runs) {
        let cell =
            |column: usize, decimals| Figures::of(runs, |run| run[column]).and_highest(decimals);
        print_row(&[(*name).into(), cell(0, 2), cell(1, 0), cell(2, 1)]);
    }
    Ok(())
}
