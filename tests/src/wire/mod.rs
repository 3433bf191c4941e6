//! Single connections and raw frames between test hosts.

mod attached;
mod tun;

use std::{
    io::{self, Read, Write},
    net::{IpAddr, SocketAddr, TcpStream},
    os::fd::AsRawFd,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
pub use attached::{attached_program, open_attached_program, pinned_link_id};
use shedder::sockets::interface;
use shedder_common::{Tier, socket::stamp};
use socket2::{Domain, Socket, Type};
pub use tun::with_tunnel;

use crate::{
    frame::Frame,
    host::{Host, UPLINK},
    millis,
};

pub const XDP_DROP: u32 = 1;
pub const XDP_PASS: u32 = 2;
pub const XDP_TX: u32 = 3;

/// The XDP action that a tc action of shedder's stands for.
pub fn as_xdp_action(tc: u32) -> u32 {
    match tc as i32 {
        -1 => XDP_PASS,
        2 => XDP_DROP,
        7 => XDP_TX,
        other => panic!("tc action {other}"),
    }
}

/// A TCP socket on the calling thread's host, ready to connect to `target`.
pub fn socket(target: SocketAddr, from: Option<IpAddr>, mark: Option<Tier>) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(target), Type::STREAM, None)?;
    mark.map(|tier| stamp(&socket, tier)).transpose()?;
    from.map(|from| socket.bind(&SocketAddr::new(from, 0).into())).transpose()?;
    Ok(socket)
}

/// Connects with one SYN: the wait ends before TCP would send another.
pub fn connect(
    host: &Host,
    target: SocketAddr,
    from: Option<IpAddr>,
    mark: Option<Tier>,
) -> io::Result<TcpStream> {
    let socket = host.enter(|| socket(target, from, mark))?;
    socket.connect_timeout(&target.into(), millis(400))?;
    socket.set_read_timeout(Some(Duration::from_secs(10)))?;
    Ok(socket.into())
}

/// Makes one request on a connection to a lab server, which keeps it open.
pub fn keep_alive_request(stream: &mut TcpStream) -> io::Result<()> {
    stream.write_all(b"GET /keep HTTP/1.1\r\n\r\n")?;
    stream.read_exact(&mut [0; crate::server::RESPONSE.len()])
}

/// A socket that sends and receives whole frames on an interface.
pub fn packet_socket(host: &Host, name: &str, receive: bool) -> Result<Socket> {
    host.enter(|| {
        let index = interface::list()?
            .into_iter()
            .find(|found| found.name == name)
            .context("no such interface")?
            .index;
        let socket = Socket::new(Domain::PACKET, Type::RAW, None)?;
        // SAFETY: `sockaddr_ll` is plain data, for which zeroes are valid.
        let mut address: libc::sockaddr_ll = unsafe { std::mem::zeroed() };
        (address.sll_family, address.sll_ifindex) = (libc::AF_PACKET as u16, index as i32);
        address.sll_protocol = if receive { (libc::ETH_P_ALL as u16).to_be() } else { 0 };
        // SAFETY: the pointer and length are those of `address`.
        let status = unsafe {
            libc::bind(
                socket.as_raw_fd(),
                (&raw const address).cast(),
                size_of_val(&address) as u32,
            )
        };
        ensure!(status == 0, io::Error::last_os_error());
        Ok(socket)
    })
}

/// Sends SYNs that never complete from the client of a pair, at a fixed rate for a fixed time.
pub fn flood(
    client: &Host,
    port: u16,
    tier: Tier,
    per_second: f64,
    lasting: Duration,
) -> Result<()> {
    let (socket, start) = (packet_socket(client, UPLINK, false)?, Instant::now());
    let mut sent = 0_u64;
    while start.elapsed() < lasting {
        if sent as f64 > start.elapsed().as_secs_f64() * per_second {
            sleep(millis(1));
            continue;
        }
        let source = IpAddr::from([198, 51, 100, 1 + (sent % 250) as u8]);
        // A full queue drops the frame, as a network would.
        let _ = socket.send(&Frame::syn(false, port).marked(tier).sent_by(source).bytes());
        sent += 1;
    }
    Ok(())
}

/// Keeps adding clients that send nothing, trickle a header, trickle an upload, or long-poll.
pub fn dawdle(client: &Host, target: SocketAddr, lasting: Duration) -> Result<()> {
    const OPENINGS: [(&str, &str); 4] = [
        ("", ""),
        ("GET / HTTP/1.1\r\nX-Slow: ", "x"),
        ("POST / HTTP/1.1\r\nContent-Length: 1000000\r\n\r\n", "0123456789"),
        ("GET /poll HTTP/1.1\r\n\r\n", ""),
    ];
    let (start, mut open) = (Instant::now(), Vec::new());
    for (round, (opening, drip)) in
        OPENINGS.iter().cycle().enumerate().take_while(|_| start.elapsed() < lasting)
    {
        let mut stream =
            connect(client, target, None, Some(Tier::P3)).context("a slow client was refused")?;
        stream.write_all(opening.as_bytes())?;
        open.push((stream, drip));
        for (stream, drip) in
            open.iter_mut().skip(round % 25).step_by(25).filter(|(_, drip)| !drip.is_empty())
        {
            stream.write_all(drip.as_bytes())?;
        }
        sleep(millis(20));
    }
    Ok(())
}
