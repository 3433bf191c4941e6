//! A socket as sock_diag describes it.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use bytemuck::{Pod, Zeroable};

use super::netlink::{attributes, split};

pub(super) const INET_DIAG_INFO: u16 = 2;
pub(super) const INET_DIAG_SKMEMINFO: u16 = 7;
const INET_DIAG_CGROUP_ID: u16 = 21;
const NO_COOKIE: [u32; 2] = [u32::MAX; 2];
pub(super) const FAMILIES: [u8; 2] = [libc::AF_INET as u8, libc::AF_INET6 as u8];

/// The states that shedder tells apart, numbered as the kernel does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Established = 1,
    /// The handshake is not over, or the listener defers accepting until data arrives.
    SynReceived = 3,
    /// Also a UDP socket that is not connected.
    Closed = 7,
    /// The peer has closed its side.
    CloseWait = 8,
    Listen = 10,
    Closing = 11,
}

/// `inet_diag_sockid`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RawId {
    ports: [[u8; 2]; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// `inet_diag_msg`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Message {
    family: u8,
    state: u8,
    timers: [u8; 2],
    id: RawId,
    expires: u32,
    queues: [u32; 2],
    uid: u32,
    inode: u32,
}

/// Names a TCP socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SocketId {
    pub(super) family: u8,
    pub(super) raw: RawId,
}

impl SocketId {
    /// Whichever socket takes packets from `peer` to `local` that arrive on `interface`.
    pub fn of_packets(local: SocketAddr, peer: SocketAddr, interface: u32) -> Self {
        let octets = |address: SocketAddr| match address.ip() {
            IpAddr::V4(v4) => (u128::from(v4.to_bits()) << 96).to_be_bytes(),
            IpAddr::V6(v6) => v6.octets(),
        };
        let ports = [local, peer].map(|end| end.port().to_be_bytes());
        let raw =
            RawId { ports, addresses: [local, peer].map(octets), interface, cookie: NO_COOKIE };
        Self { family: FAMILIES[usize::from(local.is_ipv6())], raw }
    }

    fn end(&self, side: usize) -> SocketAddr {
        let octets @ [a, b, c, d, ..] = self.raw.addresses[side];
        let ip =
            if self.family == FAMILIES[0] { IpAddr::from([a, b, c, d]) } else { octets.into() };
        SocketAddr::new(ip.to_canonical(), u16::from_be_bytes(self.raw.ports[side]))
    }

    pub fn local(&self) -> SocketAddr {
        self.end(0)
    }

    pub fn peer(&self) -> SocketAddr {
        self.end(1)
    }

    /// A number that no other socket has had since boot.
    pub fn cookie(&self) -> u64 {
        u64::from(self.raw.cookie[1]) << 32 | u64::from(self.raw.cookie[0])
    }

    /// Whether it names one connection that the kernel listed, and so can never match a listener.
    pub(super) fn is_listed_connection(&self) -> bool {
        self.raw.cookie != NO_COOKIE && self.peer().port() != 0
    }
}

/// What `tcp_info` says about the exchange of data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpInfo {
    pub since_data_sent: Duration,
    pub since_data_received: Duration,
    /// A FIN counts as one byte.
    pub bytes_received: u64,
    pub bytes_sent: u64,
    pub data_segments_in: u32,
    pub data_segments_out: u32,
}

impl TcpInfo {
    fn parse(info: &[u8]) -> Option<Self> {
        let word = |at: usize| Some(split::<u32>(info.get(at..)?)?.0);
        let long = |at: usize| Some(split::<u64>(info.get(at..)?)?.0);
        Some(Self {
            since_data_sent: Duration::from_millis(word(44)?.into()),
            since_data_received: Duration::from_millis(word(52)?.into()),
            bytes_received: long(128)?,
            data_segments_in: word(152)?,
            data_segments_out: word(156)?,
            bytes_sent: long(200)?,
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Socket {
    pub id: SocketId,
    pub tcp: bool,
    pub state: State,
    /// For a listener, connections to accept; otherwise bytes to read, or for UDP the space they take.
    pub queued: u32,
    /// For a listener or a UDP socket, the most that `queued` can be.
    pub room: u32,
    /// Zero until the connection is accepted.
    pub inode: u32,
    /// The inode of the version 2 cgroup that the socket was made in.
    pub cgroup: Option<u64>,
    pub info: Option<TcpInfo>,
}

impl Socket {
    pub(super) fn parse(body: &[u8], tcp: bool) -> Option<Self> {
        let (Message { family, state, id, queues, inode, .. }, rest) = split(body)?;
        let named = [
            State::Established,
            State::SynReceived,
            State::Closed,
            State::CloseWait,
            State::Listen,
        ];
        let mut socket = Self {
            id: SocketId { family, raw: id },
            tcp,
            state: named.into_iter().find(|named| *named as u8 == state).unwrap_or(State::Closing),
            queued: queues[0],
            // The kernel lets one more in than the backlog says.
            room: queues[1].saturating_add(1),
            inode,
            cgroup: None,
            info: None,
        };
        for (kind, value) in attributes(rest) {
            match kind {
                INET_DIAG_INFO => socket.info = TcpInfo::parse(value),
                INET_DIAG_SKMEMINFO => socket.room = split::<[u32; 2]>(value)?.0[1],
                INET_DIAG_CGROUP_ID => socket.cgroup = split(value).map(|(id, _)| id),
                _ => {}
            }
        }
        Some(socket)
    }
}
