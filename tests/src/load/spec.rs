//! What a load consists of, and when its requests are due.

use std::{
    net::{IpAddr, SocketAddr},
    num::NonZeroU16,
    time::Duration,
};

use shedder_common::Tier;

use super::{cost::Cost, records::Record};
use crate::millis;

/// Shorter than TCP's first retransmission, so each request gets one SYN.
pub const DEADLINE: Duration = millis(900);

/// Requests a second by tier at `load` times `capacity`: P0 is 20% of capacity, P1 30%, and P2 and P3
/// share the rest.
pub fn mix(capacity: f64, load: f64) -> [f64; 4] {
    let rest = (load - 0.5) / 2.0;
    [0.2, 0.3, rest, rest].map(|share| share * capacity)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Connections {
    OnePerRequest,
    /// A pool for each tier, which grows whenever none of its connections is idle.
    KeptAlive,
    /// Likewise up to this many, beyond which requests wait in the client.
    KeptAliveUpTo(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Http,
    /// HTTP under TLS 1.3, with a full handshake.
    Tls,
    /// HTTP/2 under TLS. Requests share a connection that is kept alive.
    Http2,
    /// HTTP, after a line from the server.
    Greeted,
    /// HTTP over Multipath TCP.
    Mptcp,
    /// PostgreSQL's: a startup message, then a `pg_sleep` for each request.
    Postgres,
}

/// How an HTTP client asks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Manner {
    Prompt,
    /// For `/poll`, which the server holds for the request's cost without taking a worker.
    LongPoll,
    /// Says its tier by path and header, as [`crate::proxies::ROUTES`] reads them. HTTP/1 has only the path.
    Routed,
    /// Sends its headers over this long.
    Trickle(Duration),
    /// Sends a body over this long.
    Upload(Duration),
}

#[derive(Clone)]
pub struct Load {
    pub target: SocketAddr,
    pub from: Option<IpAddr>,
    /// In its place, connections come in turn from this many addresses of [`crate::host::CROWD`].
    pub crowd: Option<NonZeroU16>,
    /// Each phase's length and its rates by tier.
    pub phases: Vec<(Duration, [f64; 4])>,
    /// Closed-loop clients beside those arrivals, spread over the tiers. Each asks again at once, as
    /// long as the phases last.
    pub callers: usize,
    /// When a client gives up, and closes its connection.
    pub deadline: Duration,
    /// How often a client that has failed starts again, as long as the phases last.
    pub retries: u32,
    pub seed: u64,
    pub protocol: Protocol,
    pub connections: Connections,
    pub manner: Manner,
    /// `None` leaves it to the server.
    pub cost: Option<Cost>,
}

impl Load {
    /// Plain HTTP, with a connection for each request.
    pub fn new(target: SocketAddr, phases: &[(Duration, [f64; 4])]) -> Self {
        Self {
            target,
            from: None,
            crowd: None,
            phases: phases.into(),
            callers: 0,
            deadline: DEADLINE,
            retries: 0,
            seed: 1,
            protocol: Protocol::Http,
            connections: Connections::OnePerRequest,
            manner: Manner::Prompt,
            cost: None,
        }
    }

    pub fn lasting(&self) -> Duration {
        self.phases.iter().map(|phase| phase.0).sum()
    }

    pub(super) fn request(&self, at: Duration, tier: Tier, random: &mut fastrand::Rng) -> Record {
        Record::due(at, tier, self.cost.map(|cost| cost.draw(at, random)))
    }

    pub fn schedule(&self) -> Vec<Record> {
        let (mut random, mut records, mut start) =
            (fastrand::Rng::with_seed(self.seed), Vec::new(), 0.0);
        let mut costs = fastrand::Rng::with_seed(!self.seed);
        for (lasting, rates) in &self.phases {
            let end = start + lasting.as_secs_f64();
            for (tier, rate) in Tier::ALL.into_iter().zip(rates) {
                let times = std::iter::successors(Some(start), |at| {
                    Some(at - (1.0 - random.f64()).ln() / rate)
                });
                let due = times.skip(1).take_while(|at| *at < end).map(Duration::from_secs_f64);
                records.extend(due.map(|at| self.request(at, tier, &mut costs)));
            }
            start = end;
        }
        records.sort_by_key(|record| record.at);
        records
    }
}
