//! What the engine is told: raw facts about one replica of a service, with no judgement in them.

use std::{net::SocketAddr, time::Duration};

use shedder_common::counters::{ServiceCounters, TierCounters, TurnCounters};

use super::{Known, request::RequestEvent};
use crate::config::Service;

/// One tick's news. A part that is `None` has not been read anew, and its last value stands.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    /// The kernel program's totals so far.
    pub counters: ServiceCounters,
    /// Likewise, on every tick, for a service that sheds requests.
    pub turns: Option<TurnCounters>,
    /// With `decide`, the connections to the proxy so far. `counters` then has its questions.
    pub proxy_connections: Option<[TierCounters; 4]>,
    pub endpoints: Option<Known<Vec<Endpoint>>>,
    pub requests: Option<Known<Requests>>,
    /// A sample of the connections that completed their handshake, and when each did.
    pub handshakes: Vec<(Connection, Duration)>,
    /// The state of those, and of the ones that the engine asked to have probed. `None` is gone.
    pub probed: Vec<(Connection, Option<ConnectionState>)>,
    pub resources: Option<Resources>,
    pub census: Option<Census>,
    /// For each tier, the open connections that could be closed.
    pub evictable: Option<[usize; 4]>,
}

/// What the kernel has timed since the last observation.
#[derive(Clone, Debug, Default)]
pub struct Requests {
    pub events: Vec<RequestEvent>,
    /// Whether the kernel saw them pile up, or leap.
    pub is_alarming: bool,
    /// The requests that could not be timed, and their share of all recent ones.
    pub untimed: f64,
    pub untimed_share: Option<f32>,
    /// Most of the timed ones are streams of HTTP/2.
    pub are_streams: bool,
    /// Most answers under TLS begin at once and go on later, so their first byte says nothing.
    pub answers_in_parts: bool,
}

/// A listener, which may be one of a `SO_REUSEPORT` group, or a UDP socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// The socket's inode.
    pub id: u32,
    pub place: Place,
    /// Whether it queues connections, as a Unix listener does too.
    pub tcp: bool,
    /// Connections, or bytes of buffer space.
    pub queued: u32,
    pub room: u32,
}

/// Where an endpoint listens. Those of a `SO_REUSEPORT` group have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Place {
    Port(u16),
    /// An index into the service's `observe_sockets`.
    Socket(usize),
}

impl Place {
    /// What to call it in a message.
    pub fn name(self, service: &Service) -> String {
        match self {
            Self::Port(port) => format!("port {port}"),
            // An observation may be from just before a reload.
            Self::Socket(index) => service
                .observe_sockets
                .get(index)
                .map_or("a Unix socket".into(), ToString::to_string),
        }
    }
}

/// A TCP connection, by its ends as the server's socket has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub interface: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    Handshaking,
    Unaccepted,
    #[default]
    Open,
    /// The client has closed its side.
    HalfClosed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConnectionState {
    pub phase: Phase,
    pub bytes_unread: u32,
    pub exchange: Exchange,
}

/// What has passed over a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Exchange {
    pub since_data_sent: Duration,
    pub since_data_received: Duration,
    /// A FIN counts as one byte.
    pub bytes_received: u64,
    pub bytes_sent: u64,
    pub data_segments_in: u32,
}

/// Totals from `/proc` and cgroups. A part that no signal needs is `None`.
#[derive(Clone, Debug, Default)]
pub struct Resources {
    pub read_at: Duration,
    pub cpu: Option<Known<CpuTotals>>,
    pub memory_stall: Option<Known<Stalls>>,
    pub cpu_stall: Option<Known<Stalls>>,
    pub io_stall: Option<Known<Stalls>>,
}

/// Seconds so far, on the CPUs that the service may use.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuTotals {
    pub tasks: f64,
    /// Tasks and interrupts.
    pub busy: f64,
    pub idle: f64,
    pub own: f64,
    /// The use of the quota, divided by its size in CPUs.
    pub quota: f64,
    pub summed: Summed,
}

/// What went into totals. They compare only if this is the same.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Summed {
    pub cpus: usize,
    pub clocks: usize,
    pub quota_cpus: f64,
}

/// How long tasks have been stalled on one resource.
#[derive(Clone, Debug, Default)]
pub struct Stalls {
    /// Whether these are the host's figures rather than the service's cgroups'.
    pub host_wide: bool,
    /// The most that any one cgroup has stalled between readings, summed over all readings.
    pub worst: Duration,
}

/// Counts that take time in proportion to a service's sockets or threads. Each is `None` unless needed.
#[derive(Clone, Debug, Default)]
pub struct Census {
    pub connections: Option<Known<f64>>,
    pub threads: Option<Known<f64>>,
    pub runnable_per_cpu: Option<Known<f64>>,
}
