//! One server under a tenfold spike: without shedder, with it, and with it over kept-alive pools.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Instant,
};

use anyhow::{Result, ensure};
use lab::{
    daemon::Daemon,
    host::Pair,
    load::{Connections, DEADLINE, Load, Records, mix},
    millis, secs,
    servers::{Kind, PORT, Running, Spec, threads::Quirk},
};
use shedder::text;
use shedder_common::Tier;

const CALM: u64 = 2;
const SPIKE: u64 = 6;
const SERVER: Spec = Spec { kind: Kind::Threads(Quirk::None), workers: 5, cost: millis(25) };
const CAPACITY: f64 = SERVER.workers as f64 / SERVER.cost.as_secs_f64();

pub fn run() -> Result<()> {
    let interrupted = catch_interrupt()?;
    println!(
        "A server that manages {CAPACITY:.0} requests a second, and queues the rest inside itself, gets {:.0} for {SPIKE} s.\n\
         It has a network namespace of its own. A request counts as served if it is answered within {DEADLINE:?}.",
        CAPACITY * 10.0
    );
    println!("\nWithout shedder:");
    let without = trial(None, Connections::OnePerRequest, interrupted)?;
    println!("\nWith shedder, which is told the port and nothing else:");
    let with = trial(Some("connections"), Connections::OnePerRequest, interrupted)?;
    println!("\nOver kept-alive pools, with `shed = \"requests\"`:");
    let pooled = trial(Some("requests"), Connections::KeptAlive, interrupted)?;

    let (spike, trials) = (secs(CALM)..secs(CALM + SPIKE), [without, with, pooled]);
    let row = |name: String, cell: &dyn Fn(&Records) -> String| {
        let [without, with, pooled] = trials.each_ref().map(cell);
        [name, without, with, pooled]
    };
    let of_tier = |tier: Tier| {
        row(format!("{tier} served"), &|records| {
            let summary = records.by_tier(spike.clone())[tier.index()];
            let p99 =
                summary.p99.map_or(String::new(), |p99| format!(", p99 {} ms", p99.as_millis()));
            format!("{:.1}%{p99}", 100.0 * summary.share())
        })
    };
    let mut rows = Tier::ALL.map(of_tier).to_vec();
    rows.push(row("goodput".into(), &|records| {
        format!("{:.0}%", 100.0 * records.goodput(spike.clone()) / CAPACITY)
    }));
    println!("\nFrom the first instant of the spike to its end:\n");
    print!(
        "{}",
        text::table("  ", ["", "without shedder", "with shedder", "and kept alive"], &rows)
    );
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

/// `shed` is what a daemon sheds, if there is one.
fn trial(
    shed: Option<&str>,
    connections: Connections,
    interrupted: &AtomicBool,
) -> Result<Records> {
    let pair = Pair::new()?;
    let _server = Running::start(SERVER, &pair)?;
    let config = |shed| {
        format!(
            "trust-dscp = ['192.0.2.2']\n[[service]]\nname = 'web'\nports = [{PORT}]\nshed = '{shed}'"
        )
    };
    let daemon = shed.map(|shed| Daemon::start(&pair.server, &config(shed), &[])).transpose()?;
    if let Some(daemon) = &daemon {
        let (shedder, socket) = (lab::daemon::shedder(), daemon.files.path("control.sock"));
        println!("  watch it with: sudo {} top --socket {}", shedder.display(), socket.display());
    }
    let phases = [(secs(CALM), mix(CAPACITY, 0.7)), (secs(SPIKE), mix(CAPACITY, 10.0))];
    let (load, client) = (Load { connections, ..SERVER.load(&phases) }, pair.client);
    let (start, client) = (Instant::now(), thread::spawn(move || load.run(&client)));
    for second in (1..CALM + SPIKE).step_by(2) {
        while start.elapsed() < secs(second) {
            ensure!(!interrupted.load(Ordering::Relaxed), "interrupted");
            thread::sleep(millis(20));
        }
        let service = daemon.as_ref().map(Daemon::service).transpose()?;
        let state = service.map_or(String::new(), |it| format!("  {}: {}", it.state(), it.cause));
        println!("  {second} s  load {}×{state}", if second < CALM { "0.7" } else { " 10" });
    }
    let records = client.join().expect("the client does not panic")?;
    if let Some(daemon) = daemon.filter(|_| connections == Connections::OnePerRequest) {
        println!("\n  $ shedder incidents");
        daemon.run("incidents")?.lines().for_each(|line| println!("  {line}"));
    }
    Ok(records)
}
