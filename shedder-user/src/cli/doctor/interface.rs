//! Findings about an interface.

use anyhow::Result;
use shedder_common::rules::Action;

use super::findings::Findings;
use crate::{
    config::{Config, Mode},
    datapath::{Link, rivals},
    sockets::{
        drivers,
        ethtool::Nic,
        interface::{self, Framing, Interface},
        netdev,
    },
    text,
};

pub fn examine(findings: &mut Findings, name: &str, config: Option<&Config>) -> Result<()> {
    let present = interface::list()?;
    let Some(found) = present.iter().find(|found| found.is_named(name)) else {
        let fix =
            format!("name one of {}", text::list(present.iter().take(20).map(|found| &found.name)));
        findings.fail(name, "there is no such interface", &fix);
        return Ok(());
    };
    if found.framing == Framing::Other {
        let fix = "use an Ethernet interface, or one that carries bare IP";
        findings.fail(name, "it has a link header that shedder does not read", fix);
        return Ok(());
    }
    if !found.is_up {
        findings.warn(name, "it is down", &format!("ip link set {name} up"));
    }
    let driver = Nic::describe(&found.name).driver.unwrap_or_else(|| "unknown".into());
    let no_native = if let Some(own) = rivals::own_program(found) {
        let mode = found.xdp.filter(|_| rivals::has_own_xdp(found)).map_or(Mode::Tc, |it| it.mode);
        findings.ok(name, &format!("{own} is attached, in {mode} mode"));
        if mode != Mode::Native {
            return Ok(());
        }
        None
    } else {
        Link::why_not_native(found).or_else(|| {
            (!drivers::has_native_xdp(&driver))
                .then(|| format!("the driver {driver} is not known to have native XDP"))
        })
    };
    if let Some(why) = no_native {
        findings.ok(name, &format!("{why}, so expect tc mode"));
        return Ok(());
    }

    findings.ok(name, &format!("the driver {driver} has native XDP"));
    // A bond does XDP in its members' drivers.
    let members = present.iter().filter(|it| driver == "bonding" && it.master == Some(found.index));
    let mut devices: Vec<_> = members.collect();
    devices.extend(devices.is_empty().then_some(found));
    for device in devices.iter().filter(|_| found.xdp.is_none()) {
        for obstacle in drivers::obstacles(device) {
            let fix = format!("`{}`, or leave it to tc mode", obstacle.fix);
            findings.warn(&device.name, &obstacle.found, &fix);
        }
    }
    if let Some(cost) = drivers::slowdown(found) {
        findings.warn(name, &cost, "use --mode auto, after `shedder detach` if it is pinned");
    }
    if config.is_none_or(|it| it.services.iter().any(|it| it.actions != [Action::Drop; 4])) {
        let has_vlans = present.iter().any(|other| other.kind.as_deref() == Some("vlan"));
        devices.iter().for_each(|device| examine_replies(findings, device, has_vlans));
    }
    Ok(())
}

/// What would keep XDP's replies from arriving.
fn examine_replies(
    findings: &mut Findings,
    Interface { name, kind, index, .. }: &Interface,
    has_vlans: bool,
) {
    let peer_receives = if kind.as_deref() == Some("veth") {
        netdev::veth_peer_receives(*index)
    } else {
        Some(true)
    };
    if peer_receives.is_none() {
        findings.ok(
            name,
            "in native mode, replies need GRO on this veth's peer, which this kernel does not show",
        );
    } else if peer_receives == Some(false) {
        let found =
            "in native mode, replies (reset, http-503) vanish, since this veth's peer has GRO off";
        findings.warn(name, found, "ethtool -K PEER gro on, or use --mode tc");
    } else if has_vlans && kind.as_deref() != Some("veth") && Nic::describe(name).strips_vlan_tags {
        let found = "the NIC strips VLAN tags, so in native mode replies would leave untagged";
        findings.warn(name, found, &format!("ethtool -K {name} rxvlan off, or use --mode tc"));
    } else {
        findings.ok(name, "nothing is known to keep replies from being sent");
    }
}
