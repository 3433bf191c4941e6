//! What drivers need for native XDP and what it costs them, as read in their sources.

use super::{
    ethtool::Nic,
    interface::{self, Interface},
};

/// Beyond this a frame does not fit the one page that most drivers allow XDP.
const PAGE_MTU: u32 = 3498;

/// Drivers with native XDP, and the largest MTU at which each has it without fragments.
const NATIVE: [(&str, u32); 25] = [
    ("atlantic", PAGE_MTU),
    ("bnxt_en", PAGE_MTU),
    ("bonding", u32::MAX),
    ("ena", PAGE_MTU),
    ("enetc", PAGE_MTU),
    ("fsl_dpaa2_eth", PAGE_MTU),
    ("gve", 2032),
    ("hv_netvsc", PAGE_MTU),
    ("i40e", 3046),
    ("ice", 3046),
    ("igb", 3046),
    ("igc", 1500),
    ("ixgbe", 3050),
    ("ixgbevf", 3050),
    ("mana", PAGE_MTU),
    ("mlx4_en", PAGE_MTU),
    ("mlx5_core", PAGE_MTU),
    ("mvneta", PAGE_MTU),
    ("mvpp2", PAGE_MTU),
    ("nfp", PAGE_MTU),
    ("qede", PAGE_MTU),
    ("sfc", PAGE_MTU),
    ("tun", PAGE_MTU),
    ("veth", u32::MAX),
    ("virtio_net", PAGE_MTU),
];

/// The software devices that take native XDP, and what it does there. Unlike a NIC, they are handed
/// packets of up to 64 kB, while XDP wants a frame at a time.
const SOFTWARE: [(&str, &str); 6] = [
    ("hv_netvsc", "needs LRO off"),
    ("tun", "copies large packets"),
    ("veth", "turns off the peer's segmentation offload"),
    ("vif", "drops packets of more than a page"),
    ("virtio_net", "turns off the receive offloads"),
    ("vmxnet3", "turns off LRO"),
];

/// Something that may make a driver refuse native XDP, and the command that removes it.
#[derive(Debug, PartialEq)]
pub struct Obstacle {
    pub found: String,
    pub fix: String,
}

pub fn has_native_xdp(driver: &str) -> bool {
    NATIVE.iter().any(|(known, _)| *known == driver)
}

/// How native XDP would slow the traffic that it admits, if it would.
pub fn slowdown(interface: &Interface) -> Option<String> {
    if interface.kind.as_deref() != Some("bond") {
        return slowdown_of(&Nic::describe(&interface.name).driver?);
    }
    // A bond does XDP in its members' drivers.
    let present = interface::list().ok()?;
    present.iter().filter(|it| it.master == Some(interface.index)).find_map(slowdown)
}

fn slowdown_of(driver: &str) -> Option<String> {
    let (_, effect) = SOFTWARE.iter().find(|(known, _)| *known == driver)?;
    Some(format!("native XDP on {driver} {effect}, which slows bulk transfers"))
}

pub fn obstacles(interface: &Interface) -> Vec<Obstacle> {
    obstacles_of(interface, &Nic::describe(&interface.name))
}

fn obstacles_of(Interface { name, mtu, .. }: &Interface, nic: &Nic) -> Vec<Obstacle> {
    let (driver, mut all) = (nic.driver.as_deref().unwrap_or("its driver"), Vec::new());
    let mut add = |found: String, fix: String| all.push(Obstacle { found, fix });
    let most = NATIVE.iter().find(|(known, _)| *known == driver).map_or(PAGE_MTU, |it| it.1);
    if *mtu > most {
        let found = format!(
            "above an MTU of {most}, {driver} needs multi-buffer XDP, and the MTU is {mtu}"
        );
        add(found, format!("ip link set {name} mtu {most}"));
    }
    if let ("ena" | "gve", Some((used, most))) = (driver, nic.queues)
        && used * 2 > most
    {
        let half = most / 2;
        let queues = if driver == "gve" {
            format!("rx {half} tx {half}")
        } else {
            format!("combined {half}")
        };
        add(
            format!("{used} of {most} queues are in use, and XDP needs half of them"),
            format!("ethtool -L {name} {queues}"),
        );
    }
    if nic.has_lro {
        add(
            "LRO is on, which most drivers cannot combine with XDP".into(),
            format!("ethtool -K {name} lro off"),
        );
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fixes(driver: &str, mtu: u32, queues: (u32, u32)) -> Vec<String> {
        let interface = Interface { name: "eth0".into(), mtu, ..Interface::default() };
        let nic = Nic {
            driver: Some(driver.into()),
            has_lro: false,
            strips_vlan_tags: false,
            queues: Some(queues),
        };
        obstacles_of(&interface, &nic).into_iter().map(|it| it.fix).collect()
    }

    #[test]
    fn native_xdp_slows_software_devices_and_no_nic() {
        for driver in ["veth", "tun", "virtio_net", "vmxnet3", "hv_netvsc", "vif"] {
            assert!(slowdown_of(driver).is_some_and(|why| why.contains(driver)));
        }
        for driver in ["ena", "gve", "ice", "ixgbevf", "mana", "mlx5_core", "yet_to_be_written"] {
            assert_eq!(slowdown_of(driver), None);
        }
    }

    #[test]
    fn each_driver_gets_its_own_limits_and_commands() {
        for (driver, most) in
            [("ixgbe", 3050), ("ice", 3046), ("gve", 2032), ("igc", 1500), ("ena", 3498)]
        {
            assert!(fixes(driver, most, (4, 8)).is_empty());
            assert_eq!(fixes(driver, most + 1, (4, 8)), [format!("ip link set eth0 mtu {most}")]);
        }
        assert_eq!(fixes("gve", 1460, (8, 8)), ["ethtool -L eth0 rx 4 tx 4"]);
        assert_eq!(fixes("ena", 1500, (8, 8)), ["ethtool -L eth0 combined 4"]);
        assert!(fixes("ice", 1500, (8, 8)).is_empty());
    }
}
