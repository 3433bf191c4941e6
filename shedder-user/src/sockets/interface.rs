//! Network interfaces. Read over netlink, since `/sys/class/net` may show another namespace's.

use std::{io, net::IpAddr, os::fd::OwnedFd};

use bytemuck::{Pod, Zeroable};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, netlink::SocketAddrNetlink};

use super::netlink::{self, Netlink, attributes, split};
use crate::config::Mode;

const IFLA_XDP_ATTACHED: u16 = 2;
const IFLA_XDP_PROG_ID: u16 = 4;

/// `ifinfomsg`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Message {
    family: u16,
    hardware: u16,
    index: u32,
    flags: u32,
    change: u32,
}

/// What comes before the IP header of a device's packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Framing {
    Ethernet,
    Bare,
    #[default]
    Other,
}

impl Framing {
    fn of(hardware: u16) -> Self {
        const RAW_IP: u16 = 519;
        const IP6_GRE: u16 = 823;
        match hardware {
            libc::ARPHRD_ETHER | libc::ARPHRD_LOOPBACK => Self::Ethernet,
            libc::ARPHRD_NONE
            | libc::ARPHRD_VOID
            | libc::ARPHRD_PPP
            | libc::ARPHRD_TUNNEL
            | libc::ARPHRD_TUNNEL6
            | libc::ARPHRD_SIT
            | libc::ARPHRD_IPGRE
            | RAW_IP
            | IP6_GRE => Self::Bare,
            _ => Self::Other,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub alternative_names: Vec<String>,
    /// The kind of a virtual device, such as `veth`.
    pub kind: Option<String>,
    pub framing: Framing,
    /// The index of the bond or bridge that it is part of.
    pub master: Option<u32>,
    pub received_packets: u64,
    pub is_loopback: bool,
    pub is_up: bool,
    pub mtu: u32,
    pub receive_queues: u32,
    pub xdp: Option<AttachedXdp>,
}

#[derive(Clone, Copy, Debug)]
pub struct AttachedXdp {
    /// Zero if there are several.
    pub program: u32,
    pub mode: Mode,
}

fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value).trim_end_matches('\0').into()
}

fn number(value: &[u8]) -> u32 {
    split(value).map_or(0, |(number, _)| number)
}

impl Interface {
    fn parse(body: &[u8]) -> Option<Self> {
        let (message, rest) = split::<Message>(body)?;
        let is_loopback = message.hardware == libc::ARPHRD_LOOPBACK;
        let mut interface = Self {
            index: message.index,
            framing: Framing::of(message.hardware),
            is_loopback,
            is_up: message.flags & libc::IFF_UP as u32 != 0,
            ..Self::default()
        };
        for (kind, value) in attributes(rest) {
            let nested =
                |wanted| attributes(value).find(|(kind, _)| *kind == wanted).map(|found| found.1);
            match kind {
                libc::IFLA_IFNAME => interface.name = text(value),
                libc::IFLA_MTU => interface.mtu = number(value),
                libc::IFLA_MASTER => interface.master = Some(number(value)),
                libc::IFLA_STATS64 => {
                    interface.received_packets = split(value).map_or(0, |it| it.0)
                }
                libc::IFLA_NUM_RX_QUEUES => interface.receive_queues = number(value),
                libc::IFLA_LINKINFO => interface.kind = nested(libc::IFLA_INFO_KIND).map(text),
                libc::IFLA_PROP_LIST => {
                    interface.alternative_names =
                        attributes(value).map(|(_, name)| text(name)).collect();
                }
                libc::IFLA_XDP => {
                    let mode = match nested(IFLA_XDP_ATTACHED) {
                        None | Some([0]) => continue,
                        Some([2]) => Mode::Generic,
                        Some(_) => Mode::Native,
                    };
                    let program = nested(IFLA_XDP_PROG_ID).map_or(0, number);
                    interface.xdp = Some(AttachedXdp { program, mode });
                }
                _ => {}
            }
        }
        Some(interface)
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.name == name || self.alternative_names.iter().any(|alternative| alternative == name)
    }
}

/// Every interface in the calling thread's network namespace.
pub fn list() -> io::Result<Vec<Interface>> {
    let (mut found, request) = (Vec::new(), Message::zeroed());
    Netlink::open(None)?.request(
        libc::RTM_GETLINK,
        netlink::DUMP,
        bytemuck::bytes_of(&request),
        |body| {
            found.extend(Interface::parse(body));
        },
    )?;
    Ok(found)
}

/// The addresses that others can reach that namespace by, each with the index of its interface.
pub fn addresses() -> io::Result<Vec<(IpAddr, u32)>> {
    let mut found = Vec::new();
    // An `ifaddrmsg` is a family, a prefix length, flags, a scope and an index.
    Netlink::open(None)?.request(libc::RTM_GETADDR, netlink::DUMP, &[0; 8], |body| {
        let Some(([_, _, _, scope, index @ ..], rest)) = split::<[u8; 8]>(body) else { return };
        // On a point-to-point link, the plain address is the peer's.
        let of_kind = |wanted| attributes(rest).find(|(kind, _)| *kind == wanted).map(|it| it.1);
        let bytes =
            of_kind(libc::IFA_LOCAL).or_else(|| of_kind(libc::IFA_ADDRESS)).unwrap_or_default();
        let address = <[u8; 4]>::try_from(bytes)
            .map(IpAddr::from)
            .or(<[u8; 16]>::try_from(bytes).map(IpAddr::from));
        let is_link_local =
            |it: &IpAddr| matches!(it, IpAddr::V6(it) if it.is_unicast_link_local());
        let usable = address.ok().filter(|it| scope < libc::RT_SCOPE_HOST && !is_link_local(it));
        found.extend(usable.map(|address| (address, u32::from_ne_bytes(index))));
    })?;
    Ok(found)
}

/// One interface.
pub fn get(index: u32) -> Option<Interface> {
    let (mut found, request) = (None, Message { index, ..Message::zeroed() });
    let keep = |body: &[u8]| found = Interface::parse(body);
    Netlink::open(None)
        .ok()?
        .request(libc::RTM_GETLINK, 0, bytemuck::bytes_of(&request), keep)
        .ok()?;
    found
}

/// Becomes readable when an interface appears, changes or goes.
pub struct Changes(tokio::io::unix::AsyncFd<OwnedFd>);

impl Changes {
    pub fn subscribe() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        net::bind(&socket, &SocketAddrNetlink::new(0, libc::RTMGRP_LINK as u32))?;
        // SAFETY: an `OwnedFd` stays open and the same for as long as it lives.
        Ok(Self(unsafe { tokio::io::unix::AsyncFd::register(socket) }?))
    }

    /// Waits for a change. What changed is not said: events can be lost, so callers look afresh.
    pub async fn next(&self) -> io::Result<()> {
        let mut ready = self.0.readable().await?;
        let mut discard = [0; 64];
        while matches!(
            net::recv(self.0.get_ref(), &mut discard, net::RecvFlags::DONTWAIT),
            Ok(_) | Err(rustix::io::Errno::NOBUFS)
        ) {}
        ready.clear_ready();
        Ok(())
    }
}
