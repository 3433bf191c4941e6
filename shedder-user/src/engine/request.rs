//! What happens to a request, as far as its packets show.

use std::time::Duration;

use shedder_common::Tier;

/// The events of one request come in order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RequestEvent {
    /// Unique to the request.
    pub id: u64,
    /// On the monotonic clock.
    pub at: Duration,
    pub kind: RequestKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequestKind {
    /// The client has sent a request and it is the server's turn. `weight` is how many requests this
    /// one stands for. `first`: the first request of a connection whose SYN was seen. `observed`: on
    /// an observe-port rather than a protected one.
    Asked { tier: Tier, port: u16, weight: f32, first: bool, observed: bool },
    /// More of the same request arrived, as in an upload under TLS: its wait starts again.
    Continued,
    /// The first byte of the answer left. This and the next three also come after `GaveUp`, since
    /// they show the server's throughput.
    Answered,
    /// It waits for the server no longer: the answer's body has begun, or the client sets the pace.
    Streaming,
    /// The answer's last byte left. Ends the request.
    Completed,
    /// Likewise, but the answer is a refusal, such as a 503.
    Failed,
    /// The client sent FIN or RST while waiting. The request stays open: the server may still be
    /// working on it.
    GaveUp,
    /// The server closed or reset without answering. Ends the request.
    Closed,
    /// Tracking was lost or given up (table collision, sampling change, too old, not a request after
    /// all). Ends the request, and says nothing about the server.
    Forgotten,
}
