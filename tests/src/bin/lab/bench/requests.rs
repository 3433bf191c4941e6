//! What `shed = "requests"` does to exchanges, to the server's sockets and to transactions.

use std::{
    io::{Read, Write},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use lab::{
    daemon::{Daemon, NO_SIGNALS},
    database::{Bottleneck, Client, Database, Transfers},
    host::{Pair, address},
    integrity,
    load::DEADLINE,
    millis, secs,
    server::listen,
    servers::Kind,
    wire,
};
use shedder_common::Tier;

use super::{CONFIG, Figures, PORT, interleave, print_header, print_row};

const EXCHANGES: usize = 10_000;

pub fn run(rounds: usize, only: &str) -> Result<()> {
    if "closing".contains(only) {
        let times = closing_times()?;
        let times = Figures::of(&times, |time| time.as_secs_f64() * 1e3).and_highest(0);
        println!("From a refused request until the server's socket is gone: {times} ms\n");
    }
    if "pgbench".contains(only) {
        pgbench(rounds)?;
    }
    for action in integrity::ACTIONS.into_iter().filter(|_| "integrity".contains(only)) {
        println!("\n{action}: {}", integrity::run(action, EXCHANGES.div_ceil(3), 2)?);
    }
    Ok(())
}

fn closing_times() -> Result<Vec<Duration>> {
    let Pair { client, server } = &Pair::new()?;
    let listener = server.enter(|| listen(PORT))?;
    let daemon = Daemon::start(
        server,
        &format!("{CONFIG}shed = 'requests'\naction = 'reset'\n{NO_SIGNALS}"),
        &[],
    )?;
    let mut open = Vec::new();
    for _ in 0..200 {
        let mut near = wire::connect(client, (address(false, 1), PORT).into(), None, None)?;
        let mut far = listener.accept()?.0;
        near.write_all(b"?").and_then(|()| far.read_exact(&mut [0]))?;
        far.write_all(b"!").and_then(|()| near.read_exact(&mut [0]))?;
        far.set_read_timeout(Some(secs(5)))?;
        open.push((near, far));
    }
    daemon.keep(Tier::P0)?;
    let time = |(mut near, mut far): (std::net::TcpStream, std::net::TcpStream)| {
        sleep(millis(fastrand::u64(..20)));
        let start = Instant::now();
        near.write_all(b"?")?;
        ensure!(far.read(&mut [0]).is_err(), "the server saw a refused request");
        Ok(start.elapsed())
    };
    open.into_iter().map(time).collect()
}

/// The share that was served in time, and its 99th percentile in milliseconds.
fn served(transfers: &[Option<Duration>]) -> [f64; 2] {
    let mut times: Vec<_> = transfers.iter().flatten().filter(|it| **it <= DEADLINE).collect();
    times.sort();
    let p99 = times.get(times.len() * 99 / 100).map_or(f64::INFINITY, |it| it.as_secs_f64() * 1e3);
    [100.0 * times.len() as f64 / transfers.len() as f64, p99]
}

/// The shop asks for a fifth of capacity throughout, and after 4 s the batch for `load` times all of it.
fn pgbench(rounds: usize) -> Result<()> {
    const CALM: u64 = 4;
    const SPIKE: u64 = 10;
    let subjects = [
        (Bottleneck::Cpu, 4.0, false),
        (Bottleneck::Cpu, 4.0, true),
        (Bottleneck::Cpu, 10.0, true),
        (Bottleneck::Lock, 4.0, true),
    ];
    let runs = interleave(rounds, &subjects, |&(bottleneck, load, has_shedder), seed| {
        let database = Database::start(Kind::Postgres, bottleneck)?;
        let flat_out = database.transfer(Client::Shop, "--client 4 --time 2")?;
        let capacity = flat_out.0.len() as f64 / 2.0;
        let _daemon = has_shedder.then(|| database.protect(true)).transpose()?;
        let offer = |client, connections: u8, load: f64, seconds: u64| {
            let (rate, limit) = (load * capacity, DEADLINE.as_millis());
            let flags = format!(
                "--client {connections} --rate {rate} --time {seconds} --latency-limit {limit} --random-seed {seed}"
            );
            database.transfer(client, &flags)
        };
        let (shop, batch): (Transfers, Transfers) = thread::scope(|scope| {
            let shop = scope.spawn(|| offer(Client::Shop, 10, 0.2, CALM + SPIKE));
            sleep(secs(CALM));
            let batch = offer(Client::Batch, 80, load - 0.2, SPIKE)?;
            anyhow::Ok((shop.join().expect("no panic")?, batch))
        })?;
        database.audit(&[&flat_out, &shop, &batch])?;
        let at = |second: u64| shop.0.len() * second as usize / (CALM + SPIKE) as usize;
        let [_, calm_p99] = served(&shop.0[..at(CALM - 1)]);
        let ([from_onset, _], [share, p99]) =
            (served(&shop.0[at(CALM)..]), served(&shop.0[at(CALM + 2)..]));
        let committed = shop.0[at(CALM)..].iter().chain(&batch.0).flatten().count() as f64;
        Ok([100.0 * committed / SPIKE as f64 / capacity, share, from_onset, p99, calm_p99])
    })?;
    print_header(&[
        "load",
        "protection",
        "committed, % of capacity",
        "shop %",
        "from the onset",
        "shop p99 ms",
        "calm p99 ms",
    ]);
    for ((bottleneck, load, has_shedder), runs) in subjects.iter().zip(&runs) {
        let column = |index: usize| Figures::of(runs, |run| run[index]);
        let name = if *has_shedder { "shedder" } else { "nothing" };
        let figures = [
            column(0).and_lowest(0),
            column(1).and_lowest(1),
            column(2).and_lowest(1),
            column(3).and_highest(0),
            column(4).and_highest(0),
        ];
        print_row(&[&[format!("{bottleneck:?}, {load}×"), name.into()], &figures[..]].concat());
    }
    Ok(())
}
