//! Sharing a tier between its sources, in fixed memory.
//!
//! A sketch counts what each source has been admitted of late. The less that is, beside what the
//! refused have had, the further it may overdraw the bucket. So heavy sources settle at equal shares,
//! and one that asks for less always finds a token.

use crate::{
    Tier,
    maps::{Maps, Nanos},
    packet::Address,
    rules::ServiceId,
};

/// Cells in the sketch. A source has two, and counts as the lesser.
pub const USAGE_SLOTS: usize = 1 << 16;

/// What one admission adds to a count.
const ONE: u64 = 1 << 8;
/// Stamps are in units of 17 ms, and counts halve in 128 of them.
const STAMP_SHIFT: u32 = 24;
const HALF_LIFE: u64 = 128;
const STAMP_MASK: u64 = 0xffff_ffff;

/// An IPv4 address, or the /64 of an IPv6 one.
#[inline(always)]
pub(crate) const fn source_of(address: Address) -> u64 {
    if address.high == 0 { address.low } else { address.high }
}

/// The count in a cell, which stands above its stamp, as it has faded by `now`.
#[inline(always)]
fn faded(cell: u64, now: Nanos) -> u64 {
    let age = (now >> STAMP_SHIFT).wrapping_sub(cell) & STAMP_MASK;
    let count = cell >> 32 >> (age / HALF_LIFE).min(32);
    count - count * (age % HALF_LIFE) / (2 * HALF_LIFE)
}

/// Like [`Gate::admits`](crate::gate::Gate::admits), for a tier that is shared fairly.
#[inline(always)]
pub fn admits(
    maps: &impl Maps,
    service: ServiceId,
    tier: Tier,
    allowance: u32,
    source: u64,
) -> Option<bool> {
    let (gate, shared, now) = (maps.gate(service)?, maps.shared(service)?, maps.now());
    let hash =
        maps.settings()?.keys.hash_source(source, (service.index() << 2 | tier.index()) as _);
    let cells = [maps.usage((hash >> 48) as u16)?, maps.usage((hash >> 32) as u16)?];
    let counts = [faded(cells[0].get(), now), faded(cells[1].get(), now)];
    // One less than the tier, by a table: Linux 6.1 loses the bounds of a subtraction.
    let level = shared.refused_usage.get(0b10_01_00_00 >> (2 * tier.index()) & 3)?;
    let used = counts[0].min(counts[1]);

    // To be one admission behind is chance: in a crowd everyone is, and all would overdraw at once.
    let usual = level.get().max(1);
    let lead = u64::from(gate.meter.quiet_lead_ns) * usual.saturating_sub(used + ONE) / usual;
    let is_admitted =
        gate.admits(&shared.bucket, now, tier, allowance.saturating_add(lead as u32).into());
    if is_admitted {
        for (cell, count) in cells.into_iter().zip(counts) {
            cell.set(count.max(used + ONE) << 32 | now >> STAMP_SHIFT & STAMP_MASK);
        }
    } else {
        level.set((7 * usual + used) / 8);
    }
    Some(is_admitted)
}
