//! Findings about an interface.

use anyhow::Result;
use shedder_common::rules::Action;

use super::findings::{Findings, cause_and_fix};
use crate::{
    config::Config,
    datapath,
    sockets::{ethtool::Nic, interface},
    text,
};

/// Drivers that have had native XDP since Linux 6.1 or before.
const NATIVE_DRIVERS: [&str; 24] = [
    "atlantic",
    "bnxt_en",
    "bonding",
    "ena",
    "enetc",
    "fsl_dpaa2_eth",
    "hv_netvsc",
    "i40e",
    "ice",
    "igb",
    "igc",
    "ixgbe",
    "ixgbevf",
    "mana",
    "mlx4_en",
    "mlx5_core",
    "mvneta",
    "mvpp2",
    "nfp",
    "qede",
    "sfc",
    "tun",
    "veth",
    "virtio_net",
];
/// Of those and later ones, the ones that need half of their queues left free.
const NEED_SPARE_QUEUES: [&str; 2] = ["ena", "gve"];
/// Beyond this a frame does not fit the one page that many drivers allow XDP.
const PAGE_MTU: u32 = 3498;

pub fn examine(findings: &mut Findings, name: &str, config: Option<&Config>) -> Result<()> {
    let present = interface::list()?;
    let Some(found) = present.iter().find(|found| found.is_named(name)) else {
        let fix =
            format!("name one of {}", text::list(present.iter().take(20).map(|found| &found.name)));
        findings.fail(name, "there is no such interface", &fix);
        return Ok(());
    };
    if !found.is_ethernet {
        findings.fail(
            name,
            "its packets have no Ethernet header",
            "use the Ethernet interface that the traffic arrives on",
        );
        return Ok(());
    }
    if !found.is_up {
        findings.warn(name, "it is down", &format!("ip link set {name} up"));
    }
    match found.xdp.map(|other| (datapath::is_ours(other), other)) {
        None => findings.ok(name, "no other XDP program is attached"),
        Some((true, ours)) => {
            findings.ok(name, &format!("shedder's XDP program is attached, in {} mode", ours.mode))
        }
        Some((false, other)) => {
            let conflict = datapath::explain_conflict(name, other);
            let (cause, fix) = cause_and_fix(&conflict, "remove it");
            findings.fail(name, cause, fix);
        }
    }

    let nic = Nic::describe(&found.name);
    let driver = nic.driver.as_deref().unwrap_or("unknown");
    if NATIVE_DRIVERS.contains(&driver) || NEED_SPARE_QUEUES.contains(&driver) {
        findings.ok(name, &format!("the driver {driver} has native XDP"));
    } else {
        let found = format!(
            "the driver {driver} is not known to have native XDP, so the mode may be generic"
        );
        findings.warn(
            name,
            &found,
            "nothing, unless floods must be cheap; then use the physical interface under it",
        );
    }
    if found.mtu > PAGE_MTU {
        let fix = format!("if it falls back to generic mode, `ip link set {name} mtu {PAGE_MTU}`");
        findings.warn(
            name,
            &format!("the MTU of {} needs multi-buffer XDP in the driver", found.mtu),
            &fix,
        );
    } else {
        findings.ok(name, &format!("MTU {}", found.mtu));
    }
    match nic.queues {
        Some((used, most)) if NEED_SPARE_QUEUES.contains(&driver) && used * 2 > most => {
            let found = format!("{used} of {most} queues are in use, and XDP needs half of them");
            findings.warn(name, &found, &format!("ethtool -L {name} combined {}", most / 2));
        }
        queues => findings.ok(
            name,
            &format!("receive queues: {}", queues.map_or(found.receive_queues, |queues| queues.0)),
        ),
    }
    if nic.has_lro {
        findings.warn(
            name,
            "LRO is on, which most drivers cannot combine with XDP",
            &format!("ethtool -K {name} lro off"),
        );
    }

    let replies = config.is_none_or(|config| {
        config.services.iter().any(|service| service.actions != [Action::Drop; 4])
    });
    let has_vlans = present.iter().any(|other| other.kind.as_deref() == Some("vlan"));
    if replies && driver == "veth" {
        findings.warn(
            name,
            "replies (reset, http-503) vanish unless this veth's peer has GRO on",
            "ethtool -K PEER gro on",
        );
    } else if replies && has_vlans && nic.strips_vlan_tags {
        findings.warn(
            name,
            "the NIC strips VLAN tags, so replies would leave untagged",
            &format!("ethtool -K {name} rxvlan off"),
        );
    } else {
        findings.ok(
            name,
            if replies {
                "nothing is known to keep replies from being sent"
            } else {
                "no service sends replies"
            },
        );
    }
    Ok(())
}
