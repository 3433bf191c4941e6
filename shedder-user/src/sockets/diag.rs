//! sock_diag: listing, looking up and destroying sockets.

use std::{io, ops::RangeInclusive};

use bytemuck::{Pod, Zeroable};
use bytes::BufMut;

use super::{
    netlink::{self, Netlink},
    socket::{FAMILIES, INET_DIAG_INFO, INET_DIAG_SKMEMINFO, RawId, Socket, SocketId, State},
    unix::{self, UnixListener},
};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
/// Lookups per call: their replies fit a netlink socket's default buffer.
const BATCH: usize = 48;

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

impl Request {
    fn for_one(id: &SocketId, extensions: u8) -> [u8; size_of::<Self>()] {
        let (family, protocol) = (id.family, libc::IPPROTO_TCP as u8);
        bytemuck::cast(Self { family, protocol, extensions, padding: 0, states: !0, id: id.raw })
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

    /// The Unix listeners. This takes time in proportion to all the namespace's Unix sockets, and
    /// so would asking for one.
    pub fn unix_listeners(&mut self) -> io::Result<Vec<UnixListener>> {
        let (mut found, request) = (Vec::new(), unix::Request::for_listeners());
        self.0.request(
            SOCK_DIAG_BY_FAMILY,
            netlink::DUMP,
            bytemuck::bytes_of(&request),
            |body| {
                found.extend(UnixListener::parse(body));
            },
        )?;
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
        // A lookup that misses falls back to the listener.
        self.find(ids, extension(INET_DIAG_INFO), |socket| socket.state != State::Listen)
    }

    /// The present state of listeners that were listed before, for a fraction of a listing's cost.
    /// `None` if one has gone, or shares its port with `SO_REUSEPORT` and so cannot be singled out.
    pub fn revisit(&mut self, listeners: &[SocketId]) -> io::Result<Option<Vec<Socket>>> {
        Ok(self.find(listeners, 0, |socket| socket.state == State::Listen)?.into_iter().collect())
    }

    fn find(
        &mut self,
        ids: &[SocketId],
        extensions: u8,
        is_wanted: fn(&Socket) -> bool,
    ) -> io::Result<Vec<Option<Socket>>> {
        let mut found = vec![None; ids.len()];
        for (ids, found) in ids.chunks(BATCH).zip(found.chunks_mut(BATCH)) {
            let requests = ids.iter().map(|id| Request::for_one(id, extensions));
            self.0.exchange(SOCK_DIAG_BY_FAMILY, 0, requests, |index, reply| {
                found[index] =
                    reply.ok().and_then(|body| Socket::parse(body, true)).filter(is_wanted);
            })?;
        }
        Ok(found)
    }

    /// Resets a connection that [`Self::connections`] listed. Returns whether it was still there.
    ///
    /// The id's cookie is what keeps the kernel from falling back to the listener.
    pub fn destroy(&mut self, id: &SocketId) -> io::Result<bool> {
        if !id.is_listed_connection() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        match self.0.request(SOCK_DESTROY, netlink::ACK, &Request::for_one(id, 0), |_| {}) {
            Ok(()) => Ok(true),
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE)) => {
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }
}
