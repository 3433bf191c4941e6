//! A server with a thread a connection in front of a pool, on sockets that packaged servers lack.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::{runtime::Handle, sync::Semaphore};

use crate::{
    host::{NIC, Pair, UPLINK},
    server::{RESPONSE, is_complete},
};

/// The bridge or macvlan on top of [`NIC`].
const UPPER: &str = "upper0";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Quirk {
    None,
    /// Sends a line before it reads, as mail servers and MySQL do.
    SpeaksFirst,
    /// Bound to a bridge with `SO_BINDTODEVICE`.
    Bridge,
    /// Likewise to a macvlan.
    Macvlan,
    Mptcp,
}

impl Quirk {
    /// Makes the device that the server binds to, and moves the server's IPv4 address there.
    pub(super) fn prepare(self, pair: &Pair) -> Result<()> {
        const MAC: &str = "02:00:00:00:00:03";
        let add = format!("ip link add {UPPER} address {MAC}");
        let make = match self {
            Self::Bridge => format!("{add} type bridge; ip link set {NIC} master {UPPER}"),
            Self::Macvlan => format!("{add} link {NIC} type macvlan"),
            Self::None | Self::SpeaksFirst | Self::Mptcp => return Ok(()),
        };
        pair.server.sh(&format!(
            "{make}; ip -4 address flush dev {NIC}
             ip address add 192.0.2.1/24 dev {UPPER}; ip link set {UPPER} up
             ip neighbour replace 192.0.2.2 lladdr 02:00:00:00:00:01 dev {UPPER}"
        ))?;
        pair.client
            .sh(&format!("ip neighbour replace 192.0.2.1 lladdr {MAC} dev {UPLINK}"))
            .map(drop)
    }
}

#[derive(clap::Args)]
pub struct Threads {
    port: u16,
    slots: usize,
    quirk: Quirk,
}

impl Threads {
    /// Serves until it is killed.
    pub fn serve(self) -> Result<()> {
        let protocol = (self.quirk == Quirk::Mptcp).then_some(Protocol::MPTCP);
        let socket = Socket::new(Domain::IPV4, Type::STREAM, protocol)?;
        if matches!(self.quirk, Quirk::Bridge | Quirk::Macvlan) {
            socket.bind_device(Some(UPPER.as_bytes()))?;
        }
        socket.set_reuse_address(true)?;
        socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, self.port)).into())?;
        socket.listen(4096)?;
        // Tokio's semaphore is first come, first served.
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        let pool = Arc::new(Semaphore::new(self.slots));
        for stream in TcpListener::from(socket).incoming().flatten() {
            let (pool, runtime) = (pool.clone(), runtime.handle().clone());
            thread::Builder::new().spawn(move || converse(stream, self.quirk, &pool, &runtime))?;
        }
        Ok(())
    }
}

fn converse(mut stream: TcpStream, quirk: Quirk, pool: &Semaphore, runtime: &Handle) -> Result<()> {
    if quirk == Quirk::SpeaksFirst {
        stream.write_all(b"220 lab\r\n")?;
    }
    let (mut request, mut buffer) = (Vec::new(), [0; 1024]);
    while let len @ 1.. = stream.read(&mut buffer)? {
        request.extend(&buffer[..len]);
        if is_complete(&request) {
            let cost = cost(&std::mem::take(&mut request)).context("the request names no cost")?;
            let slot = runtime.block_on(pool.acquire())?;
            thread::sleep(cost);
            drop(slot);
            stream.write_all(RESPONSE)?;
        }
    }
    Ok(())
}

fn cost(request: &[u8]) -> Option<Duration> {
    let (_, rest) = str::from_utf8(request).ok()?.split_once("?us=")?;
    rest.split(' ').next()?.parse().ok().map(Duration::from_micros)
}
