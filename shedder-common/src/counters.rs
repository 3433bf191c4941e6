//! Per-CPU counters. These are pinned across restarts, so any change needs a new layout version.

use bytemuck::{Pod, Zeroable};

/// The version of the pinned layouts.
pub const LAYOUT_VERSION: u32 = 2;

/// Connection attempts in one effective tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct TierCounters {
    pub admitted: u64,
    pub shed: u64,
    /// Admitted only because of dry-run.
    pub would_shed: u64,
    /// Of the three above, retransmissions of a refused attempt.
    pub retries: u64,
    /// Of those retransmissions, the admitted ones.
    pub retries_admitted: u64,
    /// Passed SYNs whose handshake was watched, and how many of those completed.
    pub watched: u64,
    pub completed: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ServiceCounters {
    pub tiers: [TierCounters; 4],
    /// Attempts from exempt sources, which are in no tier's count.
    pub exempt: u64,
    /// First attempts by their [`Marking`](crate::classify::Marking).
    pub markings: [u64; 8],
    pub resets: u64,
    pub responses_503: u64,
    /// Replies that became drops for lack of budget, or because the address forbids a reply.
    pub replies_dropped: u64,
    /// Replies that the driver had no room to build.
    pub replies_failed: u64,
    /// Roughly the receive buffer space taken by all datagrams that passed.
    pub datagram_bytes: u64,
}

/// Turns on open connections, in one effective tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct TierTurns {
    /// The first of each connection, which its SYN has paid for.
    pub first: u64,
    pub admitted: u64,
    /// Refused when first sent. A held one may be admitted later.
    pub shed: u64,
    pub would_shed: u64,
    /// Retransmissions of held turns, and the refused ones among them.
    pub again: u64,
    pub shed_again: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct TurnCounters {
    pub tiers: [TierTurns; 4],
    /// Segments that passed unjudged, since their connection has no slot.
    pub untracked: u64,
}

/// A quota group's attempts, by claimed tier and then by the tier that the quota left them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct GroupCounters {
    pub attempts: [[u64; 4]; 4],
}

/// Combines two sets of counters word by word.
pub fn zip_words<T: Pod>(mut left: T, right: &T, combine: impl Fn(u64, u64) -> u64) -> T {
    let words = bytemuck::cast_slice_mut::<T, u64>(core::slice::from_mut(&mut left));
    for (word, other) in words.iter_mut().zip(bytemuck::cast_slice(core::slice::from_ref(right))) {
        *word = combine(*word, *other);
    }
    left
}
