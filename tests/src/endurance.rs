//! Traffic that must never fail, and the trials that the tests run briefly and the soak at length.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use shedder::datapath::test_run;
use shedder_common::Tier;

use crate::{
    daemon::{Daemon, NO_SIGNALS},
    frame::Frame,
    host::{NIC, Pair, address},
    load::DEADLINE,
    millis, server, wire,
};

pub const PORT: u16 = 8080;

/// What got through.
#[derive(Debug)]
pub struct Steady {
    pub p0_connections: u64,
    pub bytes: u64,
}

fn echo(listener: &TcpListener) {
    thread::scope(|scope| {
        for stream in listener.incoming().map_while(Result::ok) {
            scope.spawn(move || std::io::copy(&mut &stream, &mut &stream));
        }
    });
}

/// Runs `disturb` beside a stream of P0 connections and one long P3 transfer, and fails if either does.
/// Nothing may be shed when it is called.
pub fn under_traffic(pair: &Pair, disturb: impl FnOnce() -> Result<()>) -> Result<Steady> {
    let target: SocketAddr = (address(false, 1), PORT).into();
    let (listener, is_over) = (pair.server.enter(|| server::listen(PORT))?, AtomicBool::new(false));
    let long = wire::connect(&pair.client, target, None, Some(Tier::P3))?;
    let rounds = || {
        (0_u64..)
            .take_while(|_| !is_over.load(Ordering::Relaxed))
            .inspect(|_| thread::sleep(millis(10)))
    };
    let connect = || {
        rounds().try_fold(0, |count, round| {
            let mut socket = wire::socket(target, None, Some(Tier::P0))?;
            socket.connect_timeout(&target.into(), DEADLINE).context("a P0 connection failed")?;
            socket.write_all(&round.to_be_bytes())?;
            socket.read_exact(&mut [0; 8])?;
            anyhow::Ok(count + 1)
        })
    };
    let transfer = || {
        // Closed at the end, which ends its echo.
        let mut long = long;
        rounds().try_fold(0, |bytes, round| {
            let (mut sent, mut received) = ([0; 16 << 10], [0; 16 << 10]);
            fastrand::Rng::with_seed(round).fill(&mut sent);
            long.write_all(&sent)
                .and_then(|()| long.read_exact(&mut received))
                .context("the long transfer broke")?;
            ensure!(sent == received, "the long transfer was corrupted");
            Ok(bytes + sent.len() as u64)
        })
    };
    thread::scope(|scope| {
        scope.spawn(|| echo(&listener));
        let (connections, bytes) =
            (scope.spawn(|| pair.client.enter(connect)), scope.spawn(transfer));
        let disturbed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(disturb));
        is_over.store(true, Ordering::Relaxed);
        let (connections, bytes) =
            (connections.join().expect("no panic"), bytes.join().expect("no panic"));
        // Ends the echo server's accept.
        socket2::SockRef::from(&listener).shutdown(std::net::Shutdown::Both)?;
        disturbed.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok(Steady { p0_connections: connections?, bytes: bytes? })
    })
}

/// The client is P0 under either, but under one's port table with the other's trust it would be P3.
fn two_configs() -> [String; 2] {
    let service =
        |tier| format!("[[service]]\nname = \"echo\"\nports = [\"{PORT}={tier}\"]\n{NO_SIGNALS}\n");
    let other = format!("[[service]]\nname = \"added\"\nports = [81]\n{NO_SIGNALS}\n");
    [format!("trust-dscp = [\"192.0.2.2\"]\n{}", service(Tier::P3)), other + &service(Tier::P0)]
}

/// Reloads and restarts a pinned daemon at keep-tier 0, checking counters and the link after each.
pub fn churn(reloads: usize, restarts: usize) -> Result<Steady> {
    let (pair, configs, flags) = (Pair::new()?, two_configs(), ["--pin", "/sys/fs/bpf/churn"]);
    let mut daemon = Daemon::start(&pair.server, &configs[0], &flags)?;
    let link_id = || crate::wire::pinned_link_id(flags[1]);
    let (first_link, mut admitted) = (link_id()?, 0);
    let mut check = |daemon: &Daemon| {
        let echo = daemon
            .status()?
            .services
            .into_iter()
            .find(|service| service.name == "echo")
            .context("no service")?;
        ensure!(echo.tiers[0].admitted >= admitted, "a counter went backwards");
        ensure!(echo.keep_tier == 0, "the override was lost");
        admitted = echo.tiers[0].admitted;
        ensure!(link_id()? == first_link, "the link was replaced");
        Ok(())
    };
    let steady = under_traffic(&pair, || {
        daemon.keep(Tier::P0)?;
        for round in 1..=reloads {
            daemon.files.configure(&configs[round % 2])?;
            daemon.run("reload")?;
            check(&daemon)?;
        }
        for round in 1..=restarts {
            daemon.process.stop([Signal::TERM, Signal::KILL][round % 2])?;
            ensure!(
                wire::attached_program(&pair.server, NIC)?.is_some(),
                "the program was detached"
            );
            daemon.files.configure(&configs[round / 2 % 2])?;
            daemon.restart(&pair.server, &flags)?;
            daemon.keep(Tier::P0)?;
            check(&daemon)?;
        }
        Ok(())
    })?;
    let counted =
        daemon.status()?.services.iter().map(|service| service.tiers[0].admitted).sum::<u64>();
    ensure!(
        counted >= steady.p0_connections,
        "{counted} of {} connections were counted",
        steady.p0_connections
    );
    daemon.process.stop(Signal::TERM)?;
    shedder::datapath::detach(flags[1].as_ref())?;
    Ok(steady)
}

/// Passes SYNs from `count` different sources through a daemon's program at keep-tier 1, checking every
/// verdict. Returns the daemon's resident megabytes and its maps' bytes, after a tenth and at the end.
pub fn distinct_sources(count: u32) -> Result<[(f64, u64); 2]> {
    let pair = Pair::new()?;
    let config = format!(
        "trust-dscp = [\"0.0.0.0/0\"]\n[[service]]\nname = \"web\"\nports = [{PORT}]\n{NO_SIGNALS}"
    );
    let daemon = Daemon::start(&pair.server, &config, &[])?;
    daemon.keep(Tier::P1)?;
    let program = wire::open_attached_program(&pair.server, NIC)?;
    let mut frames = Tier::ALL.map(|tier| Frame::syn(false, PORT).marked(tier).bytes());
    let mut send = |numbers: std::ops::Range<u32>| {
        for number in numbers {
            let frame = &mut frames[number as usize % 4];
            frame[26..30].copy_from_slice(&(0x0a00_0000 + number).to_be_bytes());
            let action = test_run(&program, frame, &mut [], 1)?.action;
            ensure!(
                action == if number % 4 < 2 { wire::XDP_PASS } else { wire::XDP_DROP },
                "SYN {number} got action {action}"
            );
        }
        Ok((daemon.process.resident_megabytes()?, daemon.process.locked_bpf_bytes()?))
    };
    let memory = [send(0..count / 10)?, send(count / 10..count)?];
    let counted: Vec<_> =
        daemon.service()?.tiers.iter().map(|tier| (tier.admitted, tier.shed)).collect();
    let each = u64::from(count / 4);
    ensure!(
        counted == [(each, 0), (each, 0), (0, each), (0, each)],
        "the counters are {counted:?}"
    );
    ensure!(
        memory[0].1 == memory[1].1 && memory[1].0 < memory[0].0 + 1.0,
        "memory grew: {memory:?}"
    );
    Ok(memory)
}
