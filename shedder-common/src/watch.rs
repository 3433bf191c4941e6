//! Counting how many admitted SYNs go on to complete their handshake.
//!
//! A SYN leaves the sequence number of its final ACK in a small table. A slot is not reused for about a
//! second, so a flood cannot push out real handshakes: it only thins the sample, evenly.

use crate::{
    Tier,
    flow::Stamp,
    maps::{Maps, Nanos, WATCH_SLOTS},
    rules::ServiceId,
};

const OCCUPIED: u64 = 1 << 31;

/// A handshake, named by what its SYN and its final ACK have in common.
#[derive(Clone, Copy)]
pub(crate) struct Handshake {
    key: u32,
}

impl Handshake {
    /// `next_seq` is the sequence number after the SYN.
    #[inline(always)]
    pub(crate) fn new(source_tail: u32, source_port: u16, next_seq: u32) -> Self {
        let key = next_seq.wrapping_add(source_tail) ^ u32::from(source_port) << 16;
        Self { key: key.wrapping_mul(0x9e37_79b1) }
    }

    #[inline(always)]
    fn slot(self) -> u32 {
        self.key >> (32 - WATCH_SLOTS.trailing_zeros())
    }

    /// Starts watching if the slot is free, and says whether it was.
    #[inline(always)]
    pub(crate) fn begin(
        self,
        maps: &impl Maps,
        now: Nanos,
        service: ServiceId,
        tier: Tier,
    ) -> bool {
        let Some(slot) = maps.watch(self.slot()) else { return false };
        let word = slot.get();
        // Slots that a flood took together come free at different times.
        let patience_millis = 512 + u64::from(self.slot() % 1024);
        if word & OCCUPIED != 0 && Stamp::from_bits(word >> 10).is_within(now, patience_millis) {
            return false;
        }
        let owner = (service.index() as u64) << 2 | tier as u64;
        slot.set(u64::from(self.key) << 32 | OCCUPIED | Stamp::at(now).bits() << 10 | owner);
        true
    }

    /// Ends the watch if there is one, and says whose it was.
    #[inline(always)]
    pub(crate) fn complete(self, maps: &impl Maps) -> Option<(ServiceId, Tier)> {
        let slot = maps.watch(self.slot())?;
        let word = slot.get();
        if (word >> 32) as u32 != self.key || word & OCCUPIED == 0 {
            return None;
        }
        slot.set(0);
        Some((ServiceId::from_bits(word >> 2), Tier::from_bits(word)))
    }
}
