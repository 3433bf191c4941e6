//! What P0 and the counters lose when an earlier release hands over in an overload.

use std::{path::Path, thread};

use anyhow::{Context, Result};
use lab::{
    daemon::{Daemon, Files},
    host::{Pair, Process, address, output},
    load::{Load, mix},
    secs,
    server::{Server, Style},
    wait_until,
};
use rustix::process::Signal;

use super::{CONFIG, PORT, print_header, print_row};

const CAPACITY: f64 = 400.0;

fn trial(earlier: &Path, round: usize) -> Result<Vec<String>> {
    let (Pair { client, server }, files) = (&Pair::new()?, Files::new(CONFIG)?);
    let _server = Server::start(server, Style::Eager, PORT, CAPACITY)?;
    let flags = ["--pin", &format!("/sys/fs/bpf/upgrade{round}")];
    let process = Process::spawn(&mut files.run(server.command(earlier), &flags)?)?;
    let mut daemon = Daemon { process, files };
    let mut status = server.command(earlier);
    status.args(["status", "--json", "--socket"]).arg(daemon.files.path("control.sock"));
    wait_until("the earlier release answers", secs(60), || Ok(output(&mut status).is_ok()))?;

    let phases = [(secs(3), mix(CAPACITY, 0.7)), (secs(9), mix(CAPACITY, 4.0))];
    let load = Load::new((address(false, 1), PORT).into(), &phases);
    let (records, shed_before, shed_after) = thread::scope(|scope| {
        let loading = scope.spawn(|| load.run(client));
        thread::sleep(secs(6));
        let before: serde_json::Value = serde_json::from_str(&output(&mut status)?)?;
        let shed = before["services"][0]["tiers"][3]["shed"].as_u64().context("no counter")?;
        daemon.process.stop(Signal::TERM)?;
        daemon.restart(server, &flags)?;
        let after = daemon.service()?.tiers[3].shed;
        anyhow::Ok((loading.join().expect("no panic")?, shed, after))
    })?;
    let [p0, p1, ..] = records.by_tier(secs(6)..secs(12));
    let all = records.by_tier(secs(0)..secs(12))[0].offered;
    Ok(vec![
        round.to_string(),
        format!("{} of {}", p0.served, p0.offered),
        format!("{} of {}", p1.served, p1.offered),
        format!("{} of {all}", daemon.service()?.tiers[0].admitted),
        format!("{shed_before}, {shed_after}"),
    ])
}

pub fn run(rounds: usize, earlier: Option<&Path>) -> Result<()> {
    let earlier = earlier.context("name the earlier release's binary with --earlier")?;
    print_header(&[
        "round",
        "P0 served since",
        "P1",
        "P0 counted in all",
        "P3 refused before, after",
    ]);
    (1..=rounds).try_for_each(|round| trial(earlier, round).map(|row| print_row(&row)))
}
