//! Connections whose two ends a test holds, and a server on which they are timed.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result};
use lab::{
    host::{Host, Pair},
    millis, secs,
    timed::Timed,
    wire,
};
use shedder::{
    clock,
    datapath::{Hook, TimingLink},
    engine::request::{RequestEvent, RequestKind},
};
use shedder_common::Tier;
use socket2::{Domain, Protocol, Socket, Type};

use crate::rig::{PORT, at, web};

pub const GET: &[u8] = b"GET / HTTP/1.1\r\nHost: example.com\r\nAccept: */*\r\n\r\n";
pub const OK: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

/// A client, and a server whose requests are timed.
pub struct Stage {
    _link: TimingLink,
    pub timed: Timed,
    pub pair: Pair,
}

impl Stage {
    pub fn new(keys: &str, hook: Option<Hook>) -> Result<Self> {
        let pair = Pair::new()?;
        let timed = Timed::new(&pair.server, &web(keys))?;
        Ok(Self { _link: timed.attach(&pair.server, hook)?, timed, pair })
    }

    pub fn events(&mut self) -> Vec<RequestEvent> {
        self.timed.tick().0.events
    }

    pub fn kinds(&mut self) -> Vec<RequestKind> {
        self.events().iter().map(|event| event.kind).collect()
    }

    pub fn open(&self, listener: &TcpListener, v6: bool, tier: Tier) -> Result<Ends> {
        Ends::accept(wire::connect(&self.pair.client, at(v6, PORT), None, Some(tier))?, listener)
    }

    /// Makes one slow exchange, which must give just these events, each at its true time.
    pub fn expect_timed(&mut self, ends: &mut Ends, asked: RequestKind) -> Result<()> {
        let asking = ends.ask(GET)?;
        sleep(millis(30));
        let answering = ends.answer(OK)?;
        let events = self.events();
        let [first, second, third] = events[..] else { panic!("{events:?}") };
        assert_eq!((first.kind, second.kind, second.id), (asked, RequestKind::Answered, first.id));
        assert_eq!((third.kind, third.at), (RequestKind::Completed, second.at));
        assert!(asking.contains(&first.at) && answering.contains(&second.at), "{events:?}");
        Ok(())
    }
}

pub fn asked(tier: Tier, first: bool) -> RequestKind {
    RequestKind::Asked { tier, port: PORT, weight: 1.0, first, observed: false }
}

/// Both ends of a connection.
pub struct Ends {
    pub client: TcpStream,
    pub server: TcpStream,
}

type Span = std::ops::RangeInclusive<Duration>;

/// Returns a span in which the bytes were sent and received.
fn convey(from: &mut TcpStream, to: &mut TcpStream, bytes: &[u8]) -> Result<Span> {
    let start = clock::now();
    from.write_all(bytes)?;
    to.read_exact(&mut vec![0; bytes.len()])?;
    Ok(start..=clock::now())
}

impl Ends {
    pub fn accept(client: TcpStream, listener: &TcpListener) -> Result<Self> {
        let server = listener.accept()?.0;
        for end in [&client, &server] {
            end.set_read_timeout(Some(secs(10)))?;
            end.set_nodelay(true)?;
        }
        Ok(Self { client, server })
    }

    pub fn ask(&mut self, bytes: &[u8]) -> Result<Span> {
        convey(&mut self.client, &mut self.server, bytes)
    }

    pub fn answer(&mut self, bytes: &[u8]) -> Result<Span> {
        convey(&mut self.server, &mut self.client, bytes)
    }
}

pub fn socket(host: &Host, protocol: Protocol) -> Result<Socket> {
    Ok(host.enter(|| Socket::new(Domain::IPV4, Type::STREAM, Some(protocol)))?)
}

pub fn listen(socket: Socket) -> Result<TcpListener> {
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from(([0; 4], PORT)).into())?;
    socket.listen(16)?;
    Ok(socket.into())
}

/// One of a host's counters in `/proc/net/netstat`.
pub fn network_counter(host: &Host, name: &str) -> Result<u64> {
    let text = host.enter(|| std::fs::read_to_string("/proc/thread-self/net/netstat"))?;
    let lines: Vec<_> = text.lines().collect();
    let mut all = lines.chunks(2).flat_map(|pair| pair[0].split(' ').zip(pair[1].split(' ')));
    Ok(all.find(|(found, _)| *found == name).with_context(|| format!("no {name}"))?.1.parse()?)
}
