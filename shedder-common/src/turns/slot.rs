//! What is remembered of an open connection.

use bytemuck::{Pod, Zeroable};

use super::{framing::Framer, tls::Records};
use crate::word::{Nanos, Volatile};

#[inline(always)]
pub(crate) const fn millis(now: Nanos) -> u32 {
    (now / 1_000_000) as u32
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct State(u8);

impl State {
    /// The slot is free.
    pub const CLOSED: Self = Self(0);
    /// Neither its handshake nor a turn has been seen, so it may be forged.
    pub const UNPROVEN: Self = Self(1);
    pub const OPEN: Self = Self(2);
    /// A turn has been refused, and none of it has passed.
    pub const HELD: Self = Self(3);
    /// Likewise, and the client has closed its side since.
    pub const ABANDONED: Self = Self(4);
    /// The client has been reset or given a 503.
    pub const CUT: Self = Self(5);
}

/// The protocol, as far as it matters to where turns begin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Shape(u8);

impl Shape {
    /// The client has sent nothing yet.
    pub const SILENT: Self = Self(0);
    pub const OTHER: Self = Self(1);
    /// What HTTP has become after an upgrade. It is never taken for HTTP again.
    pub const UPGRADED: Self = Self(2);
    pub const HTTP: Self = Self(3);
    pub const TLS: Self = Self(4);
    pub const POSTGRES: Self = Self(5);
}

/// One cache line. Its two directions may be on different CPUs at once.
#[derive(Zeroable)]
#[repr(C, align(8))]
pub struct Slot {
    /// Odd, or zero for nobody's.
    pub(crate) fingerprint: Volatile<u32>,
    /// The sequence number after the last that was admitted, and that segment's acknowledgement.
    pub(crate) end: Volatile<u32>,
    pub(crate) heard: Volatile<u32>,
    /// When the last turn began, in milliseconds.
    pub(crate) touched: Volatile<u32>,
    /// The length of the last segment in this turn.
    pub(crate) last_len: Volatile<u16>,
    /// The seconds in the 503 that it was cut with, or zero for a reset.
    pub(crate) retry_after: Volatile<u16>,
    pub(crate) state: Volatile<State>,
    pub(crate) shape: Volatile<Shape>,
    /// Its own tier, and that of its held turn after the quota.
    pub(crate) tier: Volatile<u8>,
    pub(crate) held_tier: Volatile<u8>,
    /// Nonzero if what the client has sent may be a whole message.
    pub(crate) is_whole: Volatile<u8>,
    /// How many more turns may only be the rest of a message that the server's handshake interrupted.
    pub(crate) doubts: Volatile<u8>,
    /// The length of the first TLS record that the server sent after the handshake.
    pub(crate) ticket_len: Volatile<u16>,
    /// The server's sequence number at which a transaction was last seen to be open.
    pub(crate) unfinished_at: Volatile<u32>,
    pub(crate) records: Records,
    /// HTTP's requests, and its responses.
    pub(crate) framers: [Framer; 2],
}

const _: () = assert!(size_of::<Slot>() == 64);
