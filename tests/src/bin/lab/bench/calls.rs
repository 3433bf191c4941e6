//! One gRPC channel with three methods, of which the lowest overloads the server.

use std::{net::SocketAddr, thread, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use h2::client::SendRequest;
use lab::{
    calls::{CAPACITY, Front, METHODS, PORT},
    cluster::{Cluster, annotated},
    containers::wait_for_replicas,
    daemon::Daemon,
    host::{Host, Pair, Side, address},
    load::{DEADLINE, Load, Record, Records, Reply},
    millis,
    node::Node,
    peers::Peer,
    secs, source,
};
use rustix::process::Signal;
use serde_json::json;
use shedder_common::Tier;
use tokio::{
    net::TcpStream,
    task::{JoinSet, LocalSet, spawn_local},
    time::{Instant, sleep_until, timeout_at},
};

use super::{Figures, interleave, print_header, print_row};

const ONSET: Duration = secs(4);
const SETTLED: Duration = secs(6);
const END: Duration = secs(11);
const COLUMNS: [&str; 6] = [
    "P0 %",
    "P1 %",
    "goodput %",
    "P0 % from the onset",
    "refusals with pushback %",
    "neighbour served %",
];

fn start(front: Front, host: &Host) -> Result<Vec<Peer>> {
    front.start(host, &source("shedder-user/dist/proxies"))
}

/// The upper two methods take half of capacity, and the lowest the rest of `load`.
fn rates(load: f64) -> [f64; 4] {
    [0.2, 0.3, 0.0, load - 0.5].map(|share| share * CAPACITY)
}

async fn call(channel: SendRequest<Bytes>, tier: Tier) -> Result<Reply> {
    let request =
        http::Request::post(format!("http://lab/shop.Shop/{}", METHODS[tier.index().min(2)]));
    let request = request.header("content-type", "application/grpc").header("te", "trailers");
    let request = request.header("grpc-timeout", format!("{}m", DEADLINE.as_millis()));
    let (response, mut body) = channel.ready().await?.send_request(request.body(())?, false)?;
    // A refusal may have ended the stream already.
    let _ = body.send_data(Bytes::from_static(&[0; 5]), true);
    let (head, mut body) = response.await?.into_parts();
    let mut status = head.headers;
    if !status.contains_key("grpc-status") {
        while let Some(data) = body.data().await {
            body.flow_control().release_capacity(data?.len())?;
        }
        status = body.trailers().await?.unwrap_or_default();
    }
    Ok(match status.get("grpc-status").map(|it| it.as_bytes()) {
        Some(b"0") => Reply::Good,
        Some(b"14") if status.contains_key("grpc-retry-pushback-ms") => Reply::Shed,
        _ => Reply::Other,
    })
}

async fn open(target: SocketAddr) -> Result<SendRequest<Bytes>> {
    let stream = TcpStream::connect(target).await?;
    stream.set_nodelay(true)?;
    let (channel, connection) = h2::client::handshake(stream).await?;
    spawn_local(connection);
    Ok(channel)
}

fn call_all(client: &Host, load: &Load) -> Result<Records> {
    let work = async || {
        let (channel, start, mut calls) =
            (open(load.target).await?, Instant::now(), JoinSet::new());
        for record in load.schedule() {
            let (due, channel) = (start + record.at, channel.clone());
            sleep_until(due).await;
            calls.spawn_local(async move {
                let reply = timeout_at(due + DEADLINE, call(channel, record.tier)).await;
                let reply = reply.ok().map(|reply| reply.unwrap_or(Reply::Other));
                Record {
                    latency: (reply == Some(Reply::Good)).then(|| due.elapsed()),
                    reply,
                    ..record
                }
            });
        }
        Ok(Records(calls.join_all().await))
    };
    client.enter(|| {
        Side::Client.pin_thread()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        LocalSet::new().block_on(&runtime, work())
    })
}

fn overload(client: &Host, target: SocketAddr, load: f64, seed: u64) -> Result<[f64; 6]> {
    let phases = [(ONSET, rates(0.7)), (END - ONSET, rates(load))];
    let records = call_all(client, &Load { seed, ..Load::new(target, &phases) })?;
    let count = |reply| records.0.iter().filter(|it| it.reply == Some(reply)).count() as f64;
    let settled = records.by_tier(SETTLED..END);
    let shares = [
        settled[0].share(),
        settled[1].share(),
        records.goodput(SETTLED..END) / CAPACITY,
        records.by_tier(ONSET..END)[0].share(),
        count(Reply::Shed) / (count(Reply::Shed) + count(Reply::Other)),
        f64::NAN,
    ];
    Ok(shares.map(|share| 100.0 * share))
}

fn on_host(front: Front, load: f64, seed: u64) -> Result<[f64; 6]> {
    let pair = Pair::new()?;
    let asks = front != Front::AdaptiveEnvoy;
    let _daemon = asks.then(|| Daemon::start(&pair.server, &front.config(), &[])).transpose()?;
    let _peers = start(front, &pair.server)?;
    overload(&pair.client, (address(false, 1), PORT).into(), load, seed)
}

/// Beside a pod that is set up in the same way, and has a calm load.
fn in_pod(
    (node, cluster, daemon): (&Node, &Cluster, &Daemon),
    front: Front,
    load: f64,
    seed: u64,
) -> Result<[f64; 6]> {
    let annotations = json!({ "shedder/ports": "8080", "shedder/config": front.settings() });
    let pod = |name| cluster.pod(node, "default", name, annotated(annotations.clone()));
    let (busy, calm) = (pod("busy")?, pod("calm")?);
    wait_for_replicas(daemon, 2)?;
    let mut peers = Vec::new();
    for pod in [&busy, &calm] {
        for peer in start(front, &pod.guest.host)? {
            pod.cgroup.adopt(&peer.process)?;
            peers.push(peer);
        }
    }
    let (client, calm_load) =
        (&node.pair.client, Load::new(calm.guest.at(PORT), &[(END, rates(0.6))]));
    let (figures, records) = thread::scope(|scope| {
        let neighbour = scope.spawn(|| call_all(client, &calm_load));
        (overload(client, busy.guest.at(PORT), load, seed), neighbour.join().expect("no panic"))
    });
    cluster.call("DELETE /api/v1/namespaces/default/pods?gracePeriodSeconds=0", &json!(null))?;
    wait_for_replicas(daemon, 0)?;
    let (mut figures, records) = (figures?, records?.0);
    figures[5] = 100.0 * records.iter().filter(|it| it.latency.is_some()).count() as f64
        / records.len() as f64;
    Ok(figures)
}

/// The share that is served while the daemon hangs, dies and starts again, and the most time that this adds.
fn with_daemon_away(front: Front, seed: u64) -> Result<[f64; 2]> {
    let pair = Pair::new()?;
    let mut daemon = Daemon::start(&pair.server, &front.config(), &[])?;
    let _peers = start(front, &pair.server)?;
    let load =
        Load { seed, ..Load::new((address(false, 1), PORT).into(), &[(secs(6), [10.0; 4])]) };
    let records = thread::scope(|scope| {
        let calls = scope.spawn(|| call_all(&pair.client, &load));
        for signal in [Signal::STOP, Signal::KILL] {
            thread::sleep(millis(1500));
            daemon.process.signal(signal)?;
        }
        thread::sleep(secs(1));
        daemon.restart(&pair.server, &[])?;
        calls.join().expect("no panic")
    })?;
    let times = |span: std::ops::Range<Duration>| {
        let within = records.0.iter().filter(|it| span.contains(&it.at));
        Figures::of(&within.filter_map(|it| it.latency).collect::<Vec<_>>(), |it| {
            1e3 * it.as_secs_f64()
        })
    };
    let (usual, away) = (times(millis(300)..millis(1400)), times(millis(1400)..END));
    let served = records.0.iter().filter(|it| it.latency.is_some()).count();
    Ok([
        100.0 * served as f64 / records.0.len() as f64,
        away.0.last().unwrap_or(&f64::NAN) - usual.median(),
    ])
}

fn compare(
    place: &str,
    rows: &[(Front, f64)],
    rounds: usize,
    trial: impl Fn(Front, f64, u64) -> Result<[f64; 6]>,
) -> Result<()> {
    let runs = interleave(rounds, rows, |&(front, load), seed| {
        trial(front, load, seed).inspect(|it| eprintln!("{place}, {front:?}, {load}x: {it:.1?}"))
    })?;
    for ((front, load), runs) in rows.iter().zip(&runs) {
        let cells = (0..COLUMNS.len()).map(|at| Figures::of(runs, |run| run[at]).and_lowest(1));
        print_row(
            &[format!("{place}, {front:?}, {load}x")].into_iter().chain(cells).collect::<Vec<_>>(),
        );
    }
    Ok(())
}

pub fn run(rounds: usize, only: &str) -> Result<()> {
    let is_wanted = |name: String| only.split('|').any(|part| name.contains(part));
    let rows = |place: &str, fronts: &[Front]| {
        let all = fronts.iter().flat_map(|front| [4.0, 10.0].map(|load| (*front, load)));
        all.filter(|(front, load)| is_wanted(format!("{place}, {front:?}, {load}x")))
            .collect::<Vec<_>>()
    };
    let fronts = [Front::Envoy, Front::Nginx, Front::Interceptor, Front::AdaptiveEnvoy];
    print_header(&[&["where"][..], &COLUMNS].concat());
    compare("host", &rows("host", &fronts), rounds, on_host)?;
    if let rows @ [_, ..] = &rows("pod", &fronts[..3])[..] {
        let node = Node::new()?;
        let cluster = Cluster::start(&node.pair.server, false)?;
        cluster.install("dry-run: false")?;
        let daemon = cluster.daemon()?;
        compare("pod", rows, rounds, |front, load, seed| {
            in_pod((&node, &cluster, &daemon), front, load, seed)
        })?;
    }

    let fronts: Vec<_> =
        Front::ASKING.into_iter().filter(|it| is_wanted(format!("away, {it:?}"))).collect();
    let runs = interleave(rounds, &fronts, |front, seed| with_daemon_away(*front, seed))?;
    print_header(&["daemon away", "served %", "most added, ms"]);
    for (front, runs) in fronts.iter().zip(&runs) {
        let column = |at: usize| Figures::of(runs, |run| run[at]);
        print_row(&[format!("{front:?}"), column(0).and_lowest(1), column(1).and_highest(0)]);
    }
    Ok(())
}
