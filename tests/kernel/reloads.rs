//! A reload applies at once, or not at all.

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
};

use anyhow::{Context, Result, ensure};
use aya::{
    maps::MapInfo,
    programs::{Xdp, XdpMode},
};
use lab::{
    daemon::{Daemon, Files, NO_SIGNALS, shedder},
    endurance::under_traffic,
    host::{NIC, Pair},
    secs, wait_until,
    wire::{attached_program, pinned_link_id},
};
use shedder_common::Tier;

use crate::rig::{PORT, Rig, assert_has, at, manual, need, outcome, tiers_connecting};

crate::tests![
    twelve_quota_reloads_each_way_apply_at_once_under_traffic,
    a_reload_that_fails_at_any_step_leaves_the_old_state_whole,
    a_reload_that_cannot_set_a_sysctl_leaves_the_old_state_whole,
];

fn twelve_quota_reloads_each_way_apply_at_once_under_traffic() -> Result<()> {
    const CONNECTIONS: u64 = 20;
    let config =
        |p0| manual(&format!("[[quota]]\nname = \"q\"\nsources = [\"192.0.2.2\"]\nP0 = \"{p0}\""));
    let rig = Rig::new(&config("100%"), &[])?;
    let counts = || {
        let p0 = &rig.daemon.status()?.groups[0].tiers[0];
        anyhow::Ok((p0.claimed, p0.demoted))
    };
    let reload = |quota| {
        rig.daemon.files.configure(&config(quota))?;
        rig.daemon.run("reload")?;
        let (start, before) = (std::time::Instant::now(), counts()?);
        wait_until("more have come", secs(20), || Ok(counts()?.0 >= before.0 + CONNECTIONS))?;
        let after = counts()?;
        anyhow::Ok((after.0 - before.0, after.1 - before.1, start.elapsed()))
    };
    let steady = under_traffic(&rig.pair, || {
        for round in 1..=12 {
            let (claimed, demoted, elapsed) = reload("5/s")?;
            // A burst of three is allowed.
            let allowed = 4.0 + 5.0 * elapsed.as_secs_f64();
            assert!((claimed - demoted) as f64 <= allowed, "round {round}: {demoted} of {claimed}");
            assert_eq!(reload("100%")?.1, 0, "round {round}");
        }
        Ok(())
    });
    steady.map(drop)
}

/// It differs from the first configuration in every part that a reload changes.
fn changed(interfaces: &str) -> String {
    format!(
        "interfaces = [{interfaces}]\n[[service]]\nname = \"added\"\nports = [81]\ninherit = true\n{NO_SIGNALS}
         [[quota]]\nname = \"q\"\nsources = [\"192.0.2.2\"]\nP0 = \"0/s\""
    )
}

fn first() -> String {
    format!("interfaces = [\"{NIC}\"]\n{}", manual(""))
}

/// Checks that a reload of `config` fails for the reason `why`, with [`first`] still in force.
fn changes_nothing(rig: &Rig, config: &str, why: &str) -> Result<()> {
    let (daemon, server) = (&rig.daemon, &rig.pair.server);
    let _listeners = (rig.listen(PORT)?, rig.listen(81)?);
    daemon.keep(Tier::P1)?;
    let (before, program) = (daemon.status()?, attached_program(server, NIC)?);
    daemon.files.configure(config)?;
    let (code, text) = outcome(&mut daemon.command("reload"))?;
    assert_has(&text, &["not reloaded", why]);
    assert_ne!(code, Some(0));

    let connecting = [PORT, 81].map(|port| tiers_connecting(&rig.pair.client, at(false, port)));
    assert_eq!(connecting, [2, 4], "{why}");
    let after = daemon.status()?;
    assert_eq!((after.reloads, after.failed_reloads), (0, before.failed_reloads + 1));
    assert_eq!((after.services.len(), after.groups.len(), after.interfaces.len()), (1, 0, 1));
    assert_eq!(after.services[0].tiers[0].admitted, before.services[0].tiers[0].admitted + 1);
    assert_eq!(attached_program(server, NIC)?, program, "{why}");
    assert_eq!(attached_program(server, "free0")?, None, "{why}");
    assert_eq!(server.sh("cat /proc/sys/net/ipv4/tcp_reflect_tos")?, "0\n", "{why}");
    Ok(())
}

fn pair_with_spare_interfaces() -> Result<Pair> {
    let pair = Pair::new()?;
    pair.server.sysctl("ipv4/tcp_reflect_tos", "0")?;
    pair.server.sh("ip link add free0 type veth peer name taken0; ip tuntap add tun0 mode tun")?;
    Ok(pair)
}

/// Makes the kernel refuse the daemon's writes to its maps whose names begin so.
fn freeze(daemon: &Daemon, prefix: &str) -> Result<()> {
    const BPF_MAP_FREEZE: libc::c_int = 22;
    let id =
        |info: &String| info.lines().find_map(|it| it.strip_prefix("map_id:")?.trim().parse().ok());
    let ids: std::collections::BTreeSet<u32> =
        daemon.process.descriptors()?.iter().filter_map(id).collect();
    for id in ids {
        let map = MapInfo::from_id(id)?;
        if map.name().starts_with(prefix.as_bytes()) {
            let fd = map.fd()?;
            let raw = fd.as_fd().as_raw_fd();
            // SAFETY: the command's only attribute is a descriptor, and it is given with its size.
            let status =
                unsafe { libc::syscall(libc::SYS_bpf, BPF_MAP_FREEZE, &raw, size_of_val(&raw)) };
            ensure!(status == 0, io::Error::last_os_error());
        }
    }
    Ok(())
}

fn a_reload_that_fails_at_any_step_leaves_the_old_state_whole() -> Result<()> {
    let pair = pair_with_spare_interfaces()?;
    let flags = ["--pin", "/sys/fs/bpf/failed-reloads", "--mode", "native"];
    let mut rig = Rig { daemon: Daemon::start(&pair.server, &first(), &flags)?, pair };
    let mut helpers = aya::Ebpf::load(shedder::datapath::FLOOR)?;
    let other: &mut Xdp = helpers.program_mut("floor").context("no program")?.try_into()?;
    other.load()?;
    rig.pair.server.enter(|| other.attach("taken0", XdpMode::Skb))?;

    // Interfaces are taken in the order of their names, so free0 is attached before the next fails.
    for (interfaces, why) in [
        ("free0", "line 1"),
        ("", "names no interface"),
        ("\"free0\", \"gone0\"", "no interface gone0"),
        ("\"free0\", \"tun0\"", "no Ethernet header"),
        ("\"free0\", \"taken0\"", "taken0 in native mode: it already has the XDP program"),
    ] {
        changes_nothing(&rig, &changed(interfaces), why)?;
    }
    for (map, why) in [
        (".bss.settings", "cannot switch to the new rules"),
        (".bss.rules", "cannot write the new rules"),
    ] {
        freeze(&rig.daemon, map)?;
        changes_nothing(&rig, &changed("\"free0\""), why)?;
    }

    // The pins are the old ones too.
    let pinned = |daemon: &Daemon| {
        anyhow::Ok((daemon.service()?.tiers[0].admitted, pinned_link_id(flags[1])?))
    };
    let before = pinned(&rig.daemon)?;
    rig.daemon.files.configure(&first())?;
    rig.daemon.process.stop(rustix::process::Signal::KILL)?;
    rig.daemon.restart(&rig.pair.server, &flags)?;
    assert_eq!(pinned(&rig.daemon)?, before);
    Ok(())
}

fn a_reload_that_cannot_set_a_sysctl_leaves_the_old_state_whole() -> Result<()> {
    need(&["unshare", "mount"])?;
    let (pair, files) = (pair_with_spare_interfaces()?, Files::new(&first())?);
    // As under the packaged unit's ProtectKernelTunables.
    let script = "mount --bind -o ro /proc/sys /proc/sys && exec \"$@\"";
    let mut command = pair.server.command("unshare");
    command.args(["--mount", "sh", "-c", script, "sh"]).arg(shedder());
    let rig = Rig { daemon: Daemon::launch(&mut files.run(command, &[])?, files)?, pair };
    changes_nothing(&rig, &changed("\"free0\""), "tcp_reflect_tos")
}
