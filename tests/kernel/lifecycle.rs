//! The daemon from start to stop, with real connections. `cargo xtask vm` runs these on older kernels.

use std::{fs, net::UdpSocket, thread::sleep};

use anyhow::Result;
use lab::{
    daemon::{Files, shedder},
    endurance,
    host::{NIC, address, output},
    millis, packets, secs, server, wait_until,
    wire::{self, attached_program},
};
use rustix::process::Signal;
use shedder_common::Tier;

use crate::rig::{PORT, Rig, assert_has, at, manual, outcome, tiers_connecting, together};

crate::tests![
    exactly_the_right_tiers_connect_by_dscp_port_and_source,
    everything_else_is_unharmed_at_keep_tier_0,
    a_stopped_or_killed_daemon_admits_everything_within_the_lease,
    overrides_and_pauses_end_at_their_time_and_outlast_what_they_should,
    a_reload_switches_rules_and_a_bad_file_changes_nothing,
    reloads_and_pinned_restarts_lose_nothing,
    unknown_pinned_layouts_are_replaced_and_a_failed_upgrade_changes_nothing,
    a_recreated_interface_is_protected_again,
    exec_marks_a_command_and_cleans_up,
];

fn exactly_the_right_tiers_connect_by_dscp_port_and_source() -> Result<()> {
    let rig = Rig::new(packets::CONFIG, &[])?;
    let _listeners = [8080, 8000, 8001, 8002, 8003].map(|port| rig.listen(port));
    // The port, the client's host number, its mark, and the tier that follows.
    let mut ways = vec![(8080, 3, Some(Tier::P0), Tier::P2), (8000, 5, None, Tier::P3)];
    ways.extend(
        Tier::ALL
            .iter()
            .flat_map(|&tier| [(8080, 2, Some(tier), tier), (8000 + tier as u16, 3, None, tier)]),
    );
    for keep in Tier::ALL {
        rig.daemon.run(&format!("override --keep-tier {} --for 1m", keep.index()))?;
        for v6 in [false, true] {
            let connected = together(&ways, |&(port, host, mark, _)| {
                wire::connect(&rig.pair.client, at(v6, port), Some(address(v6, host)), mark).is_ok()
            });
            assert_eq!(
                connected,
                ways.iter().map(|way| way.3 <= keep).collect::<Vec<_>>(),
                "keep-tier {keep}, IPv6 {v6}"
            );
        }
    }
    let status: serde_json::Value = serde_json::from_str(&rig.daemon.run("status --json")?)?;
    assert_eq!(
        status["interfaces"],
        serde_json::json!([{"name": NIC, "attached": true, "mode": "native"}])
    );
    let p3 = &status["services"][0]["tiers"][3];
    assert_eq!((&p3["tier"], &p3["admitted"], &p3["shed"]), (&"P3".into(), &6.into(), &18.into()));
    assert_has(
        &rig.scrape()?,
        &[
            "shedder_shed_total{service=\"shop\",tier=\"P3\"} 18\n",
            "shedder_keep_tier{service=\"shop\"} 3\n",
        ],
    );
    Ok(())
}

fn everything_else_is_unharmed_at_keep_tier_0() -> Result<()> {
    let rig = Rig::new(packets::CONFIG, &[])?;
    let (client, server) = (&rig.pair.client, &rig.pair.server);
    let _listeners = (rig.listen(8003)?, rig.listen(8081)?, client.enter(|| server::listen(8003))?);
    let steady = endurance::under_traffic(&rig.pair, || {
        rig.daemon.keep(Tier::P0)?;
        for v6 in [false, true] {
            assert!(wire::connect(client, at(v6, 8003), None, None).is_err());
            wire::connect(client, at(v6, 8081), None, Some(Tier::P3))?;
            wire::connect(client, at(v6, 8003), Some(address(v6, 4)), Some(Tier::P3))?;
            wire::connect(server, (address(v6, 2), 8003).into(), None, None)?;

            let (resolver, asker) = (
                client.enter(|| UdpSocket::bind((address(v6, 2), 53)))?,
                server.enter(|| UdpSocket::bind(at(v6, 0)))?,
            );
            asker.set_read_timeout(Some(secs(5)))?;
            resolver.send_to(b"answer", asker.local_addr()?)?;
            assert_eq!(asker.recv(&mut [0; 16])?, 6);
        }
        Ok(())
    })?;
    assert!(steady.bytes > 0 && steady.p0_connections > 0);
    assert_eq!(rig.daemon.service()?.exempt, 2);
    Ok(())
}

fn a_stopped_or_killed_daemon_admits_everything_within_the_lease() -> Result<()> {
    let flags = ["--pin", "/sys/fs/bpf/lease"];
    let mut rig = Rig::new(&manual(""), &flags)?;
    let _listener = rig.listen(PORT)?;
    rig.daemon.keep(Tier::P0)?;
    sleep(millis(2200));
    for signal in [Signal::STOP, Signal::KILL] {
        assert_eq!(rig.tiers_connecting(), 1, "a running daemon renews its lease");
        rig.daemon.process.signal(signal)?;
        sleep(millis(2050));
        assert!(attached_program(&rig.pair.server, NIC)?.is_some());
        assert_eq!(rig.tiers_connecting(), 4, "after {signal:?}");
        if signal == Signal::STOP {
            rig.daemon.process.signal(Signal::CONT)?;
            wait_until("it sheds again", secs(5), || Ok(rig.connect(Tier::P1).is_err()))?;
        }
    }
    assert_has(
        &output(rig.pair.server.command(shedder()).arg("detach").args(flags))?,
        &["detached from 1 interface"],
    );
    assert!(!fs::exists(flags[1])?);

    for signal in [Signal::KILL, Signal::INT, Signal::TERM] {
        rig.daemon.restart(&rig.pair.server, &[])?;
        assert_eq!(rig.daemon.process.stop(signal)?.success(), signal != Signal::KILL);
        wait_until("it is detached", secs(2), || {
            Ok(attached_program(&rig.pair.server, NIC)?.is_none())
        })?;
    }
    assert!(!rig.daemon.files.path("control.sock").exists());
    Ok(())
}

fn overrides_and_pauses_end_at_their_time_and_outlast_what_they_should() -> Result<()> {
    let second =
        format!("[[service]]\nname = \"other\"\nports = [81]\n{}", lab::daemon::NO_SIGNALS);
    let mut rig = Rig::new(&(manual("") + &second), &[])?;
    let _listeners = (rig.listen(PORT)?, rig.listen(81)?);
    rig.daemon.run("override --keep-tier p1 --for 1h --service web")?;
    rig.daemon.run("reload")?;
    assert_eq!((rig.tiers_connecting(), tiers_connecting(&rig.pair.client, at(false, 81))), (2, 4));
    assert_eq!(
        outcome(&mut rig.daemon.command("override --keep-tier 1 --for 1s --service wbe"))?.0,
        Some(2)
    );

    rig.daemon.run("pause --for 2s")?;
    assert_eq!(rig.tiers_connecting(), 4);
    rig.daemon.wait_until("the pause ends", secs(5), |service| service.keep_tier == 1)?;
    rig.daemon.run("override --keep-tier 0 --for 500ms")?;
    rig.daemon.wait_until("the override ends", secs(5), |service| {
        service.overridden.is_none() && !service.shedding
    })?;

    rig.daemon.run("pause")?;
    rig.daemon.process.stop(Signal::KILL)?;
    rig.daemon.restart(&rig.pair.server, &[])?;
    rig.daemon.keep(Tier::P0)?;
    assert!(rig.daemon.status()?.paused && rig.tiers_connecting() == 4);
    rig.daemon.run("resume")?;
    assert_eq!(rig.tiers_connecting(), 1);
    rig.daemon.run("override --clear")?;
    assert_eq!(rig.tiers_connecting(), 4);
    Ok(())
}

fn a_reload_switches_rules_and_a_bad_file_changes_nothing() -> Result<()> {
    let rig = Rig::new(&manual(""), &[])?;
    let (_listener, program) = (rig.listen(PORT)?, attached_program(&rig.pair.server, NIC)?);
    rig.daemon.keep(Tier::P1)?;
    rig.daemon.files.configure(&manual("law = \"lader\""))?;
    let (status, text) = outcome(&mut rig.daemon.command("reload"))?;
    assert_has(&text, &["not reloaded", "line 6", "\"lader\"", "adaptive, ladder"]);
    assert_eq!((status, rig.tiers_connecting()), (Some(2), 2));
    assert_has(&rig.daemon.run("status")?, &["warning: the configuration was not reloaded"]);

    rig.daemon.files.configure(&manual("dry-run = true"))?;
    rig.daemon.process.signal(Signal::HUP)?;
    wait_until("it has reloaded", secs(10), || Ok(rig.daemon.status()?.reloads == 1))?;
    assert_eq!(rig.tiers_connecting(), 4);
    let p3 = &rig.daemon.service()?.tiers[3];
    assert_eq!((p3.admitted, p3.shed, p3.would_shed), (0, 1, 1));
    assert_eq!(attached_program(&rig.pair.server, NIC)?, program);
    Ok(())
}

fn reloads_and_pinned_restarts_lose_nothing() -> Result<()> {
    endurance::churn(12, 4).map(|steady| assert!(steady.p0_connections > 0 && steady.bytes > 0))
}

fn unknown_pinned_layouts_are_replaced_and_a_failed_upgrade_changes_nothing() -> Result<()> {
    let flags = ["--pin", "/sys/fs/bpf/upgrade"];
    let mut rig = Rig::new(&manual(""), &flags)?;
    let (_listener, server) = (rig.listen(PORT)?, &rig.pair.server);
    rig.connect(Tier::P1)?;
    let (link, program) = (wire::pinned_link_id(flags[1])?, attached_program(server, NIC)?);
    let rival = Files::new(&manual(""))?;
    assert_has(
        &outcome(rival.run(server.command(shedder()), &flags)?.args(["--metrics", "off"]))?.1,
        &["a running daemon is using"],
    );
    rig.daemon.process.stop(Signal::TERM)?;

    rival.configure(&format!("interfaces = [\"{NIC}\", \"gone0\"]\n{}", manual("")))?;
    assert_eq!(outcome(&mut rival.run(server.command(shedder()), &flags)?)?.0, Some(1));
    assert_eq!(attached_program(server, NIC)?, program);
    rig.connect(Tier::P1)?;
    rig.daemon.restart(server, &flags)?;
    assert_eq!(rig.daemon.service()?.tiers[1].admitted, 2, "the old program kept counting");

    // A layout from a later release, then one whose maps are not what their names say.
    let layout = |name: &str| format!("{}/{name}", flags[1]);
    for (from, to) in [("layout-2", "layout-99"), ("layout-2/UNPARSED", "layout-2/COUNTERS")] {
        rig.connect(Tier::P1)?;
        rig.daemon.process.stop(Signal::TERM)?;
        fs::rename(layout(from), layout(to))?;
        rig.daemon.restart(server, &flags)?;
        assert_eq!(
            (rig.daemon.service()?.tiers[1].admitted, wire::pinned_link_id(flags[1])?),
            (0, link)
        );
    }
    assert!(!fs::exists(layout("layout-99"))?);
    assert_has(&rig.daemon.log(), &["a layout that this release does not know"]);
    Ok(())
}

fn a_recreated_interface_is_protected_again() -> Result<()> {
    for flags in [&[][..], &["--pin", "/sys/fs/bpf/recreated"]] {
        let rig = Rig::new(&manual(""), flags)?;
        let _listener = rig.listen(PORT)?;
        rig.daemon.keep(Tier::P1)?;
        rig.pair.server.sh(&format!("ip link delete {NIC}"))?;
        assert!(!rig.daemon.status()?.interfaces[0].attached);
        assert_has(&rig.daemon.run("status")?, &["nic0 DETACHED", "there is no interface nic0"]);
        rig.pair.plug_in()?;
        wait_until("it is attached", secs(2), || {
            Ok(attached_program(&rig.pair.server, NIC)?.is_some())
        })?;
        assert!(rig.daemon.status()?.interfaces[0].attached);
        assert_eq!(rig.tiers_connecting(), 2);
    }
    Ok(())
}

fn exec_marks_a_command_and_cleans_up() -> Result<()> {
    let rig = Rig::new(&manual(""), &[])?;
    let mut command = rig.pair.client.command(shedder());
    command.args(["exec", "--tier", "P3", "--"]).arg(lab::binary("shedder-lab")).args([
        "call",
        "192.0.2.1:8080",
        "P0",
    ]);
    let listener = rig.listen(PORT)?;
    let mut caller = lab::host::Process::spawn(&mut command)?;
    drop(listener.accept()?);
    assert!(caller.0.wait()?.success());
    assert_eq!(
        rig.daemon.service()?.tiers.iter().map(|tier| tier.admitted).collect::<Vec<_>>(),
        [0, 0, 0, 1]
    );
    let root = shedder::procfs::cgroup::Hierarchies::under("/sys/fs/cgroup".as_ref())
        .unified
        .expect("cgroup2");
    let own = fs::read_to_string("/proc/self/cgroup")?;
    let parent = root.join(shedder::procfs::parse::membership(&own, "").unwrap_or_default());
    assert!(!parent.join(format!("shedder-exec-{}", caller.0.id())).exists());
    Ok(())
}
