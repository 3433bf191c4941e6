//! A host with a bridge, and guests on it that stand for containers and pods.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::atomic::{AtomicU32, Ordering},
};

use anyhow::Result;

use crate::{
    cgroup::Cgroup,
    host::{Host, Pair, Process},
};

pub const POD_NETWORK: &str = "10.244.0.0/16";
pub const PORT: u16 = 8080;

/// The server of its pair is the node, and the client has a route to the guests.
pub struct Node {
    pub pair: Pair,
    guests: AtomicU32,
}

/// A network namespace on the node's bridge.
pub struct Guest {
    pub host: Host,
    pub address: IpAddr,
    pub number: u32,
}

impl Guest {
    pub fn at(&self, port: u16) -> SocketAddr {
        (self.address, port).into()
    }
}

/// A guest with a cgroup, and a process in both.
pub struct Tenant {
    _process: Process,
    pub cgroup: Cgroup,
    pub guest: Guest,
}

impl Tenant {
    pub fn new(guest: Guest, cgroup: Cgroup) -> Result<Self> {
        let _process = Process::spawn(guest.host.command("sleep").arg("900"))?;
        cgroup.adopt(&_process)?;
        Ok(Self { _process, cgroup, guest })
    }
}

impl Node {
    pub fn new() -> Result<Self> {
        let pair = Pair::new()?;
        pair.server.sysctl("ipv4/ip_forward", "1")?;
        pair.server.sh("ip link add cni0 address 02:00:00:00:01:00 up type bridge; ip address add 10.244.0.1/16 dev cni0")?;
        pair.client.sh(&format!("ip route add {POD_NETWORK} via 192.0.2.1"))?;
        Ok(Self { pair, guests: AtomicU32::new(2) })
    }

    pub fn guest(&self) -> Result<Guest> {
        let (host, number) = (Host::new()?, self.guests.fetch_add(1, Ordering::Relaxed));
        let address = Ipv4Addr::from_bits(10 << 24 | 244 << 16 | number).into();
        self.pair.server.sh(&format!(
            "ip link add guest{number} master cni0 up type veth peer name eth0 netns {}",
            host.path()
        ))?;
        host.sh(&format!("ip address add {address}/16 dev eth0; ip link set eth0 up; ip route add default via 10.244.0.1"))?;
        Ok(Guest { host, address, number })
    }

    /// Forwards a port of the node to a guest's [`PORT`]. With `hides_source` it is as a NodePort.
    pub fn publish(&self, port: u16, guest: &Guest, hides_source: bool) -> Result<()> {
        let hiding = if hides_source {
            format!("ct original proto-dst {port} masquerade")
        } else {
            String::new()
        };
        let table = format!(
            "table ip to{port} {{
               chain before {{ type nat hook prerouting priority -100; ip daddr 192.0.2.1 tcp dport {port} dnat to {}; }}
               chain after {{ type nat hook postrouting priority 100; meta l4proto tcp {hiding}\n }}
             }}",
            guest.at(PORT)
        );
        self.pair.server.sh(&format!("nft -f - <<'END'\n{table}\nEND")).map(drop)
    }
}
