//! A TCP connection between a simulated client and the server.

use std::time::Duration;

use shedder::engine::observation::{ConnectionState, Exchange, Phase};

use crate::workload::Seconds;

#[derive(Clone, Copy, Default)]
pub struct Connection {
    /// Its index, from which its address and sequence numbers follow.
    pub number: u32,
    pub tier: usize,
    pub port: u16,
    /// The attempt that last used it.
    pub attempt: usize,
    /// The sequence numbers that have got through from the client and from the server, after the SYN's.
    pub received: u32,
    pub sent: u32,
    /// What the client has sent beyond that, and shedder has dropped.
    pub held: u32,
    pub unread: u32,
    pub received_at: Seconds,
    pub sent_at: Seconds,
    pub is_established: bool,
    pub is_accepted: bool,
    /// Whether the server owes an answer, or the rest of one.
    pub is_serving: bool,
    pub client_has_closed: bool,
    pub server_has_closed: bool,
}

impl Connection {
    /// What the kernel would say of the server's socket.
    pub fn state(&self, now: Seconds) -> Option<ConnectionState> {
        let phase = match self {
            Self { server_has_closed: true, .. } => return None,
            Self { is_established: false, .. } => Phase::Handshaking,
            Self { is_accepted: false, .. } => Phase::Unaccepted,
            Self { client_has_closed: true, held: 0, .. } => Phase::HalfClosed,
            _ => Phase::Open,
        };
        let fin = u32::from(self.client_has_closed && self.held == 0);
        let exchange = Exchange {
            since_data_sent: Duration::from_secs_f64(now - self.sent_at),
            since_data_received: Duration::from_secs_f64(now - self.received_at),
            bytes_received: self.received.into(),
            bytes_sent: self.sent.into(),
            data_segments_in: (self.received > fin).into(),
        };
        Some(ConnectionState { phase, bytes_unread: self.unread + fin, exchange })
    }
}
