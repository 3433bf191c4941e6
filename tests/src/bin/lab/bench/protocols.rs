//! shedder's count and times of requests beside the client's own, and a gRPC server under load.

use std::{cell::RefCell, rc::Rc, time::Duration};

use anyhow::{Result, ensure};
use bytes::Bytes;
use h2::client::SendRequest;
use lab::{
    daemon::Daemon,
    host::{Pair, address},
    load::{DEADLINE, Load, Record, mix, raise_descriptor_limit},
    millis,
    protocols::{self, Comparison},
    secs, wire,
};
use shedder_common::Tier;
use tokio::{
    net::TcpSocket,
    task::{LocalSet, spawn_local},
    time::{Instant, sleep_until, timeout},
};

use super::{CONFIG, Figures, PORT, interleave, print_header, print_row};

/// Of the server in Python.
const CAPACITY: f64 = 197.0;
const CALLS_PER_CHANNEL: usize = 3;
const ONSET: Duration = secs(4);
const SETTLED: Duration = secs(6);
const END: Duration = secs(12);

pub fn run(rounds: usize, only: &str) -> Result<()> {
    if "times".contains(only) {
        times(rounds)?;
    }
    if "grpc".contains(only) {
        grpc(rounds)?;
    }
    Ok(())
}

fn times(rounds: usize) -> Result<()> {
    let runs = interleave(rounds, &protocols::ALL, |protocol, _| {
        let Comparison { by_client, by_shedder, .. } = protocol.compare(None)?;
        let pairs = || by_client.iter().zip(&by_shedder);
        let gaps: Vec<_> = pairs().map(|(theirs, ours)| theirs.abs_diff(*ours)).collect();
        let is_close = |(gap, time): &(&Duration, &Duration)| **gap <= millis(5).max(**time / 10);
        let close = gaps.iter().zip(&by_client).filter(is_close).count();
        let median = Figures::of(&gaps, |gap| 1e3 * gap.as_secs_f64()).median();
        let all = by_client.len() as f64;
        Ok([all, by_shedder.len() as f64, median, 100.0 * close as f64 / all])
    })?;
    print_header(&["protocol", "requests", "by shedder", "median gap ms", "% within 5 ms or 10%"]);
    for (protocol, runs) in protocols::ALL.iter().zip(&runs) {
        let column = |index: usize| Figures::of(runs, |run| run[index]);
        let (made, seen) = (column(0).and_lowest(0), column(1).and_lowest(0));
        print_row(&[
            protocol.name.into(),
            made,
            seen,
            column(2).and_highest(2),
            column(3).and_lowest(0),
        ]);
    }
    Ok(())
}

fn grpc(rounds: usize) -> Result<()> {
    raise_descriptor_limit()?;
    let cases =
        [("4×", 4.0, false), ("4×, shedder", 4.0, true), ("0.8× and streams, shedder", 0.8, true)];
    let runs = interleave(rounds, &cases, |&(_, load, has_shedder), seed| {
        let pair = Pair::new()?;
        let _server = protocols::GRPC_IN_PYTHON.serve(&pair)?;
        let daemon = has_shedder.then(|| Daemon::start(&pair.server, CONFIG, &[])).transpose()?;
        let channels = |load| mix(CAPACITY / CALLS_PER_CHANNEL as f64, load);
        let phases = [(ONSET, channels(0.7)), (END - ONSET, channels(load))];
        let due = Load { seed, ..Load::new((address(false, 1), PORT).into(), &phases) }.schedule();
        let served = pair.client.enter(|| call_all(&due, load < 1.0))?;
        let share = |tier, from| {
            let is_in = |it: &&Record| it.tier == tier && it.at >= from;
            let calls = served.iter().filter(|(record, _)| is_in(&record)).count();
            100.0 * calls as f64 / (CALLS_PER_CHANNEL * due.iter().filter(is_in).count()) as f64
        };
        let useful = served.iter().filter(|(_, at)| (SETTLED..END).contains(at)).count() as f64;
        let status = daemon.map(|it| it.service()).transpose()?;
        let refused = status.iter().flat_map(|it| &it.tiers).map(|it| it.shed).sum::<u64>();
        let goodput = 100.0 * useful / (END - SETTLED).as_secs_f64() / CAPACITY;
        Ok([
            goodput,
            share(Tier::P0, SETTLED),
            share(Tier::P1, SETTLED),
            share(Tier::P0, ONSET),
            refused as f64,
        ])
    })?;
    print_header(&["gRPC", "goodput %", "P0 %", "P1 %", "P0 % from the onset", "refused"]);
    for ((name, ..), runs) in cases.iter().zip(&runs) {
        let column = |index: usize| Figures::of(runs, |run| run[index]);
        let shares = [0, 1, 2, 3].map(|index| column(index).and_lowest(1));
        print_row(&[&[name.to_string()], &shares[..], &[column(4).and_highest(0)]].concat());
    }
    Ok(())
}

/// Opens a channel for each record. Returns the calls that were served, each with when.
fn call_all(due: &[Record], has_streams: bool) -> Result<Vec<(Record, Duration)>> {
    let (served, tasks) = (Rc::new(RefCell::new(Vec::new())), LocalSet::new());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tasks.block_on(&runtime, async {
        let start = Instant::now();
        for (index, record) in due.iter().copied().enumerate() {
            sleep_until(start + record.at).await;
            let served = served.clone();
            spawn_local(async move {
                let channel = timeout(DEADLINE, open(record.tier)).await??;
                if has_streams && index % 3 == 0 {
                    spawn_local(timeout(secs(5), call(channel.clone(), "Watch")));
                }
                for _ in 0..CALLS_PER_CHANNEL {
                    timeout(DEADLINE, call(channel.clone(), "Work")).await??;
                    served.borrow_mut().push((record, start.elapsed()));
                }
                anyhow::Ok(())
            });
        }
        sleep_until(start + END + 4 * DEADLINE).await;
    });
    Ok(served.take())
}

async fn open(tier: Tier) -> Result<SendRequest<Bytes>> {
    let target = (address(false, 1), PORT).into();
    let socket = wire::socket(target, None, Some(tier))?;
    socket.set_nonblocking(true)?;
    let stream = TcpSocket::from_std_stream(socket.into()).connect(target).await?;
    stream.set_nodelay(true)?;
    let (channel, connection) = h2::client::handshake(stream).await?;
    spawn_local(connection);
    Ok(channel)
}

async fn call(channel: SendRequest<Bytes>, method: &str) -> Result<()> {
    let request = http::Request::post(format!("http://lab/lab/{method}"));
    let request = request.header("content-type", "application/grpc").header("te", "trailers");
    let (response, mut body) = channel.ready().await?.send_request(request.body(())?, false)?;
    body.send_data(Bytes::from_static(b"\0\0\0\0\x02hi"), true)?;
    let mut body = response.await?.into_body();
    while body.data().await.transpose()?.is_some() {}
    let trailers = body.trailers().await?.unwrap_or_default();
    ensure!(trailers.get("grpc-status").is_some_and(|status| status == "0"), "the call failed");
    Ok(())
}
