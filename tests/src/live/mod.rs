//! A workload on real sockets and the real clock, behind a real daemon.
//!
//! Its requests and the queueing inside its server are those of the simulation. Nothing else is.

mod client;
mod server;

use std::{
    io::Write,
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
pub use server::serve;
use shedder::status::TierStatus;

use crate::{
    binary,
    daemon::Daemon,
    host::{Pair, Process, Side},
    load::raise_descriptor_limit,
    millis,
    peers::wait_for_listener,
    workload::{Network, Outcome, PORT, Workload},
};

const CLIENTS: &str = "192.0.2.0/24";

/// A workload's hosts and server, ready to start.
pub struct Live {
    workload: Workload,
    /// Until it is due, how long a daemon takes to start.
    late_daemon: Option<Duration>,
    daemon: Option<Daemon>,
    server: Process,
    pair: Pair,
}

impl Live {
    /// The workload of this name or seed, as it would be over a veth pair.
    pub fn workload(name: &str) -> Result<Workload> {
        let mut workload = Workload::called(name)?;
        workload.network.round_trip = Network::default().round_trip;
        ensure!(workload.network == Network::default(), "only the simulation has {name}'s network");
        ensure!(!workload.computes || workload.workers == 1, "{name} needs more than one CPU");
        Ok(workload)
    }

    pub fn prepare(name: &str, has_shedder: bool) -> Result<Self> {
        raise_descriptor_limit()?;
        let (workload, pair) = (Self::workload(name)?, Pair::new()?);
        // Or connecting slows down once half of the ports are in TIME_WAIT.
        pair.client.sysctl("ipv4/tcp_max_tw_buckets", "1000")?;
        let mut command = pair.server.command(binary("shedder-lab"));
        let server = Process::spawn(
            Side::Server.pin(command.args(["serve-workload", name]).stdin(Stdio::piped())),
        )?;
        wait_for_listener(&pair.server, PORT)?;
        let began = Instant::now();
        let start = || Daemon::start(&pair.server, &workload.config(CLIENTS), &[]);
        let mut daemon = has_shedder.then(start).transpose()?;
        let took = began.elapsed();
        let late_daemon = daemon.take_if(|_| workload.daemon_starts > 0.0).map(|_| took);
        Ok(Self { workload, late_daemon, daemon, server, pair })
    }

    /// Only the fates' latencies are known, and the daemon's log and counts.
    pub fn run(&mut self) -> Result<Outcome> {
        let Self { workload, late_daemon, daemon, server, pair } = self;
        let requests = workload.requests();
        writeln!(server.0.stdin.as_mut().context("no standard input")?)?;
        let start = Instant::now() + LEAD;
        let fates = thread::scope(|scope| {
            let ask =
                || Side::Client.pin_thread().and_then(|()| client::run(workload, requests, start));
            let clients = scope.spawn(|| pair.client.enter(ask));
            if let Some(lead) = late_daemon {
                thread::sleep(
                    (LEAD + Duration::from_secs_f64(workload.daemon_starts)).saturating_sub(*lead),
                );
                *daemon = Some(Daemon::start(&pair.server, &workload.config(CLIENTS), &[])?);
            }
            clients.join().expect("no panic")
        })?;
        ensure!(server.0.try_wait()?.is_none(), "the server has ended");
        let Some(daemon) = daemon else { return Ok(Outcome { fates, ..Outcome::default() }) };
        let tiers = daemon.service()?.tiers;
        let evicted = tiers.iter().map(|tier| tier.evicted as usize).sum();
        let refused =
            |it: &TierStatus| it.shed + it.requests_shed + it.retries_admitted - it.retries;
        let counted_refusals = tiers.iter().map(refused).sum();
        Ok(Outcome { fates, evicted, counted_refusals, log: daemon.log(), ..Outcome::default() })
    }
}

/// From the line on the server's standard input to the workload's start.
const LEAD: Duration = millis(100);
