//! What a piece of a connection means.

use core::ops::{BitOr, BitOrAssign};

use bytemuck::{Pod, Zeroable};

/// Flags, below the number of the request that they are about. Where a connection has only one
/// request at a time, and for the connection as a whole, that number is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Marks(pub u64);

impl Marks {
    pub const NONE: Self = Self(0);

    /// The client has begun a request.
    pub const BEGUN: Self = Self(1);
    /// It has sent all that it will for now, so it is the server's turn.
    pub const ASKED: Self = Self(1 << 1);
    /// The answer's first byte.
    pub const ANSWERING: Self = Self(1 << 2);
    /// The rest is no wait for the server: the answer's body has begun, or the client asked it to wait.
    pub const STREAMS: Self = Self(1 << 3);
    /// It is the client's turn again, within a transaction.
    pub const PAUSED: Self = Self(1 << 4);
    pub const COMPLETED: Self = Self(1 << 5);
    /// With [`Self::COMPLETED`], the answer is a refusal. With [`Self::CLOSED`], it is a reset.
    pub const FAILED: Self = Self(1 << 6);
    /// The client has closed its side.
    pub const GAVE_UP: Self = Self(1 << 7);
    /// The client has reset, so no answer will be seen.
    pub const CANCELLED: Self = Self(1 << 8);
    /// The server will send no more.
    pub const CLOSED: Self = Self(1 << 9);
    /// The reader has lost its place.
    pub const LOST: Self = Self(1 << 10);
    /// What is open will be reported no further.
    pub const DROPPED: Self = Self(1 << 11);
    /// This turn cannot be timed.
    pub const UNTIMED: Self = Self(1 << 12);

    /// The other marks go by whose turn it is, since the messages cannot be read.
    pub const GUESSED: Self = Self(1 << 13);
    pub const ENCRYPTED: Self = Self(1 << 14);
    /// A TLS record that is a session ticket or the first answer. The number is its length.
    pub const MAYBE_TICKET: Self = Self(1 << 15);
    /// The server has sent more after what passed for a whole, short answer.
    pub const AFTERWORD: Self = Self(1 << 16);
    /// The client sent this while data from the server was on its way.
    pub const CROSSED: Self = Self(1 << 17);
    /// It is about one of the streams of HTTP/2.
    pub const MULTIPLEXED: Self = Self(1 << 18);

    /// The first request of a connection whose handshake was seen.
    pub const FIRST: Self = Self(1 << 19);
    /// The port is observed rather than protected.
    pub const OBSERVED: Self = Self(1 << 20);
    pub const MPTCP: Self = Self(1 << 21);
    /// An MPTCP connection to the service has added a path. It names no connection.
    pub const JOINED: Self = Self(1 << 22);

    /// Within the tracker: there is more to read in the segment.
    pub const MORE: Self = Self(1 << 23);
    /// Likewise: what follows may be about another request.
    pub const BREAK: Self = Self(1 << 24);

    /// Whether it has any of these.
    #[inline(always)]
    pub const fn has(self, any: Self) -> bool {
        self.0 & any.0 != 0
    }

    #[inline(always)]
    pub const fn without(self, others: Self) -> Self {
        Self(self.0 & !others.0)
    }

    #[inline(always)]
    pub const fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::NONE }
    }

    #[inline(always)]
    pub const fn of(self, request: u32) -> Self {
        Self(self.0 | (request as u64) << 32)
    }

    #[inline(always)]
    pub const fn request(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

impl BitOr for Marks {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Marks {
    #[inline(always)]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}
