//! Charging a datagram once, though it crosses two attached devices such as a bond and its member.
//!
//! TCP needs none of this: on the second device its segments are retransmissions of admitted ones.

use super::arrival::features;
use crate::{
    flow::Stamp,
    maps::{CROSSING_SLOTS, Maps, Nanos, Settings},
    packet::Tuple,
};

/// Longer than a datagram takes from one device to the next.
const CROSSING_MILLIS: u64 = 100;
const DEVICE_BITS: u32 = 20;

/// Whether the flow's datagrams are being judged on another device, which has then admitted this one.
#[inline(always)]
pub(super) fn was_charged(maps: &impl Maps, tuple: &Tuple, now: Nanos) -> Option<bool> {
    if features(maps) & Settings::STACKED == 0 {
        return None;
    }
    let hash = maps.settings()?.keys.hash(tuple, 0);
    let slot = maps.crossing(hash.slot::<CROSSING_SLOTS>())?;
    let device = u64::from(maps.device()) % (1 << DEVICE_BITS);
    let (word, own) = (slot.get(), hash.0 >> 8 << DEVICE_BITS | device);
    let difference = (word >> Stamp::BITS ^ own) << Stamp::BITS >> Stamp::BITS;
    if difference != 0
        && difference >> DEVICE_BITS == 0
        && Stamp::from_bits(word).is_within(now, CROSSING_MILLIS)
    {
        return Some(true);
    }
    let fresh = own << Stamp::BITS | Stamp::at(now).bits();
    if word != fresh {
        slot.set(fresh);
    }
    Some(false)
}
