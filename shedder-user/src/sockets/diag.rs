//! sock_diag: listing, looking up and destroying sockets.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    time::Duration,
};

use bytemuck::{Pod, Zeroable};
use bytes::BufMut;

use super::netlink::{self, Netlink, attributes, split};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
const INET_DIAG_INFO: u16 = 2;
const INET_DIAG_SKMEMINFO: u16 = 7;
const INET_DIAG_CGROUP_ID: u16 = 21;
const NO_COOKIE: [u32; 2] = [u32::MAX; 2];
const FAMILIES: [u8; 2] = [libc::AF_INET as u8, libc::AF_INET6 as u8];
/// Lookups per call: their replies fit a netlink socket's default buffer.
const BATCH: usize = 48;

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
struct RawId {
    ports: [[u8; 2]; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// `inet_diag_req_v2`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Request {
    family: u8,
    protocol: u8,
    extensions: u8,
    padding: u8,
    states: u32,
    id: RawId,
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
    family: u8,
    raw: RawId,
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

    fn request(&self, extensions: u8) -> [u8; size_of::<Request>()] {
        let (family, protocol) = (self.family, libc::IPPROTO_TCP as u8);
        bytemuck::cast(Request {
            family,
            protocol,
            extensions,
            padding: 0,
            states: !0,
            id: self.raw,
        })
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
    fn parse(body: &[u8], tcp: bool) -> Option<Self> {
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

/// A sock_diag socket, which sees the network namespace that it was opened in.
pub struct Diag(Netlink);

const fn extension(attribute: u16) -> u8 {
    1 << (attribute - 1)
}

impl Diag {
    pub fn open() -> io::Result<Self> {
        Netlink::open(Some(rustix::net::netlink::SOCK_DIAG)).map(Self)
    }

    fn dump(
        &mut self,
        tcp: bool,
        states: &[State],
        extensions: u8,
        ports: &RangeInclusive<u16>,
        mut on_socket: impl FnMut(Socket),
    ) -> io::Result<()> {
        const BYTECODE: u16 = 1;
        const LOCAL_PORT_AT_LEAST: u8 = 2;
        const LOCAL_PORT_AT_MOST: u8 = 3;
        let protocol = if tcp { libc::IPPROTO_TCP } else { libc::IPPROTO_UDP } as u8;
        let states = states.iter().map(|state| 1 << *state as u32).sum();
        for family in FAMILIES {
            let request = Request { family, protocol, extensions, states, ..Request::zeroed() };
            let mut message = bytemuck::bytes_of(&request).to_vec();
            message.put_slice(bytemuck::bytes_of(&[20, BYTECODE]));
            // Each test goes on to the next, or jumps past the end to reject.
            for (test, reject, port) in
                [(LOCAL_PORT_AT_LEAST, 20, ports.start()), (LOCAL_PORT_AT_MOST, 12, ports.end())]
            {
                message.put_slice(&[test, 8]);
                message.put_slice(bytemuck::bytes_of(&[reject, 0, *port]));
            }
            self.0.request(SOCK_DIAG_BY_FAMILY, netlink::DUMP, &message, |body| {
                Socket::parse(body, tcp).map(&mut on_socket);
            })?;
        }
        Ok(())
    }

    /// The TCP listeners on these ports. The cost does not depend on how many connections are open.
    pub fn listeners(&mut self, ports: &RangeInclusive<u16>) -> io::Result<Vec<Socket>> {
        let mut found = Vec::new();
        self.dump(true, &[State::Listen], 0, ports, |socket| found.push(socket))?;
        Ok(found)
    }

    /// The UDP sockets on these ports that take datagrams from anyone.
    pub fn receivers(&mut self, ports: &RangeInclusive<u16>) -> io::Result<Vec<Socket>> {
        let (mut found, extensions) = (Vec::new(), extension(INET_DIAG_SKMEMINFO));
        self.dump(false, &[State::Closed], extensions, ports, |socket| found.push(socket))?;
        Ok(found)
    }

    /// Visits every open TCP connection on these ports, which takes time in proportion to all on the host.
    pub fn connections(
        &mut self,
        ports: &RangeInclusive<u16>,
        with_info: bool,
        on_socket: impl FnMut(Socket),
    ) -> io::Result<()> {
        let extensions = if with_info { extension(INET_DIAG_INFO) } else { 0 };
        self.dump(true, &[State::Established, State::CloseWait], extensions, ports, on_socket)
    }

    /// The present state of each connection, or `None` if it has gone.
    pub fn look_up(&mut self, ids: &[SocketId]) -> io::Result<Vec<Option<Socket>>> {
        let mut found = vec![None; ids.len()];
        for (ids, found) in ids.chunks(BATCH).zip(found.chunks_mut(BATCH)) {
            let requests = ids.iter().map(|id| id.request(extension(INET_DIAG_INFO)));
            self.0.exchange(SOCK_DIAG_BY_FAMILY, 0, requests, |index, reply| {
                // A lookup that misses falls back to the listener.
                let socket = reply.ok().and_then(|body| Socket::parse(body, true));
                found[index] = socket.filter(|socket| socket.state != State::Listen);
            })?;
        }
        Ok(found)
    }

    /// Resets a connection that [`Self::connections`] listed. Returns whether it was still there.
    ///
    /// The id's cookie is what keeps the kernel from falling back to the listener.
    pub fn destroy(&mut self, id: &SocketId) -> io::Result<bool> {
        if id.raw.cookie == NO_COOKIE || id.peer().port() == 0 {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        match self.0.request(SOCK_DESTROY, netlink::ACK, &id.request(0), |_| {}) {
            Ok(()) => Ok(true),
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE)) => {
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }
}
