//! The fixed table of open connections, in which each has a choice of two slots.

use super::slot::{Shape, Slot, State, millis};
use crate::{Tier, flow::FlowHash, packet::Packet, word::Nanos};

pub const TURN_SLOTS: usize = 1 << 17;

/// How long the client of a cut connection may still need its answer, and a forged one holds a slot.
const BRIEF_MILLIS: u32 = 2_000;
/// How long an idle connection holds its slot against one whose handshake was seen, and against others.
const IDLE_MILLIS: [u32; 2] = [64_000, 600_000];

#[inline(always)]
fn fingerprint(hash: FlowHash) -> u32 {
    (hash.0 >> 8) as u32 | 1
}

/// The connection's slot and its number. `slots` looks a number up.
#[inline(always)]
pub(crate) fn find<'m>(
    hash: FlowHash,
    slots: impl Fn(u32) -> Option<&'m Slot>,
) -> Option<(&'m Slot, u32)> {
    let own = |at| Some((slots(at).filter(|it| it.fingerprint.get() == fingerprint(hash))?, at));
    let first = hash.slot::<TURN_SLOTS>();
    own(first).or_else(|| own(first ^ 1))
}

/// Forgets any connection on a tuple that a new one is about to use.
#[inline(always)]
pub(crate) fn forget<'m>(hash: FlowHash, slots: impl Fn(u32) -> Option<&'m Slot>) {
    if let Some((slot, _)) = find(hash, slots) {
        slot.fingerprint.set(0);
    }
}

/// A slot that no live connection needs. `is_new` says that the handshake of the one that asks was seen.
#[inline(always)]
pub(crate) fn vacant<'m>(
    hash: FlowHash,
    slots: impl Fn(u32) -> Option<&'m Slot>,
    now: Nanos,
    is_new: bool,
) -> Option<&'m Slot> {
    let is_vacant = |slot: &&Slot| {
        let held_for = match slot.state.get() {
            _ if slot.fingerprint.get() == 0 => 0,
            State::CLOSED => 0,
            State::UNPROVEN if is_new => 0,
            State::UNPROVEN | State::CUT => BRIEF_MILLIS,
            _ => IDLE_MILLIS[usize::from(!is_new)],
        };
        millis(now).wrapping_sub(slot.touched.get()) >= held_for
    };
    let first = hash.slot::<TURN_SLOTS>();
    slots(first).filter(is_vacant).or_else(|| slots(first ^ 1).filter(is_vacant))
}

/// Gives a vacant slot to the connection of `packet`, as it stood before that.
#[inline(always)]
pub(crate) fn occupy(
    slot: &Slot,
    hash: FlowHash,
    packet: &Packet,
    (now, tier): (Nanos, Tier),
    is_new: bool,
) {
    slot.end.set(packet.seq);
    slot.heard.set(packet.ack);
    slot.unfinished_at.set(packet.ack);
    slot.touched.set(millis(now));
    slot.state.set(if is_new { State::OPEN } else { State::UNPROVEN });
    slot.shape.set(Shape::SILENT);
    slot.tier.set(tier as u8);
    slot.last_len.set(0);
    slot.doubts.set(0);
    slot.ticket_len.set(0);
    // Messages can be paired only if they are counted from the first.
    slot.framers[0].start(packet.seq, is_new);
    slot.framers[1].start(packet.ack, is_new);
    slot.fingerprint.set(fingerprint(hash));
}
