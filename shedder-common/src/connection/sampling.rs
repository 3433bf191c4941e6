//! Limits on what is reported, so that timing costs the same under any load.

use bytemuck::{Pod, Zeroable};

use crate::word::Word;

/// How much of a service's traffic is reported. All zeroes report everything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(2))]
pub struct Sampling {
    /// One connection in two to the power of this is reported on.
    pub connection_shift: u8,
    /// Of its requests after the first, one in two to the power of this is. Few connections may
    /// carry all the load, and choosing among those would be too coarse.
    pub request_shift: u8,
}

impl Sampling {
    pub const MAX_SHIFT: u8 = 15;

    #[inline(always)]
    pub(super) fn has_connection(self, fingerprint: u32) -> bool {
        is_chosen((fingerprint >> 16) as u16, self.connection_shift)
    }

    /// `request` is any number that tells a connection's requests apart.
    #[inline(always)]
    pub(super) fn has_request(self, connection: u32, request: u32) -> bool {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let mixed = (u64::from(connection) << 32 | u64::from(request)).wrapping_mul(GOLDEN_RATIO);
        is_chosen(
            ((mixed ^ mixed >> 32).wrapping_mul(GOLDEN_RATIO) >> 48) as u16,
            self.request_shift,
        )
    }
}

#[inline(always)]
const fn is_chosen(hash: u16, shift: u8) -> bool {
    (hash as u32) << (shift & Sampling::MAX_SHIFT) >> 16 == 0
}

/// A service's limits on reports, which hold whatever the sampling. Padded to a cache line.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct Budgets {
    pub(super) requests: Word,
    pub(super) details: Word,
    pub(super) joins: Word,
    pub(super) alarm: Word,
    padding: [u64; 4],
}
