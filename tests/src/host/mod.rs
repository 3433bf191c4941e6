//! Hosts made of network namespaces.

mod process;
mod side;

use std::{
    ffi::OsStr,
    fs::{self, File},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::{
        fd::{AsFd, AsRawFd},
        unix::process::CommandExt,
    },
    process::Command,
    thread,
};

use anyhow::{Context, Result};
pub use process::{Process, cpu_time, output};
use rustix::{
    mount::{MountFlags, MountPropagationFlags, mount, mount_change},
    process::{Signal, set_parent_process_death_signal},
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space},
};
pub use side::Side;

pub const CLIENT_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const SERVER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
/// The server's end of a [`Pair`], and the client's.
pub const NIC: &str = "nic0";
pub const UPLINK: &str = "uplink0";

/// Host `number` on a [`Pair`]'s network. The server is 1; the client has 2 to 5.
pub fn address(v6: bool, number: u8) -> IpAddr {
    if v6 {
        Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number.into()).into()
    } else {
        Ipv4Addr::new(192, 0, 2, number).into()
    }
}

/// Addresses that are all the client's, after [`Pair::add_crowd`].
pub const CROWD: &str = "198.18.0.0/15";

pub fn in_crowd(number: u16) -> IpAddr {
    Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 1).to_bits() + u32::from(number)).into()
}

pub struct Host(File);

impl Host {
    pub fn new() -> Result<Self> {
        let create = || {
            // SAFETY: only the network namespace is unshared, in a thread that then ends.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
            File::open("/proc/thread-self/ns/net")
        };
        let host = Self(
            thread::spawn(create)
                .join()
                .expect("no panic")
                .context("cannot make a network namespace")?,
        );
        // A new namespace copies the machine's settings.
        host.sysctl("ipv4/ip_forward", "0")?;
        host.sysctl("ipv6/conf/default/accept_dad", "0")?;
        host.sh("ip link set lo up")?;
        Ok(host)
    }

    /// Runs `work` on this host. Sockets that it makes stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let visit = || {
            move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))
                .expect("setns");
            work()
        };
        thread::scope(|scope| scope.spawn(visit).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let (mut command, namespace) = (Command::new(program), self.0.try_clone().expect("dup"));
        let enter = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
        };
        // SAFETY: between fork and exec this makes two system calls and allocates nothing.
        unsafe { command.pre_exec(enter) };
        // Requests between test hosts must never go to a proxy.
        command.env("no_proxy", "*").env("NO_PROXY", "*").env_remove("SUDO_UID");
        command
    }

    /// Runs a shell script that must succeed, and returns its output.
    pub fn sh(&self, script: &str) -> Result<String> {
        output(self.command("sh").args(["-ec", script]))
    }

    pub fn sysctl(&self, name: &str, value: &str) -> Result<()> {
        self.enter(|| fs::write(format!("/proc/sys/net/{name}"), value))
            .with_context(|| format!("cannot set {name}"))
    }

    /// What `ip` takes as the name of this namespace.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Joins this host to `server` with a veth pair, on the IPv4 network `prefix`.0/24.
    /// The server is .1 there and this host .2.
    pub fn join(&self, own_end: &str, server: &Self, server_end: &str, prefix: &str) -> Result<()> {
        // Without GRO on its peer, a veth cannot send from XDP.
        self.sh(&format!(
            "ip link add {own_end} address 02:00:00:00:00:01 type veth peer name {server_end} address 02:00:00:00:00:02 netns {}
             ip address add {prefix}.2/24 dev {own_end}
             ip link set {own_end} up
             ethtool -K {own_end} gro on",
            server.path()
        ))?;

        server.sh(&format!(
            "ip address add {prefix}.1/24 dev {server_end}; ip link set {server_end} up
             ip neighbour replace {prefix}.2 lladdr 02:00:00:00:00:01 dev {server_end}"
        ))?;
        self.sh(&format!("ip neighbour replace {prefix}.1 lladdr 02:00:00:00:00:02 dev {own_end}"))
            .map(drop)
    }
}

/// A client host and a server host, with IPv4 and IPv6 between them.
pub struct Pair {
    pub client: Host,
    pub server: Host,
}

impl Pair {
    pub fn new() -> Result<Self> {
        let pair = Self { client: Host::new()?, server: Host::new()? };
        pair.plug_in()?;
        Ok(pair)
    }

    pub fn add_crowd(&self) -> Result<()> {
        self.client.sh(&format!("ip route add local {CROWD} dev lo"))?;
        self.server.sh(&format!("ip route add {CROWD} via 192.0.2.2")).map(drop)
    }

    /// Makes the veth pair.
    pub fn plug_in(&self) -> Result<()> {
        self.client.join(UPLINK, &self.server, NIC, "192.0.2")?;
        // Neighbours are static so that a first packet is not slower than the rest. Replies to
        // 198.51.100.0/24, which floods claim to come from, end at the client.
        self.server.sh(&format!(
            "ip address add 2001:db8::1/64 dev {NIC}; ip route add 198.51.100.0/24 via 192.0.2.2
             for n in 2 3 4 5; do for a in 192.0.2.$n 2001:db8::$n; do
               ip neighbour replace $a lladdr 02:00:00:00:00:01 dev {NIC}; done; done"
        ))?;
        self.client.sh(&format!(
            "for n in 3 4 5; do ip address add 192.0.2.$n/24 dev {UPLINK}; ip address add 2001:db8::$n/64 dev {UPLINK} preferred_lft 0; done
             ip address add 2001:db8::2/64 dev {UPLINK}
             ip neighbour replace 2001:db8::1 lladdr 02:00:00:00:00:02 dev {UPLINK}"
        ))?;
        self.client.sysctl("ipv4/ip_local_port_range", "10000 64999")
    }
}

/// Gives this process a BPF file system of its own at the usual place, which vanishes with it.
/// Call it before starting any thread.
pub fn private_bpffs() -> Result<()> {
    // SAFETY: only the mount namespace is unshared, while there is one thread.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.context("this needs root")?;
    mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::DOWNSTREAM)?;
    Ok(mount("bpf", "/sys/fs/bpf", "bpf", MountFlags::empty(), None)?)
}
