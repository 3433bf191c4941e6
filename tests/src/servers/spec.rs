//! Which servers there are, and how clients talk to them.

use std::time::Duration;

use super::threads::Quirk;
use crate::{
    host::address,
    load::{Connections, Cost, Load, Manner, Protocol},
    millis,
    proxies::Proxy,
    secs,
};

pub const PORT: u16 = 8080;
/// Where [`Kind::Http2`] has its Prometheus page.
pub const METRICS: &str = "127.0.0.1:9090";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// nginx, then php-fpm on a Unix socket.
    Php,
    /// Likewise, with four nginx workers that each have a listener.
    PhpReusePort,
    /// A proxy with TLS and HTTP/2 that asks shedder about each request, then php-fpm.
    Asking(Proxy),
    /// Likewise nginx, with a `limit_req` in shedder's place that is tuned to the usual cost.
    Limited,
    /// With sync workers.
    Gunicorn,
    GunicornWithBacklog(u32),
    /// Queues inside itself for a pool of slots. It alone holds long polls.
    Node,
    /// `net/http`. It computes where the others sleep, and has no workers to count.
    Go,
    /// `net/http` with TLS and a pool of slots, whose queue is the gauge `pool_waiting`.
    Http2,
    Tomcat,
    /// nginx with TLS, then gunicorn.
    Tls,
    /// With TLS for the clients that ask for it.
    Postgres,
    /// PgBouncer, then PostgreSQL.
    Pgbouncer,
    /// Likewise with transaction pooling, without which clients cannot keep their connections.
    PgbouncerByTransaction,
    /// The lab's own, with a thread a connection in front of a pool.
    Threads(Quirk),
}

/// A server and its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    pub kind: Kind,
    pub workers: usize,
    /// What its clients ask for in a request.
    pub cost: Duration,
}

impl Spec {
    /// Sized so that one CPU can offer several times its capacity.
    pub const fn of(kind: Kind) -> Self {
        match kind {
            // Handshakes cost the client more.
            Kind::Tls => Self { kind, workers: 10, cost: millis(100) },
            Kind::Http2 => Self { kind, workers: 5, cost: millis(100) },
            Kind::Go => Self { kind, workers: 1, cost: millis(3) },
            _ => Self { kind, workers: 10, cost: millis(50) },
        }
    }

    /// A load in this server's protocol, and of its cost.
    pub fn load(&self, phases: &[(Duration, [f64; 4])]) -> Load {
        let protocol = match self.kind {
            Kind::Tls => Protocol::Tls,
            Kind::Http2 | Kind::Asking(_) | Kind::Limited => Protocol::Http2,
            Kind::Postgres | Kind::Pgbouncer | Kind::PgbouncerByTransaction => Protocol::Postgres,
            Kind::Threads(Quirk::SpeaksFirst) => Protocol::Greeted,
            Kind::Threads(Quirk::Mptcp) => Protocol::Mptcp,
            _ => Protocol::Http,
        };
        let load = Load::new((address(false, 1), PORT).into(), phases);
        let load = Load { protocol, cost: Some(Cost::constant(self.cost)), ..load };
        match self.kind {
            Kind::Asking(_) | Kind::Limited => {
                Load { manner: Manner::Routed, connections: Connections::KeptAlive, ..load }
            }
            _ => load,
        }
    }

    /// Enough closed-loop clients that no worker waits for one.
    pub(super) fn saturating(&self, lasting: Duration) -> Load {
        let load = self.load(&[(lasting, [0.0; 4])]);
        Load {
            // No route is limited under these paths.
            manner: Manner::Prompt,
            callers: 2 * self.workers + 2,
            deadline: secs(10),
            ..load
        }
    }
}
