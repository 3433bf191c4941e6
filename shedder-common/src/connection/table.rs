//! The fixed table of open connections, in which each has a choice of two slots.

use super::slot::{Hold, Slot};
use crate::{flow::FlowHash, word::Nanos};

pub const CONNECTION_SLOTS: usize = 1 << 17;
/// Slots for SYN-ACKs whose connection has yet to carry data. A SYN flood reaches only these.
pub const OPENING_SLOTS: usize = 1 << 16;

/// How long the client of a cut connection may still need its answer.
const CUT_MILLIS: u32 = 2_000;
/// How long an idle connection holds its slot against one whose handshake was seen, and against others.
/// The daemon gives up on a request sooner.
const IDLE_MILLIS: [u32; 2] = [64_000, 600_000];

#[inline(always)]
pub(super) fn fingerprint(hash: FlowHash) -> u32 {
    (hash.0 >> 8) as u32 | 1
}

/// The connection's slot and its number. `slots` looks a number up.
#[inline(always)]
pub(crate) fn find<'m>(
    hash: FlowHash,
    slots: impl Fn(u32) -> Option<&'m Slot>,
) -> Option<(&'m Slot, u32)> {
    let own = |at| Some((slots(at).filter(|it| it.fingerprint.get() == fingerprint(hash))?, at));
    let first = hash.slot::<CONNECTION_SLOTS>();
    own(first).or_else(|| own(first ^ 1))
}

/// A slot that no live connection needs. `is_new` says that the handshake of the one that asks was seen.
#[inline(always)]
pub(super) fn vacant<'m>(
    hash: FlowHash,
    slots: impl Fn(u32) -> Option<&'m Slot>,
    now: Nanos,
    is_new: bool,
) -> Option<(&'m Slot, u32)> {
    let held_for = |slot: &Slot| match slot.hold.get() {
        _ if slot.fingerprint.get() == 0 => 0,
        Hold::CUT => CUT_MILLIS,
        Hold::NONE if slot.is_closed.get() => 0,
        _ if is_new => IDLE_MILLIS[0],
        _ => IDLE_MILLIS[1],
    };
    let free = |at| Some((slots(at).filter(|it| it.idle_millis(now) >= held_for(it))?, at));
    let first = hash.slot::<CONNECTION_SLOTS>();
    free(first).or_else(|| free(first ^ 1))
}
