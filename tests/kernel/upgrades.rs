//! What the first release stored, written here byte by byte as it did, and opened by this one.

use std::{fs, process::Command};

use anyhow::Result;
use aya::maps::{Array, PerCpuArray, PerCpuValues};
use lab::{
    daemon::{Daemon, Files, shedder},
    host::{Pair, output},
    source,
};
use rustix::process::Signal;
use shedder_common::Tier;

use crate::rig::{PORT, Rig, assert_has, manual};

crate::tests![
    the_first_releases_configurations_pause_file_and_pins_open_whole,
    the_last_of_256_services_keeps_its_counters
];

const PINS: &str = "/sys/fs/bpf/first-release";

/// Pins `entries` counters of `WORDS` words each. In `slot`, the first CPU's words count up from 100.
fn pin_counters<const WORDS: usize>(name: &str, entries: u32, slot: u32) -> Result<()> {
    let mut values = vec![[0; WORDS]; aya::util::nr_cpus().map_err(|(_, error)| error)?];
    values[0] = std::array::from_fn(|word| 100 + word as u64);
    let mut map = PerCpuArray::<_, [u64; WORDS]>::create(entries, 0)?;
    map.set(slot, PerCpuValues::try_from(values)?, 0)?;
    Ok(map.pin(format!("{PINS}/layout-1/{name}"))?)
}

fn the_first_releases_configurations_pause_file_and_pins_open_whole() -> Result<()> {
    for (file, parts) in [
        ("everything.toml", &["ladder law", "443/quic is P1", "quota reporting"][..]),
        ("first-release/containers.toml", &["cgroup: "]),
        ("first-release/postgres.toml", &["port 5432"]),
    ] {
        assert_has(
            &output(Command::new(shedder()).arg("check").arg(source("tests/fixtures").join(file)))?,
            parts,
        );
    }

    fs::create_dir_all(format!("{PINS}/layout-1"))?;
    pin_counters::<42>("COUNTERS", 64, 63)?;
    pin_counters::<16>("GROUP_COUNTERS", 256, 2)?;
    pin_counters::<1>("UNPARSED", 1, 0)?;
    let mut names = Array::<_, [u8; 128]>::create(64 + 256, 0)?;
    for (slot, name) in [(63, &b"web"[..]), (64 + 2, b"reports")] {
        names.set(slot, std::array::from_fn(|at| name.get(at).copied().unwrap_or(0)), 0)?;
    }
    names.pin(format!("{PINS}/layout-1/NAMES"))?;
    let (pair, files) = (
        Pair::new()?,
        Files::new(&manual("[[quota]]\nname = 'reports'\nsources = ['10.0.0.0/8']\nP0 = '5/s'"))?,
    );
    fs::write(files.path("control.sock.paused"), "2099-01-02T03:04:05.000Z\n")?;
    let daemon =
        Daemon::launch(&mut files.run(pair.server.command(shedder()), &["--pin", PINS])?, files)?;

    let mut rig = Rig { daemon, pair };
    // The second daemon opens what the first has migrated.
    rig.daemon.process.stop(Signal::TERM)?;
    assert!(!fs::exists(format!("{PINS}/layout-1"))?);
    rig.daemon.restart(&rig.pair.server, &["--pin", PINS])?;
    let _listener = rig.listen(PORT)?;
    rig.daemon.keep(Tier::P0)?;
    rig.connect(Tier::P3)?;
    let status = rig.daemon.status()?;
    let (web, until) = (&status.services[0], status.paused_until.clone().unwrap_or_default());
    let tiers: Vec<_> =
        web.tiers.iter().map(|it| [it.admitted, it.shed, it.would_shed, it.retries]).collect();
    assert_eq!(
        tiers,
        [[100, 101, 102, 103], [107, 108, 109, 110], [114, 115, 116, 117], [122, 122, 123, 124]]
    );
    assert_eq!(
        (web.exempt, web.replies.reset, web.replies.failed, status.unparsed),
        (128, 137, 140, 100)
    );
    assert_eq!(status.groups[0].tiers[0].claimed, 100 + 101 + 102 + 103);
    assert!(until.starts_with("2099-01-02T03:04:0"), "{until}");
    Ok(())
}

fn the_last_of_256_services_keeps_its_counters() -> Result<()> {
    let service =
        |number| format!("[[service]]\nname = 's{number:03}'\nports = [{}]\n", PORT - 255 + number);
    let flags = ["--pin", "/sys/fs/bpf/many"];
    let mut rig = Rig::new(&(0..256).map(service).collect::<String>(), &flags)?;
    let _listener = rig.listen(PORT)?;
    rig.connect(Tier::P2)?;
    rig.daemon.process.stop(Signal::TERM)?;
    rig.daemon.restart(&rig.pair.server, &flags)?;
    assert_eq!(rig.daemon.status()?.services[255].tiers[2].admitted, 1);
    Ok(())
}
