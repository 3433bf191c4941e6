//! The host's CPU time for each refused connection.
//!
//! A veth normally does its receiving on the sender's time. Here each end has a kernel thread for
//! that, so the server's share is that thread's time plus the time of whatever answers.

use std::{
    fs,
    io::{Read, Write},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lab::{
    daemon::{Daemon, NO_SIGNALS},
    host::{Host, NIC, Pair, Side, UPLINK, address, cpu_time},
    millis,
    peers::{Peer, nftables},
    server, wire,
};
use shedder_common::Tier;

use super::{Figures, PORT, interleave, print_header, print_row};

/// Few enough that a veth's ring of 256 frames does not overflow.
const BATCH: usize = 50;
const BATCHES: usize = 80;

#[derive(Clone, Copy, PartialEq)]
enum Refusal {
    Silence,
    Reset,
    Unavailable,
}

#[derive(Clone, Copy)]
enum By {
    Shedder(&'static str),
    Nftables(&'static str),
    Nginx,
    Haproxy,
}

const SUBJECTS: [(&str, Refusal, By); 7] = [
    ("shedder `drop`", Refusal::Silence, By::Shedder("drop")),
    ("nftables `drop`", Refusal::Silence, By::Nftables("drop")),
    ("shedder `reset`", Refusal::Reset, By::Shedder("reset")),
    ("nftables `reject`", Refusal::Reset, By::Nftables("reject with tcp reset")),
    ("shedder `http-503`", Refusal::Unavailable, By::Shedder("http-503")),
    ("nginx 503", Refusal::Unavailable, By::Nginx),
    ("HAProxy 503", Refusal::Unavailable, By::Haproxy),
];

const NGINX: &str =
    "server { listen 8080 backlog=4096; add_header Retry-After 5 always; return 503; }";
const HAPROXY: &str = "global\n  nbthread 1\ndefaults\n  mode http\n  timeout client 5s
frontend web\n  bind :8080\n  http-request return status 503 hdr Retry-After 5\n";

fn receive_threads(name: &str) -> Result<Vec<u32>> {
    let pids = fs::read_dir("/proc")?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let is_it = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/comm"))
            .is_ok_and(|comm| comm.starts_with(&format!("napi/{name}")))
    };
    Ok(pids.filter(is_it).collect())
}

/// Gives an interface a kernel thread to receive in, on one side's CPU, and returns its id.
pub(super) fn receive_in_thread(host: &Host, name: &str, side: Side) -> Result<u32> {
    let earlier = receive_threads(name)?;
    // A veth uses that thread only for packets that could be merged, which TSO rules out.
    host.sh(&format!(
        "ethtool -K {name} gro on tso off
         unshare --mount sh -ec 'mount -t sysfs sysfs /sys; echo 1 > /sys/class/net/{name}/threaded'"
    ))?;
    let thread = receive_threads(name)?
        .into_iter()
        .find(|thread| !earlier.contains(thread))
        .context("no receive thread")?;
    host.sh(&format!("taskset --cpu-list --pid {} {thread}", side.cpu())).map(|_| thread)
}

fn refuse_batch(expected: Refusal) -> Result<()> {
    let target = (address(false, 1), PORT).into();
    let begin = |_| {
        let socket = wire::socket(target, None, None)?;
        socket.set_nonblocking(true)?;
        // The outcome shows on the first write.
        let _ = socket.connect(&target.into());
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(millis(1000)))?;
        socket.set_write_timeout(Some(millis(5000))).map(|()| socket)
    };
    let mut sockets: Vec<_> = (0..BATCH).map(begin).collect::<Result<_, _>>()?;
    if expected == Refusal::Silence {
        ensure!(
            sockets.iter().all(|socket| socket.peer_addr().is_err()),
            "a connection was not dropped"
        );
        return Ok(());
    }
    let request = b"GET / HTTP/1.1\r\nHost: lab\r\nConnection: close\r\n\r\n";
    sockets.retain_mut(|socket| socket.write_all(request).is_ok());
    if expected == Refusal::Reset {
        ensure!(sockets.is_empty(), "a connection was not reset");
        return Ok(());
    }
    sockets.retain_mut(|socket| {
        let mut response = Vec::new();
        socket.read_to_end(&mut response).is_ok() && response.starts_with(b"HTTP/1.1 503")
    });
    // Two exchanges that share a slot in shedder's table leave the older with a reset.
    ensure!(sockets.len() >= BATCH * 98 / 100, "only {} of {BATCH} got the 503", sockets.len());
    Ok(())
}

fn trial(&(_, expected, by): &(&str, Refusal, By), _: u64) -> Result<f64> {
    let Pair { client, server } = &Pair::new()?;
    let (mut daemon, mut peer, mut _listener) = (None, None, None);
    match by {
        By::Shedder(action) => {
            let config = format!(
                "reply-rate = \"1000000/s\"\n[[service]]\nname = \"web\"\nports = [{PORT}]\n{NO_SIGNALS}"
            );
            daemon.insert(Daemon::start(server, &config, &["--action", action])?).keep(Tier::P0)?;
        }
        By::Nftables(verdict) => nftables(server, &format!("tcp dport {PORT} {verdict}"))?,
        By::Nginx => peer = Some(Peer::nginx(server, PORT, NGINX)?),
        By::Haproxy => peer = Some(Peer::haproxy(server, PORT, HAPROXY)?),
    }
    if peer.is_none() {
        _listener = Some(server.enter(|| server::listen(PORT))?);
    }
    receive_in_thread(client, UPLINK, Side::Client)?;
    let receiver = receive_in_thread(server, NIC, Side::Server)?;
    let answering =
        daemon.as_ref().map(|daemon| &daemon.process).or(peer.as_ref().map(|peer| &peer.process));
    let used = || {
        anyhow::Ok(
            cpu_time(receiver)?
                + answering.map_or(Ok(Duration::ZERO), |process| process.cpu_time())?,
        )
    };
    let before = used()?;
    client.enter(|| {
        Side::Client
            .pin_thread()
            .and_then(|()| (0..BATCHES).try_for_each(|_| refuse_batch(expected)))
    })?;
    Ok((used()? - before).as_secs_f64() * 1e6 / (BATCH * BATCHES) as f64)
}

pub fn run(rounds: usize) -> Result<()> {
    let runs = interleave(rounds, &SUBJECTS, trial)?;
    print_header(&["refusal", "µs of the host's CPU per connection"]);
    for ((name, ..), runs) in SUBJECTS.iter().zip(&runs) {
        print_row(&[(*name).into(), Figures::of(runs, |micros| *micros).and_highest(1)]);
    }
    Ok(())
}
