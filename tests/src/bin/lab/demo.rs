//! One server under a tenfold spike, without shedder and with it.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Instant,
};

use anyhow::{Result, ensure};
use lab::{
    daemon::Daemon,
    host::{Pair, address},
    load::{DEADLINE, Load, Records, mix},
    millis, secs,
    server::{Server, Style},
};
use shedder::text;
use shedder_common::Tier;

use crate::bench::{CAPACITY, CONFIG, PORT};

const CALM: u64 = 2;
const SPIKE: u64 = 12;

pub fn run() -> Result<()> {
    let interrupted = catch_interrupt()?;
    println!(
        "A server that manages {CAPACITY} requests a second gets {} for {SPIKE} s, in a network namespace of its own.\n\
         A request counts as served if it is answered within {DEADLINE:?}.",
        CAPACITY * 10.0
    );
    let without = trial(false, interrupted)?;
    let with = trial(true, interrupted)?;

    let spike = secs(CALM)..secs(CALM + SPIKE);
    let [before, after] = [&without, &with].map(|records| records.by_tier(spike.clone()));
    let rows = Tier::ALL.map(|tier| {
        let [before, after] = [before, after].map(|tiers| tiers[tier.index()]);
        let [served_before, served_after] =
            [before, after].map(|summary| format!("{:.1}%", 100.0 * summary.share()));
        let [p99_before, p99_after] = [before, after]
            .map(|summary| summary.p99.map_or("-".into(), |p99| format!("{} ms", p99.as_millis())));
        [
            tier.to_string(),
            (after.offered as u64 / SPIKE).to_string(),
            served_before,
            p99_before,
            served_after,
            p99_after,
        ]
    });
    println!("\nFrom the first instant of the spike to its end:\n");
    println!(
        "{}",
        text::table(
            "  ",
            ["tier", "offered/s", "served without", "p99", "served with shedder", "p99"],
            &rows
        )
    );
    let [before, after] =
        [without, with].map(|records| 100.0 * records.goodput(spike.clone()) / CAPACITY);
    println!("Goodput was {before:.0}% of capacity without shedder, and {after:.0}% with it.");
    Ok(())
}

/// Lets Ctrl-C unwind, so that temporary files are removed.
fn catch_interrupt() -> Result<&'static AtomicBool> {
    static INTERRUPTED: AtomicBool = AtomicBool::new(false);
    extern "C" fn note(_: i32) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the handler only stores to an atomic.
        let earlier = unsafe { libc::signal(signal, note as *const () as libc::sighandler_t) };
        ensure!(earlier != libc::SIG_ERR);
    }
    Ok(&INTERRUPTED)
}

fn trial(protected: bool, interrupted: &AtomicBool) -> Result<Records> {
    println!("\n{}:", if protected { "With shedder" } else { "Without shedder" });
    let Pair { client, server } = Pair::new()?;
    let _server = Server::start(&server, Style::Backlog, PORT, CAPACITY)?;
    let daemon = protected.then(|| Daemon::start(&server, CONFIG, &[])).transpose()?;
    if let Some(daemon) = &daemon {
        println!(
            "  watch it with: sudo {} top --socket {}",
            lab::daemon::shedder().display(),
            daemon.files.path("control.sock").display()
        );
    }
    let mut diag = server.enter(shedder::sockets::Diag::open)?;
    let load = Load::new(
        (address(false, 1), PORT).into(),
        &[(secs(CALM), mix(CAPACITY, 0.7)), (secs(SPIKE), mix(CAPACITY, 10.0))],
    );
    let (start, client) = (Instant::now(), thread::spawn(move || load.run(&client)));
    for second in (1..CALM + SPIKE).step_by(2) {
        while start.elapsed() < secs(second) {
            ensure!(!interrupted.load(Ordering::Relaxed), "interrupted");
            thread::sleep(millis(20));
        }
        let waiting: u32 =
            diag.listeners(&(PORT..=PORT))?.iter().map(|listener| listener.queued).sum();
        let state = daemon
            .as_ref()
            .map(Daemon::service)
            .transpose()?
            .map(|service| format!("; {}", service.state()));
        let load = if second < CALM { "0.7" } else { " 10" };
        println!(
            "  {second:2} s  load {load}×  {waiting:4} connections waiting{}",
            state.unwrap_or_default()
        );
    }
    client.join().expect("the client does not panic")
}
