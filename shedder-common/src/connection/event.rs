//! What the tracker tells the daemon. No byte of a payload leaves the kernel.

use bytemuck::{Pod, Zeroable};

use crate::{protocol::Marks, word::Nanos};

/// The size of the ring that events wait in.
pub const RING_BYTES: usize = 1 << 19;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Event {
    /// On the monotonic clock.
    pub at: Nanos,
    pub marks: Marks,
    pub slot: u32,
    /// Tells apart the connections that use a slot.
    pub connection: u32,
    /// The server's.
    pub port: u16,
    /// The length of the segment's payload, or 65,535 if it is longer.
    pub len: u16,
    pub tier: u8,
    /// The request stands for two to the power of this many.
    pub shift: u8,
    /// Nonzero if requests pile up or leap, so that the daemon must look at once.
    pub is_alarm: u8,
    pub service: u8,
}
