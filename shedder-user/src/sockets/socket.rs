//! A socket as sock_diag describes it.

use std::{
    mem::offset_of,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use bytemuck::{Pod, Zeroable};
use linux_raw_sys::net::tcp_info;

use super::netlink::{attributes, split};
use crate::engine::observation::{Connection, ConnectionState, Exchange, Phase};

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

/// Whichever socket takes the connection's packets.
impl From<Connection> for SocketId {
    fn from(Connection { local, peer, interface }: Connection) -> Self {
        let octets = |address: SocketAddr| match address.ip() {
            IpAddr::V4(v4) => (u128::from(v4.to_bits()) << 96).to_be_bytes(),
            IpAddr::V6(v6) => v6.octets(),
        };
        let ports = [local, peer].map(|end| end.port().to_be_bytes());
        let raw =
            RawId { ports, addresses: [local, peer].map(octets), interface, cookie: NO_COOKIE };
        Self { family: FAMILIES[usize::from(local.is_ipv6())], raw }
    }
}

impl From<SocketId> for Connection {
    fn from(id: SocketId) -> Self {
        Self { local: id.local(), peer: id.peer(), interface: id.raw.interface }
    }
}

impl SocketId {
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

/// Reads a `tcp_info` field by field, since an older kernel's is shorter.
fn exchange(info: &[u8]) -> Option<Exchange> {
    let word = |at: usize| Some(split::<u32>(info.get(at..)?)?.0);
    let long = |at: usize| Some(split::<u64>(info.get(at..)?)?.0);
    let millis = |at: usize| Some(Duration::from_millis(word(at)?.into()));
    Some(Exchange {
        since_data_sent: millis(offset_of!(tcp_info, tcpi_last_data_sent))?,
        since_data_received: millis(offset_of!(tcp_info, tcpi_last_data_recv))?,
        bytes_received: long(offset_of!(tcp_info, tcpi_bytes_received))?,
        data_segments_in: word(offset_of!(tcp_info, tcpi_data_segs_in))?,
        bytes_sent: long(offset_of!(tcp_info, tcpi_bytes_sent))?,
    })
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
    pub info: Option<Exchange>,
}

impl Socket {
    /// `None` once the server has closed it.
    pub fn connection_state(&self) -> Option<ConnectionState> {
        let phase = match self.state {
            State::SynReceived => Phase::Handshaking,
            State::Closed | State::Closing | State::Listen => return None,
            _ if self.inode == 0 => Phase::Unaccepted,
            State::CloseWait => Phase::HalfClosed,
            State::Established => Phase::Open,
        };
        let exchange = self.info.unwrap_or_default();
        Some(ConnectionState { phase, bytes_unread: self.queued, exchange })
    }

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
                INET_DIAG_INFO => socket.info = exchange(value),
                INET_DIAG_SKMEMINFO => socket.room = split::<[u32; 2]>(value)?.0[1],
                INET_DIAG_CGROUP_ID => socket.cgroup = split(value).map(|(id, _)| id),
                _ => {}
            }
        }
        Some(socket)
    }
}
