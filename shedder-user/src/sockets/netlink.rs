//! Netlink framing.

use std::{io, os::fd::OwnedFd};

use bytemuck::{Pod, Zeroable};
use bytes::BufMut;
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

pub const DUMP: u16 = libc::NLM_F_DUMP as u16;
pub const ACK: u16 = libc::NLM_F_ACK as u16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

/// Splits a `T` off the front of `bytes`.
pub fn split<T: Pod>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (front, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(front), rest))
}

/// The type and value of each attribute.
pub fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let ([len, kind], _) = split::<[u16; 2]>(bytes)?;
        let value = bytes.get(4..len.into())?;
        bytes = bytes.get(usize::from(len).next_multiple_of(4)..).unwrap_or_default();
        Some((kind & libc::NLA_TYPE_MASK as u16, value))
    })
}

pub struct Netlink {
    socket: OwnedFd,
    sequence: u32,
    buffer: Vec<u8>,
}

impl Netlink {
    /// `protocol` is `None` for routing.
    pub fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        let socket = net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            protocol,
        )?;
        Ok(Self { socket, sequence: 0, buffer: vec![0; 32 << 10] })
    }

    /// Sends the requests in one call, and gives `on_reply` each reply with its request's index.
    ///
    /// The kernel answers during the send and refills a dump during each receive, so this never
    /// waits. The replies to requests other than dumps must together fit the socket's buffer.
    pub fn exchange(
        &mut self,
        kind: u16,
        flags: u16,
        requests: impl IntoIterator<Item = impl AsRef<[u8]>>,
        mut on_reply: impl FnMut(usize, io::Result<&[u8]>),
    ) -> io::Result<()> {
        let (first, mut message, mut pending) = (self.sequence, Vec::new(), 0_u32);
        for request in requests {
            let len = (size_of::<Header>() + request.as_ref().len()) as u32;
            let flags = flags | libc::NLM_F_REQUEST as u16;
            let header =
                Header { len, kind, flags, sequence: first.wrapping_add(pending), port: 0 };
            message.put_slice(bytemuck::bytes_of(&header));
            message.put_slice(request.as_ref());
            pending += 1;
        }
        let count = pending;
        self.sequence = first.wrapping_add(count);
        if count > 0 {
            net::send(&self.socket, &message, SendFlags::empty())?;
        }
        while pending > 0 {
            let (len, _) = net::recv(&self.socket, &mut self.buffer[..], RecvFlags::DONTWAIT)?;
            let mut rest = &self.buffer[..len];
            while let Some((header, _)) = split::<Header>(rest) {
                let len = header.len as usize;
                let body = rest.get(size_of::<Header>()..len).ok_or(io::ErrorKind::InvalidData)?;
                rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
                // An exchange that failed may have left replies behind.
                let index = header.sequence.wrapping_sub(first);
                if index >= count {
                    continue;
                }
                let is_last = matches!(header.kind.into(), libc::NLMSG_ERROR | libc::NLMSG_DONE);
                match split::<i32>(body) {
                    Some((code @ ..0, _)) if is_last => {
                        on_reply(index as usize, Err(io::Error::from_raw_os_error(-code)));
                    }
                    _ if is_last => {}
                    _ => on_reply(index as usize, Ok(body)),
                }
                pending = pending.saturating_sub((is_last || flags & DUMP == 0).into());
            }
        }
        Ok(())
    }

    /// Sends one request and gives `on_reply` each reply.
    pub fn request(
        &mut self,
        kind: u16,
        flags: u16,
        request: &[u8],
        mut on_reply: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let mut outcome = Ok(());
        self.exchange(kind, flags, [request], |_, reply| match reply {
            Ok(body) => on_reply(body),
            Err(error) => outcome = Err(error),
        })?;
        outcome
    }
}
