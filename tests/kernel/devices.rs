//! Real connections over devices of every kind, in tc mode.

use std::{
    io::{ErrorKind, Read, Write},
    net::{SocketAddr, UdpSocket},
    os::fd::AsRawFd,
};

use anyhow::Result;
use lab::{
    daemon::{AUTO, Daemon, NO_SIGNALS, shedder},
    frame::Frame,
    host::{Host, NIC, Pair, UPLINK, output},
    secs, server, wait_until, wire,
};
use shedder_common::{Tier, socket};

use crate::rig::{PORT, Rig, assert_has, at, manual, tiers_connecting};

crate::tests![
    a_veth_with_and_without_checksum_offload,
    the_loopback,
    a_tun,
    a_bridge_and_its_port_charge_once,
    a_vxlan,
    merged_datagrams_each_count,
    a_high_share_of_unparsed_frames_is_a_warning,
];

/// For kernels that have the modules.
pub const MODULE_TESTS: &[crate::Test] =
    &[("devices::a_bond", a_bond), ("devices::a_vlan", a_vlan), ("devices::an_ipip", an_ipip)];

pub fn config(interfaces: &[&str]) -> String {
    format!(
        "interfaces = {interfaces:?}\ntrust-dscp = ['0.0.0.0/0', '::/0']\n[[service]]\nname = 'web'
         ports = [{PORT}, '53/udp']\ninherit = true\naction = {{ P2 = 'http-503', P3 = 'reset' }}\n{NO_SIGNALS}"
    )
}

/// Checks every action of [`config`] on real connections, and that each is counted once.
pub fn assert_sheds(daemon: &Daemon, [client, server]: [&Host; 2], targets: &[&str]) -> Result<()> {
    let listener = server.enter(|| server::listen(PORT))?;
    for target in targets {
        let target = SocketAddr::new(target.parse()?, PORT);
        let connect = |tier| wire::connect(client, target, None, tier);
        daemon.keep(Tier::P3)?;
        wait_until("the link is up", secs(20), || Ok(connect(None).is_ok()))?;
        assert_eq!(socket::tier(&listener.accept()?.0)?, Some(Tier::P2), "inherited from {target}");
        daemon.keep(Tier::P0)?;
        let before = daemon.service()?.tiers;
        connect(Some(Tier::P0)).and_then(|_| listener.accept())?;
        let failure = |tier| connect(Some(tier)).err().map(|error| error.kind());
        let failures = [Some(ErrorKind::TimedOut), Some(ErrorKind::ConnectionRefused)];
        assert_eq!([Tier::P1, Tier::P3].map(failure), failures, "{target}");
        let (mut stream, mut response) = (connect(Some(Tier::P2))?, String::new());
        stream.write_all(&[b"POST / HTTP/1.1\r\n\r\n".as_slice(), &[b'x'; 5000]].concat())?;
        stream.read_to_string(&mut response)?;
        assert_has(&response, &["503 Service Unavailable"]);
        let after = daemon.service()?.tiers;
        let grown = [0, 1, 2, 3]
            .map(|it| (after[it].admitted - before[it].admitted, after[it].shed - before[it].shed));
        assert_eq!(grown, [(1, 0), (0, 1), (0, 1), (0, 1)], "{target}");
    }
    Ok(())
}

/// Gives a device on each host the addresses of [`OVER_IT`].
fn number(hosts: [&Host; 2], device: &str) -> Result<()> {
    for (host, number) in hosts.into_iter().zip([2, 1]) {
        host.sh(&format!(
            "ip link set {device} up; ip address add 203.0.113.{number}/24 dev {device}
             ip address add 2001:db8:1::{number}/64 dev {device} nodad"
        ))?;
    }
    Ok(())
}

const OVER_IT: [&str; 2] = ["203.0.113.1", "2001:db8:1::1"];

fn sheds_on(hosts: [&Host; 2], device: &str, targets: &[&str]) -> Result<Daemon> {
    let daemon = Daemon::start(hosts[1], &config(&[device]), &AUTO)?;
    assert_eq!(daemon.status()?.interfaces[0].mode.as_deref(), Some("tc"));
    assert_sheds(&daemon, hosts, targets).map(|()| daemon)
}

fn a_veth_with_and_without_checksum_offload() -> Result<()> {
    let Pair { client, server } = &Pair::new()?;
    let daemon = Daemon::start(server, &config(&[NIC]), &["--mode", "tc"])?;
    // A reply's checksum is completed in software and checked; then it is whole to begin with.
    for (host, change) in
        [(server, "nic0 tx off"), (client, "uplink0 rx off"), (client, "uplink0 tx off")]
    {
        host.sh(&format!("ethtool -K {change}"))?;
        assert_sheds(&daemon, [client, server], &["192.0.2.1", "2001:db8::1"])?;
    }
    Ok(())
}

fn the_loopback() -> Result<()> {
    let host = Host::new()?;
    sheds_on([&host; 2], "lo", &["127.0.0.1", "::1"]).map(drop)
}

fn a_tun() -> Result<()> {
    let hosts = [&Host::new()?, &Host::new()?];
    wire::with_tunnel(hosts, || {
        number(hosts, "tun0")?;
        let daemon = sheds_on(hosts, "tun0", &OVER_IT)?;
        // Its bytes are those of an Ethernet header with IPv4 after it.
        hosts[0].sh("ip address add 8.0.69.0 dev tun0")?;
        hosts[1].sh("ip route add 8.0.69.0 dev tun0")?;
        let (_listener, target) =
            (hosts[1].enter(|| server::listen(PORT))?, ([203, 0, 113, 1], PORT).into());
        let refused = wire::connect(hosts[0], target, Some([8, 0, 69, 0].into()), Some(Tier::P3));
        assert_eq!(refused.err().map(|it| it.kind()), Some(ErrorKind::ConnectionRefused));

        let before = daemon.service()?.tiers[3].shed;
        let mut call = hosts[0].command(shedder());
        call.args(["exec", "--tier", "P3", "--"]).arg(lab::binary("shedder-lab"));
        assert!(output(call.args(["call", "203.0.113.1:8080", "P0"])).is_err());
        assert_eq!(daemon.service()?.tiers[3].shed, before + 1, "`exec` marks bare packets");
        Ok(())
    })
}

/// Sends datagrams of P2 in one system call, and returns how many attempts were counted.
fn count_datagrams(daemon: &Daemon, hosts: [&Host; 2], target: &str, merged: usize) -> Result<u64> {
    daemon.keep(Tier::P3)?;
    let receiver = hosts[1].enter(|| UdpSocket::bind((target, 53)))?;
    let (sender, size) = (hosts[0].enter(|| UdpSocket::bind("0.0.0.0:0"))?, 100_i32);
    // SAFETY: the pointer and length are those of `size`.
    let status = unsafe {
        libc::setsockopt(
            sender.as_raw_fd(),
            libc::SOL_UDP,
            libc::UDP_SEGMENT,
            (&raw const size).cast(),
            4,
        )
    };
    assert_eq!(status, 0);
    receiver.set_read_timeout(Some(secs(10)))?;
    let before = daemon.service()?.tiers[2].admitted;
    for _ in 0..10 {
        sender.send_to(&vec![0; 100 * merged], (target, 53))?;
        (0..merged).try_for_each(|_| receiver.recv(&mut [0; 100]).map(drop))?;
    }
    Ok(daemon.service()?.tiers[2].admitted - before)
}

/// With both attached: at tc, and then with XDP on the lower one, as `auto` has it on a NIC.
fn charges_once(hosts: [&Host; 2], devices: [&str; 2]) -> Result<()> {
    let pins = format!("/sys/fs/bpf/under-{}", devices[1]);
    for lower in ["tc", "native"] {
        if lower == "native" {
            Daemon::start(hosts[1], &config(&devices[..1]), &["--mode", lower, "--pin", &pins])?;
        }
        let flags = ["--mode", "auto", "--pin", &pins];
        let flags = if lower == "native" { &flags[..] } else { &AUTO };
        let daemon = Daemon::start(hosts[1], &config(&devices), flags)?;
        let modes =
            [format!("{} attached ({lower})", devices[0]), format!("{} attached (tc)", devices[1])];
        assert_has(&daemon.run("status")?, &modes.each_ref().map(String::as_str));
        assert_sheds(&daemon, hosts, &OVER_IT[..1])?;
        assert_eq!(count_datagrams(&daemon, hosts, OVER_IT[0], 1)?, 10);
    }
    Ok(())
}

fn a_bridge_and_its_port_charge_once() -> Result<()> {
    let Pair { client, server } = &Pair::new()?;
    // Its address begins like an IPv4 header.
    for (host, port, last) in [(client, UPLINK, 1), (server, NIC, 2)] {
        host.sh(&format!("ip link add br0 address 46:00:00:00:00:0{last} type bridge; ip link set {port} master br0"))?;
    }
    number([client, server], "br0")?;
    sheds_on([client, server], "br0", &OVER_IT)?;
    charges_once([client, server], [NIC, "br0"])
}

/// A device on each side of a pair, made by `ip link add` with `$own`, `$other` and `$nic` set.
fn stacked(arguments: &str, targets: &[&str]) -> Result<Pair> {
    let pair = Pair::new()?;
    for (host, own, other, nic) in [(&pair.client, 2, 1, UPLINK), (&pair.server, 1, 2, NIC)] {
        host.sh(&format!(
            "own=192.0.2.{own} other=192.0.2.{other} nic={nic}; ip link add {arguments}"
        ))?;
    }
    number([&pair.client, &pair.server], "up0")?;
    sheds_on([&pair.client, &pair.server], "up0", targets)?;
    Ok(pair)
}

fn a_vxlan() -> Result<()> {
    stacked("up0 type vxlan id 1 local $own remote $other dstport 4789", &OVER_IT).map(drop)
}

fn an_ipip() -> Result<()> {
    stacked("up0 type ipip local $own remote $other", &OVER_IT[..1]).map(drop)
}

fn a_vlan() -> Result<()> {
    let Pair { client, server } = &stacked("up0 link $nic type vlan id 7", &OVER_IT)?;
    // Below the VLAN its tag has been taken off, and a reply must get it back.
    let daemon = Daemon::start(server, &config(&[NIC]), &["--mode", "tc"])?;
    assert_sheds(&daemon, [client, server], &OVER_IT)
}

fn a_bond() -> Result<()> {
    let Pair { client, server } = &Pair::new()?;
    for (host, nic) in [(client, UPLINK), (server, NIC)] {
        host.sh(&format!("ip link add up0 type bond mode active-backup; ip link set {nic} down; ip link set {nic} master up0"))?;
    }
    number([client, server], "up0")?;
    let daemon = Daemon::start(server, &config(&["up0"]), &["--mode", "tc"])?;
    assert_sheds(&daemon, [client, server], &OVER_IT)?;
    drop(daemon);
    charges_once([client, server], [NIC, "up0"])
}

fn merged_datagrams_each_count() -> Result<()> {
    let Pair { client, server } = &Pair::new()?;
    let daemon = Daemon::start(server, &config(&[NIC]), &["--mode", "tc"])?;
    assert_eq!(count_datagrams(&daemon, [client, server], "192.0.2.1", 7)?, 70);
    Ok(())
}

fn a_high_share_of_unparsed_frames_is_a_warning() -> Result<()> {
    let rig = Rig::new(&manual(""), &[])?;
    let (socket, _listener) =
        (wire::packet_socket(&rig.pair.client, UPLINK, false)?, rig.listen(PORT)?);
    assert_eq!(tiers_connecting(&rig.pair.client, at(false, PORT)), 4);
    assert_has(&rig.scrape()?, &["shedder_unparsed_share 0\n"]);
    for _ in 0..100 {
        socket.send(&Frame { tags: vec![0x8100; 3], ..Frame::syn(false, PORT) }.bytes())?;
    }
    wait_until("it warns", secs(10), || {
        Ok(rig.daemon.status()?.warnings.concat().contains("could not be parsed"))
    })?;
    assert!(rig.daemon.status()?.unparsed_share > 0.5);
    Ok(())
}
