//! Scripted connections, through the tracker and on into [`Conversations`].

use std::{net::SocketAddr, time::Duration};

use shedder_common::{
    Dscp,
    connection::{Event, Segment},
    maps::Nanos,
    mptcp::Mptcp,
    packet::{ACK, SYN, Tuple},
    protocol::Side,
    rules::ServiceId,
};

use crate::{
    config::Source,
    engine::{TICK, observation::Requests, request::RequestKind},
    observe::Conversations,
    rules::{Ids, compile, native::NativeMaps, native_tracker::NativeTracker},
};

pub const MILLI: Nanos = 1_000_000;
const CONFIG: &str = "[[service]]\nname = \"web\"\nports = [\"80=P1\"]\nobserve-ports = [9000]";

pub struct Network {
    maps: NativeMaps,
    tracker: NativeTracker,
    pub conversations: Conversations,
    /// The events that the next tick will hear.
    pub ring: Vec<Event>,
    pub events_made: usize,
    now: Nanos,
    service: ServiceId,
    connections: u32,
}

#[derive(Clone)]
pub struct Connection {
    tuple: Tuple,
    /// The next sequence number of the client and of the server.
    pub next: [u32; 2],
    pub option: Mptcp,
}

impl Network {
    pub fn new() -> Self {
        let config = Source::default().parse(CONFIG).unwrap();
        let ids = Ids::default().carried_to(&config);
        let mut network = Self {
            maps: NativeMaps::new(compile(&config, &ids).unwrap()),
            tracker: NativeTracker::default(),
            conversations: Conversations::default(),
            ring: Vec::new(),
            events_made: 0,
            now: 0,
            service: ids.service("web"),
            connections: 0,
        };
        network.wait(1000);
        network
    }

    /// One whose port has just shown that it answers.
    pub fn answering() -> Self {
        let mut network = Self::new();
        for _ in 0..3 {
            let it = &mut network.connect();
            network.exchange(it, b"ping", 0, b"pong");
        }
        // Until those turns have faded from the share that is multiplexed.
        network.wait(300_000);
        network
    }

    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.now)
    }

    pub fn wait(&mut self, millis: u64) {
        self.wait_nanos(millis * MILLI);
    }

    pub fn wait_nanos(&mut self, nanos: Nanos) {
        let (end, tick) = (self.now + nanos, TICK.as_nanos() as Nanos);
        while (self.now + 1).next_multiple_of(tick) <= end {
            self.now = (self.now + 1).next_multiple_of(tick);
            self.tick();
        }
        self.now = end;
        self.maps.set_time(end);
    }

    fn tick(&mut self) {
        let events = std::mem::take(&mut self.ring);
        for (service, sampling) in self.conversations.hear(self.now(), &events) {
            self.tracker.sampling[service.index()] = sampling;
        }
    }

    /// A connection whose handshake was not seen.
    pub fn older(&mut self, port: u16) -> Connection {
        self.connections += 1;
        let client = SocketAddr::from((((10 << 24) + self.connections).to_be_bytes(), 40_000));
        let tuple = Tuple::new(client, ([192, 0, 2, 1], port).into());
        // The client's numbers wrap early on.
        Connection { tuple, next: [u32::MAX - 50, self.connections << 12], option: Mptcp::ABSENT }
    }

    pub fn accept(&mut self, mut connection: Connection) -> Connection {
        self.send(&mut connection, Side::Server, SYN, &[]);
        self.send(&mut connection, Side::Client, 0, &[]);
        connection
    }

    pub fn connect(&mut self) -> Connection {
        let connection = self.older(80);
        self.accept(connection)
    }

    pub fn send(&mut self, connection: &mut Connection, side: Side, flags: u8, payload: &[u8]) {
        let (own, len) = (usize::from(side == Side::Server), payload.len() as u32);
        let Connection { tuple, next, option } = *connection;
        let (seq, ack, dscp) = (next[own], next[1 - own], Dscp::from_traffic_class(0));
        let segment = Segment { tuple, dscp, flags: flags | ACK, seq, ack, payload: 0, len };
        // A SYN or a FIN takes a number.
        connection.next[own] = seq.wrapping_add(len + u32::from(flags & 3 != 0));
        let events = self.tracker.track_segment(&self.maps, side, &segment, payload, option);
        self.events_made += events.len();
        self.ring.extend(events);
    }

    pub fn client(&mut self, connection: &mut Connection, payload: &[u8]) {
        self.send(connection, Side::Client, 0, payload);
    }

    pub fn server(&mut self, connection: &mut Connection, payload: &[u8]) {
        self.send(connection, Side::Server, 0, payload);
    }

    /// The client sends this before the server's last `unseen` bytes have reached it.
    pub fn client_crossing(&mut self, connection: &mut Connection, unseen: usize, payload: &[u8]) {
        connection.next[1] -= unseen as u32;
        self.client(connection, payload);
        connection.next[1] += unseen as u32;
    }

    pub fn exchange(
        &mut self,
        connection: &mut Connection,
        ask: &[u8],
        millis: u64,
        answer: &[u8],
    ) {
        self.client(connection, ask);
        self.wait(millis);
        self.server(connection, answer);
    }

    pub fn take(&mut self) -> Requests {
        self.tick();
        self.conversations.take(self.service)
    }

    /// The events since the last call, each with the milliseconds since the one before. An answer
    /// that is complete with its first byte is only `Answered`.
    pub fn story(&mut self) -> String {
        let mut events = self.take().events;
        events.dedup_by(|later, earlier| {
            (earlier.kind, later.kind) == (RequestKind::Answered, RequestKind::Completed)
                && (earlier.id, earlier.at) == (later.id, later.at)
        });
        let mut last = events.first().map_or(Duration::ZERO, |event| event.at);
        let words = events.iter().map(|event| {
            let gap = (event.at - std::mem::replace(&mut last, event.at)).as_millis();
            match event.kind {
                RequestKind::Asked { first: true, .. } => "First".into(),
                RequestKind::Asked { .. } => "Asked".into(),
                kind => format!("{kind:?}+{gap}"),
            }
        });
        words.collect::<Vec<_>>().join(" ")
    }
}
