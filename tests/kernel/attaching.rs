//! Attaching, and failing to.

use std::io::{Read, Write};

use anyhow::{Context, Result};
use lab::{
    daemon::{AUTO, Daemon, Files, shedder},
    host::{Host, NIC, Pair, UPLINK},
    secs, server, wait_until,
    wire::{self, attached_program},
};
use rustix::process::Signal;
use shedder_common::Tier;

use crate::rig::{PORT, assert_has, at, manual, outcome, tiers_connecting};

crate::tests![
    failures_to_start_name_cause_and_fix_and_attach_nothing,
    another_program_is_named_and_never_replaced,
    run_with_no_port_suggests_a_command,
    auto_falls_back_to_tc_and_native_says_why_not,
    auto_leaves_software_devices_their_offloads,
    auto_adopts_a_pinned_link_and_says_why_it_is_in_its_mode,
    several_interfaces_are_protected_and_can_change_on_reload,
];

pub const VIRTIO_TESTS: &[crate::Test] =
    &[("attaching::virtio_sheds_and_resets_in_native_mode", virtio)];

fn fails(host: &Host, config: &str, flags: &[&str], status: i32, parts: &[&str]) -> Result<()> {
    let files = Files::new(config)?;
    let (got, text) = outcome(&mut files.run(host.command(shedder()), flags)?)?;
    assert_has(&text, parts);
    assert_eq!(got, Some(status), "{text}");
    Ok(())
}

fn with_interfaces(names: &str) -> String {
    format!("interfaces = [{names}]\n{}", manual(""))
}

fn failures_to_start_name_cause_and_fix_and_attach_nothing() -> Result<()> {
    let Pair { server, client: _client } = &Pair::new()?;
    server.sh("ip tuntap add tun0 mode tun")?;
    fails(server, &manual("dry_run = true"), &[], 2, &["line 6", "dry_run", "dry-run"])?;
    fails(server, &with_interfaces("\"nic0\", \"eth9\""), &[], 1, &["no interface eth9", "nic0"])?;
    let with_tun = with_interfaces("\"nic0\", \"tun0\"");
    fails(
        server,
        &with_tun,
        &["--mode", "generic"],
        1,
        &["tun0", "no Ethernet header", "--mode auto"],
    )?;
    fails(
        server,
        &manual(""),
        &["--pin", "/tmp/not-bpffs"],
        1,
        &["not on a BPF file system", "mount -t bpf"],
    )?;
    let _taken = server.enter(|| server::listen(9473))?;
    fails(server, &manual(""), &[], 1, &["127.0.0.1:9473", "--metrics"])?;
    assert_eq!(attached_program(server, NIC)?, None);
    Ok(())
}

fn another_program_is_named_and_never_replaced() -> Result<()> {
    use aya::programs::{Xdp, XdpMode};
    let Pair { server, client: _client } = &Pair::new()?;
    for mode in [XdpMode::Driver, XdpMode::Skb] {
        let mut helpers = aya::Ebpf::load(shedder::datapath::FLOOR)?;
        let other: &mut Xdp = helpers.program_mut("floor").context("no program")?.try_into()?;
        other.load()?;
        server.enter(|| other.attach(NIC, mode))?;
        fails(
            server,
            &manual(""),
            &["--mode", "native"],
            1,
            &["already has the XDP program floor", "never replaces"],
        )?;
        let daemon = Daemon::start(server, &manual(""), &AUTO)?;
        assert_has(
            &daemon.run("status")?,
            &["nic0 is in tc mode: it already has the XDP program floor"],
        );
        assert_eq!(attached_program(server, NIC)?, Some(other.info()?.id()));
    }
    for (mode, program) in [("native", "XDP program shedder"), ("tc", "tc program shedder")] {
        let Pair { server, client: _client } = &Pair::new()?;
        let first = Daemon::start(server, &manual(""), &["--mode", mode])?;
        assert_eq!(first.run("status")?.contains("use --mode auto"), mode == "native");
        for second in ["auto", "native", "tc"] {
            let flags = ["--metrics", "off", "--mode", second];
            fails(server, &manual(""), &flags, 1, &[program, "stop the other daemon"])?;
        }
    }
    Ok(())
}

fn run_with_no_port_suggests_a_command() -> Result<()> {
    if std::fs::exists(shedder::config::DEFAULT_PATH)? {
        return Err(crate::rig::Skip("this machine has a configuration of its own".into()).into());
    }
    let Pair { server, client: _client } = &Pair::new()?;
    let _listeners = [22, 5432].map(|port| server.enter(|| server::listen(port)));
    let (status, text) = outcome(server.command(shedder()).arg("run"))?;
    assert_has(&text, &["22, 5432", "shedder run --iface nic0 --port 5432 --dry-run"]);
    assert_eq!(status, Some(2));
    Ok(())
}

fn auto_falls_back_to_tc_and_native_says_why_not() -> Result<()> {
    let Pair { client, server } = &Pair::new()?;
    let _listener = server.enter(|| server::listen(PORT))?;
    let set_mtu = |mtu: u32| {
        client
            .sh(&format!("ip link set uplink0 mtu {mtu}"))
            .and(server.sh(&format!("ip link set {NIC} mtu {mtu}")))
    };
    set_mtu(9000)?;
    drop(Daemon::start(server, &manual(""), &["--mode", "native"])?);

    server.sh(&format!("ip link add br0 address 02:00:00:00:00:02 type bridge; ip link set {NIC} master br0; ip link set br0 up"))?;
    server.sh(&format!("ip address flush dev {NIC}; ip address add 192.0.2.1/24 dev br0"))?;
    fails(
        server,
        &with_interfaces("\"br0\""),
        &["--mode", "native"],
        1,
        &["a bridge device has no native XDP", "--mode auto"],
    )?;
    let on_bridge = |flags: &[&str]| Daemon::start(server, &with_interfaces("\"br0\""), flags);
    let status = on_bridge(&AUTO)?.run("status")?;
    assert_has(&status, &["br0 attached (tc)", "a bridge device has no native XDP"]);

    let pin = "/sys/fs/bpf/generic";
    drop(on_bridge(&["--mode", "generic", "--pin", pin])?);
    let daemon = on_bridge(&["--mode", "auto", "--action", "http-503", "--pin", pin])?;
    assert_has(
        &daemon.run("status")?,
        &["br0 attached (generic)", "the pinned link is in that mode"],
    );
    daemon.keep(Tier::P0)?;
    let (mut stream, mut response) =
        (wire::connect(client, at(false, PORT), None, None)?, String::new());
    stream.write_all(b"GET / HTTP/1.1\r\n\r\n")?;
    stream.read_to_string(&mut response)?;
    assert_has(&response, &["503 Service Unavailable"]);
    Ok(())
}

fn auto_leaves_software_devices_their_offloads() -> Result<()> {
    let Pair { client, server } = &Pair::new()?;
    server.sh("ip tuntap add tap0 mode tap")?;
    let offloads = || client.sh(&format!("ethtool -k {UPLINK}"));
    let before = offloads()?;
    assert_has(&before, &["tcp-segmentation-offload: on"]);
    let daemon = Daemon::start(server, &with_interfaces("'nic0', 'tap0'"), &AUTO)?;
    assert_eq!(offloads()?, before);
    assert_has(
        &daemon.run("status")?,
        &[
            "nic0 attached (tc)",
            "nic0 is in tc mode: native XDP on veth turns off the peer's segmentation offload",
            "tap0 is in tc mode: native XDP on tun copies",
        ],
    );
    drop(daemon);
    let _daemon = Daemon::start(server, &manual(""), &["--mode", "native"])?;
    assert_has(&offloads()?, &["tcp-segmentation-offload: off"]);
    Ok(())
}

fn auto_adopts_a_pinned_link_and_says_why_it_is_in_its_mode() -> Result<()> {
    for (first, parts) in [
        (
            "native",
            ["attached (native)", "but the pinned link is in that mode; run `shedder detach`"],
        ),
        ("auto", ["attached (tc)", "nic0 is in tc mode: native XDP on veth"]),
    ] {
        let (Pair { client, server }, pins) = (&Pair::new()?, format!("/sys/fs/bpf/from-{first}"));
        let _listener = server.enter(|| server::listen(PORT))?;
        let mut daemon = Daemon::start(server, &manual(""), &["--mode", first, "--pin", &pins])?;
        // Before Linux 6.6, tc has no links.
        let link = wire::pinned_link_id(&pins).ok();
        daemon.process.stop(Signal::TERM)?;
        daemon.restart(server, &["--mode", "auto", "--pin", &pins])?;
        assert_eq!(wire::pinned_link_id(&pins).ok(), link);
        assert_has(&daemon.run("status")?, &parts);
        daemon.keep(Tier::P1)?;
        assert_eq!(tiers_connecting(client, at(false, PORT)), 2);
    }
    Ok(())
}

fn several_interfaces_are_protected_and_can_change_on_reload() -> Result<()> {
    let (Pair { client, server }, far) = (&Pair::new()?, Host::new()?);
    far.join("uplink1", server, "nic1", "203.0.113")?;
    let _listener = server.enter(|| server::listen(PORT))?;
    let daemon = Daemon::start(
        server,
        &with_interfaces("\"nic0\", \"nic1\""),
        &["--trust-dscp", "0.0.0.0/0"],
    )?;
    daemon.keep(Tier::P1)?;
    let connecting = || {
        [
            tiers_connecting(client, at(false, PORT)),
            tiers_connecting(&far, ([203, 0, 113, 1], PORT).into()),
        ]
    };
    assert_eq!(connecting(), [2, 2]);
    for (names, succeeds, expected) in [
        ("\"nic1\"", true, [4, 2]),
        ("\"nic0\", \"nic7\"", false, [4, 2]),
        ("\"nic0\"", true, [2, 4]),
    ] {
        daemon.files.configure(&with_interfaces(names))?;
        assert_eq!((daemon.run("reload").is_ok(), connecting()), (succeeds, expected), "{names}");
    }
    Ok(())
}

/// The virtual machine's two NICs are joined to each other and to nothing else.
fn virtio() -> Result<()> {
    let cpus = |kind| std::fs::read_to_string(format!("/sys/devices/system/cpu/{kind}"));
    // Later kernels do not count QEMU's absent CPUs as possible.
    if std::fs::read_to_string("/proc/sys/kernel/osrelease")?.starts_with("6.1.") {
        assert_ne!(
            cpus("possible")?,
            cpus("online")?,
            "the machine should have CPUs that are not online"
        );
    }
    let (client, server) = (Host::new()?, Host::new()?);
    for (host, name, number) in [(&server, "eth0", 1), (&client, "eth1", 2)] {
        lab::host::output(std::process::Command::new("ip").args([
            "link",
            "set",
            name,
            "netns",
            &host.path(),
        ]))?;
        host.sh(&format!("ip address add 192.0.2.{number}/24 dev {name}; ip link set {name} up"))?;
    }
    let _listener = server.enter(|| server::listen(PORT))?;
    let status = Daemon::start(&server, &with_interfaces("'eth0'"), &AUTO)?.run("status")?;
    assert_has(&status, &["eth0 is in tc mode: native XDP on virtio_net"]);
    let daemon = Daemon::start(
        &server,
        &with_interfaces("\"eth0\""),
        &["--mode", "native", "--action", "reset"],
    )?;
    wait_until("the link is up", secs(20), || {
        Ok(wire::connect(&client, at(false, PORT), None, None).is_ok())
    })?;
    assert_eq!(tiers_connecting(&client, at(false, PORT)), 4);
    daemon.keep(Tier::P1)?;
    assert_eq!(tiers_connecting(&client, at(false, PORT)), 2);
    let refused = wire::connect(&client, at(false, PORT), None, Some(Tier::P3))
        .err()
        .context("P3 connected")?;
    assert_eq!(refused.kind(), std::io::ErrorKind::ConnectionRefused);
    Ok(())
}
