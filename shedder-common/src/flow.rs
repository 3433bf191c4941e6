//! Fixed tables of keyed fingerprints: what was decided about a flow, and an open connection's tier.
//!
//! A slot is one word, so it is never torn and needs no lock. A collision forgets the older flow.

use bytemuck::{Pod, Zeroable};

use crate::{
    Tier,
    packet::{Packet, Tuple},
    word::{Nanos, Volatile, Word},
};

/// Slots that remember recent verdicts, to recognise retransmissions.
pub const FLOW_SLOTS: usize = 1 << 19;
/// Slots that say where one of those may hold a handshake. Small enough to stay in cache.
pub const TRACE_SLOTS: usize = 1 << 16;
/// Slots that remember the tier of admitted connections, for eviction.
pub const OPEN_SLOTS: usize = 1 << 18;

/// What two IPv4 addresses have above their last 32 bits, side by side.
const MAPPED_PAIR: u64 = 0xffff_0000_ffff;

/// Secrets drawn at random for each load.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Keys {
    /// Multipliers for table hashes.
    table: [u64; 6],
    /// The SipHash key for the responder's sequence numbers, which peers get to see.
    pub(crate) cookie: [u64; 2],
}

impl Keys {
    pub fn from_random(bytes: [u8; size_of::<Self>()]) -> Self {
        let keys: Self = bytemuck::cast(bytes);
        // An odd multiplier loses no input bit.
        Self { table: keys.table.map(|key| key | 1), ..keys }
    }

    /// Hashes a tuple with the initial sequence number that tells its connections apart, or zero.
    #[inline(always)]
    pub fn hash(&self, tuple: &Tuple, isn: u32) -> FlowHash {
        let mix = |word: u64, key: usize| (word ^ word >> 32).wrapping_mul(self.table[key]);
        let (source, destination) = (tuple.source, tuple.destination);
        // Arranged so that the last three terms are zero for IPv4.
        let sum = mix(source.low << 32 | destination.low & 0xffff_ffff, 0)
            .wrapping_add(mix(tuple.ports << 32 | u64::from(isn), 1))
            .wrapping_add(mix(source.high, 2))
            .wrapping_add(mix(destination.high, 3))
            .wrapping_add(mix(
                (source.low & !0xffff_ffff | destination.low >> 32) ^ MAPPED_PAIR,
                4,
            ));
        FlowHash(mix(sum, 5))
    }

    /// Hashes a source apart for each `owner`. The upper half is the good one.
    #[inline(always)]
    pub(crate) fn hash_source(&self, source: u64, owner: u64) -> u64 {
        let mix = |word: u64, key: usize| (word ^ word >> 32).wrapping_mul(self.table[key]);
        mix(mix(source, 0).wrapping_add(mix(owner, 1)), 5)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowHash(pub(crate) u64);

impl FlowHash {
    /// The slot in a table of `SLOTS`, from the top bits; fingerprints use the bottom ones.
    #[inline(always)]
    pub(crate) const fn slot<const SLOTS: usize>(self) -> u32 {
        (self.0 >> (64 - SLOTS.trailing_zeros())) as u32
    }

    #[inline(always)]
    pub const fn flow_slot(self) -> u32 {
        self.slot::<FLOW_SLOTS>()
    }

    #[inline(always)]
    pub const fn open_slot(self) -> u32 {
        self.slot::<OPEN_SLOTS>()
    }

    /// The word that records `tier` for this connection in the table of open ones.
    #[inline(always)]
    pub(crate) const fn open_word(self, tier: Tier) -> u64 {
        self.0 << 2 | tier as u64
    }

    /// The tier in a word from the table of open connections, if the word is this connection's.
    pub const fn open_tier(self, word: u64) -> Option<Tier> {
        if word & !3 == self.0 << 2 { Some(Tier::from_bits(word)) } else { None }
    }
}

/// A time in 20 bits, in units of 67 ms. It wraps after 19 hours.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stamp(u64);

impl Stamp {
    pub(crate) const BITS: u32 = 20;
    const UNIT_SHIFT: u32 = 26;

    #[inline(always)]
    pub(crate) const fn at(now: Nanos) -> Self {
        Self::from_bits(now >> Self::UNIT_SHIFT)
    }

    #[inline(always)]
    pub(crate) const fn from_bits(bits: u64) -> Self {
        Self(bits & ((1 << Self::BITS) - 1))
    }

    #[inline(always)]
    pub(crate) const fn bits(self) -> u64 {
        self.0
    }

    #[inline(always)]
    pub(crate) const fn is_within(self, now: Nanos, millis: u64) -> bool {
        Self::from_bits(Self::at(now).0.wrapping_sub(self.0)).0
            <= (millis * 1_000_000) >> Self::UNIT_SHIFT
    }
}

/// What the table remembers of a flow. The tier is the first attempt's, after quotas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Seen {
    Never,
    Admitted { tier: Tier, as_retry: bool },
    Refused { tier: Tier, just_now: bool },
}

/// One flow's view of its slot: 40 bits of fingerprint, a stamp, two of state and two of tier.
pub(crate) struct Flow<'m> {
    slot: &'m Word,
    hash: FlowHash,
}

impl<'m> Flow<'m> {
    const ADMITTED: u64 = 1;
    const ADMITTED_AS_RETRY: u64 = 2;
    const REFUSED: u64 = 3;
    const FINGERPRINT_SHIFT: u32 = Stamp::BITS + 4;

    const ADMITTED_MILLIS: u64 = 30_000;
    /// Linux waits up to 64 s between retransmissions of a SYN.
    const REFUSED_MILLIS: u64 = 70_000;
    /// The datagrams of one QUIC flight; the first probe timeout is about a second.
    const FLIGHT_MILLIS: u64 = 300;
    /// How long an admitted flow holds its slot against a flood of refused ones.
    const HANDSHAKE_MILLIS: u64 = 4_000;

    #[inline(always)]
    pub(crate) fn new(slot: &'m Word, hash: FlowHash) -> Self {
        Self { slot, hash }
    }

    #[inline(always)]
    pub(crate) fn recall(&self, now: Nanos) -> Seen {
        let word = self.slot.get();
        if (word ^ self.hash.0 << Self::FINGERPRINT_SHIFT) >> Self::FINGERPRINT_SHIFT != 0 {
            return Seen::Never;
        }
        let (stamp, tier) = (Stamp::from_bits(word >> 4), Tier::from_bits(word));
        match word >> 2 & 3 {
            Self::REFUSED if stamp.is_within(now, Self::REFUSED_MILLIS) => {
                Seen::Refused { tier, just_now: stamp.is_within(now, Self::FLIGHT_MILLIS) }
            }
            state @ (Self::ADMITTED | Self::ADMITTED_AS_RETRY)
                if stamp.is_within(now, Self::ADMITTED_MILLIS) =>
            {
                Seen::Admitted { tier, as_retry: state == Self::ADMITTED_AS_RETRY }
            }
            _ => Seen::Never,
        }
    }

    #[inline(always)]
    pub(crate) fn remember_admitted(&self, now: Nanos, tier: Tier, as_retry: bool) {
        self.write(now, tier, if as_retry { Self::ADMITTED_AS_RETRY } else { Self::ADMITTED });
    }

    #[inline(always)]
    pub(crate) fn remember_refused(&self, now: Nanos, tier: Tier) {
        let word = self.slot.get();
        let in_handshake = matches!(word >> 2 & 3, Self::ADMITTED | Self::ADMITTED_AS_RETRY)
            && Stamp::from_bits(word >> 4).is_within(now, Self::HANDSHAKE_MILLIS);
        if !in_handshake {
            self.write(now, tier, Self::REFUSED);
        }
    }

    #[inline(always)]
    fn write(&self, now: Nanos, tier: Tier, state: u64) {
        let fingerprint = self.hash.0 << Self::FINGERPRINT_SHIFT;
        self.slot.set(fingerprint | Stamp::at(now).bits() << 4 | state << 2 | tier as u64);
    }
}

/// When a flow with this slot was last admitted, in units of half a second.
#[derive(Debug, Default, Zeroable)]
#[repr(transparent)]
pub struct Trace(Volatile<u8>);

impl Trace {
    const UNIT_SHIFT: u32 = 29;
    const UNITS: u8 = ((Flow::HANDSHAKE_MILLIS * 1_000_000) >> Self::UNIT_SHIFT) as u8 + 1;

    /// It is cheap and has no key: a collision only costs a visit to the table.
    #[inline(always)]
    pub(crate) fn slot_of(syn: &Packet) -> u32 {
        (syn.seq ^ syn.tuple.ports as u32).wrapping_mul(0x9e37_79b1)
            >> (32 - TRACE_SLOTS.trailing_zeros())
    }

    /// Never zero.
    #[inline(always)]
    const fn stamp(now: Nanos) -> u8 {
        (now >> Self::UNIT_SHIFT) as u8 | 0x80
    }

    #[inline(always)]
    pub(crate) fn leave(&self, now: Nanos) {
        self.0.set(Self::stamp(now));
    }

    /// False only if no such flow still holds its slot against refused ones. An old trace is wiped
    /// as it is found, or it would seem fresh again whenever the stamps wrap.
    #[inline(always)]
    pub(crate) fn is_left(&self, now: Nanos) -> bool {
        let left = self.0.get();
        if left != 0 && Self::stamp(now).wrapping_sub(left) & 0x7f > Self::UNITS {
            self.0.set(0);
        }
        left != 0
    }
}

#[cfg(test)]
mod tests {
    use core::net::SocketAddr;

    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    const SECOND: Nanos = 1_000_000_000;

    fn any_tier() -> impl Strategy<Value = Tier> {
        any::<u64>().prop_map(Tier::from_bits)
    }

    #[test]
    fn a_refusal_does_not_push_out_a_handshake() {
        let slot = Word::default();
        let (admitted, refused) = (Flow::new(&slot, FlowHash(1)), Flow::new(&slot, FlowHash(2)));
        admitted.remember_admitted(0, Tier::P1, false);
        refused.remember_refused(3 * SECOND, Tier::P3);
        assert_eq!(admitted.recall(3 * SECOND), Seen::Admitted { tier: Tier::P1, as_retry: false });
        refused.remember_refused(5 * SECOND, Tier::P3);
        assert_eq!(admitted.recall(5 * SECOND), Seen::Never);
        assert_eq!(refused.recall(5 * SECOND), Seen::Refused { tier: Tier::P3, just_now: true });
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_verdict_is_recalled_until_it_lapses(
            hash: u64, now in 0..u64::MAX / 2, tier in any_tier(), as_retry: bool,
        ) {
            let slot = Word::default();
            let flow = Flow::new(&slot, FlowHash(hash));
            prop_assert_eq!(flow.recall(now), Seen::Never);
            flow.remember_refused(now, tier);
            prop_assert_eq!(flow.recall(now + 69 * SECOND), Seen::Refused { tier, just_now: false });
            prop_assert_eq!(flow.recall(now + 71 * SECOND), Seen::Never);
            flow.remember_admitted(now, tier, as_retry);
            prop_assert_eq!(flow.recall(now + 29 * SECOND), Seen::Admitted { tier, as_retry });
            prop_assert_eq!(flow.recall(now + 31 * SECOND), Seen::Never);
        }

        #[test]
        fn a_trace_stays_for_as_long_as_a_handshake_is_safe(
            now in 0..u64::MAX / 2, within in 0..=4 * SECOND, past in 5 * SECOND..60 * SECOND,
        ) {
            let trace = Trace::default();
            prop_assert!(!trace.is_left(now));
            trace.leave(now);
            prop_assert!(trace.is_left(now + within) && trace.is_left(now + past));
            prop_assert!(!trace.is_left(now + past));
        }

        #[test]
        fn connections_that_differ_in_anything_are_told_apart(
            secret: [u8; size_of::<Keys>()], client: SocketAddr, server: SocketAddr, isn: u32,
        ) {
            let (keys, slot) = (Keys::from_random(secret), Word::default());
            let flow = |from, to, isn| Flow::new(&slot, keys.hash(&Tuple::new(from, to), isn));
            flow(client, server, isn).remember_admitted(0, Tier::P0, false);
            let next_port = |of: SocketAddr| SocketAddr::new(of.ip(), of.port() ^ 1);
            prop_assert_ne!(flow(client, server, isn).recall(0), Seen::Never);
            for other in [
                flow(client, server, isn ^ 1),
                flow(next_port(client), server, isn),
                flow(client, next_port(server), isn),
                flow(server, client, isn),
            ] {
                prop_assert_eq!(other.recall(0), Seen::Never);
            }
        }
    }
}
