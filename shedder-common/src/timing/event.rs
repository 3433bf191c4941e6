//! What the timing programs tell the daemon.

use bytemuck::{Pod, Zeroable};

use super::content::Content;
use crate::word::Nanos;

/// The size of the ring that events wait in.
pub const RING_BYTES: usize = 1 << 19;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct EventKind(u8);

impl EventKind {
    /// New data from the client, or its FIN.
    pub const CLIENT: Self = Self(0);
    /// New data from the server, or its FIN or reset.
    pub const SERVER: Self = Self(1);
    pub const CLIENT_RESET: Self = Self(2);
    /// The turn is followed no further.
    pub const LOST: Self = Self(3);
    /// An MPTCP connection to the service has added a path. It names no flow.
    pub const JOINED: Self = Self(4);
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TimingEvent {
    /// On the monotonic clock.
    pub at: Nanos,
    pub content: Content,
    /// Tells apart the flows that use a slot.
    pub fingerprint: u32,
    pub slot: u16,
    /// The server's.
    pub port: u16,
    /// The length of the payload, or 65,535 if it is longer.
    pub len: u16,
    pub flags: u16,
    pub kind: EventKind,
    pub service: u8,
    pub tier: u8,
    /// A new turn stands for two to the power of this many.
    pub shift: u8,
}

impl TimingEvent {
    /// The piece begins a turn.
    pub const NEW_TURN: u16 = 1;
    /// The turn is the first of a connection whose handshake was seen.
    pub const FIRST_TURN: u16 = 1 << 1;
    /// The turn is among the first few of such a connection, which are all reported.
    pub const EARLY: u16 = 1 << 2;
    /// The sender has closed its side.
    pub const CLOSES: u16 = 1 << 3;
    /// No more of the server's data in this turn will be reported.
    pub const LAST: u16 = 1 << 4;
    /// The client sent this while data from the server was on its way.
    pub const CROSSED: u16 = 1 << 5;
    /// The port is observed rather than protected.
    pub const OBSERVED: u16 = 1 << 6;
    pub const MPTCP: u16 = 1 << 7;

    pub const fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }
}
