//! What drivers need for native XDP, as read in their sources.

use super::{ethtool::Nic, interface::Interface};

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

/// Something that may make a driver refuse native XDP, and the command that removes it.
#[derive(Debug, PartialEq)]
pub struct Obstacle {
    pub found: String,
    pub fix: String,
}

pub fn has_native_xdp(driver: &str) -> bool {
    NATIVE.iter().any(|(known, _)| *known == driver)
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
