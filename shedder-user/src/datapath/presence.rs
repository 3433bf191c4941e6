//! Saying that something in the kernel belongs to a running process, by an abstract socket that is
//! named after it and goes with the process. Each network namespace has its own.

use std::{
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

pub(super) struct Presence {
    _socket: UnixDatagram,
}

fn address(kind: &str, number: u32) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("shedder-{kind}-{number:x}"))
}

impl Presence {
    pub fn announce(kind: &str, number: u32) -> io::Result<Self> {
        let socket = UnixDatagram::bind_addr(&address(kind, number)?)?;
        socket.shutdown(std::net::Shutdown::Both).map(|()| Self { _socket: socket })
    }

    pub fn is_announced(kind: &str, number: u32) -> bool {
        Self::announce(kind, number).is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    }
}
