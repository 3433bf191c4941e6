//! The state that the verdict reads and writes, wherever it is kept.

use core::cell::UnsafeCell;

use bytemuck::{Pod, Zeroable};

use crate::{
    counters::{GroupCounters, ServiceCounters},
    flow::Keys,
    gate::Gate,
    packet::Tuple,
    rules::{GroupId, Rules, ServiceId},
};

/// Slots that remember recent verdicts, to recognise retransmissions.
pub const FLOW_SLOTS: usize = 1 << 19;
/// Slots for handshakes whose completion is awaited. Small enough to stay in cache.
pub const WATCH_SLOTS: usize = 1 << 14;
/// Slots for 503 exchanges under way.
pub const EXCHANGE_SLOTS: usize = 1 << 17;
/// Slots that remember the tier of admitted connections, for eviction.
pub const OPEN_SLOTS: usize = 1 << 18;

/// Nanoseconds.
pub type Nanos = u64;

/// A word that other CPUs may change at any time. Natively it is used from one thread.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Word(UnsafeCell<u64>);

// SAFETY: the only field is a `u64`, for which zero is valid.
unsafe impl Zeroable for Word {}

impl Word {
    #[inline(always)]
    pub fn get(&self) -> u64 {
        // SAFETY: the cell is aligned and no reference into it exists; BPF loads a word whole.
        unsafe { self.0.get().read_volatile() }
    }

    #[inline(always)]
    pub fn set(&self, value: u64) {
        // SAFETY: as in `get`.
        unsafe { self.0.get().write_volatile(value) }
    }

    /// Adds without losing what other CPUs add at the same time.
    #[inline(always)]
    pub fn add(&self, amount: u64) {
        #[cfg(target_arch = "bpf")]
        // SAFETY: the cell is an aligned word of map memory, which an atomic add requires.
        unsafe {
            core::arch::asm!("lock *(u64 *)({} + 0) += {}", in(reg) self.0.get(), in(reg) amount);
        }
        #[cfg(not(target_arch = "bpf"))]
        self.set(self.get().wrapping_add(amount));
    }
}

/// What a packet is checked against before the rules are needed.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    /// Which kinds of packet, beside SYNs, any service cares about.
    pub features: u64,
    /// The length of a kernel tick.
    pub tick_ns: Nanos,
    /// Zero, which the verifier does not know: mixing it into a value hides the value.
    pub zero: u64,
    pub keys: Keys,
}

impl Settings {
    pub const DATAGRAMS: u64 = 1;
    pub const RESPONDER: u64 = 2;
    pub const INHERIT: u64 = 4;
    /// Which of the two copies of the rules is in force.
    pub const SECOND_RULES: u64 = 8;
}

/// A service's words that all CPUs share, padded to a cache line.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct Shared {
    /// The token bucket: the time up to which tokens have been spent.
    pub bucket: Word,
    /// The reply budget, likewise.
    pub replies: Word,
    pub next_handshake_sample: Word,
    pub next_refusal_sample: Word,
    padding: [u64; 4],
}

/// A quota group's words that all CPUs share, padded to a cache line.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct GroupShared {
    pub spent: [Word; 4],
    /// The clock that shares are measured on.
    pub connections: Word,
    padding: [u64; 3],
}

/// A connection reported to the daemon.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Sample {
    pub tuple: Tuple,
    /// Stamped by [`Maps::report`], on the precise clock.
    pub at: Nanos,
    /// Stamped by [`Maps::report`].
    pub interface: u32,
    pub service: u8,
    pub tier: u8,
    /// Nonzero for a refusal, zero for a completed handshake.
    pub refused: u16,
}

/// Access to the maps. `None` means that a lookup failed, and the packet then passes.
pub trait Maps {
    /// A clock that moves once per kernel tick, from any origin.
    fn now(&self) -> Nanos;
    fn settings(&self) -> Option<&Settings>;
    fn rules(&self) -> Option<&Rules>;
    /// This CPU's copy of what the daemon last decided.
    fn gate(&self, service: ServiceId) -> Option<&Gate>;
    fn shared(&self, service: ServiceId) -> Option<&Shared>;
    fn group_shared(&self, group: GroupId) -> Option<&GroupShared>;
    fn flow(&self, slot: u32) -> Option<&Word>;
    fn watch(&self, slot: u32) -> Option<&Word>;
    fn exchange(&self, slot: u32) -> Option<&[Word; 2]>;
    fn open(&self, slot: u32) -> Option<&Word>;
    fn count(&self, service: ServiceId, update: impl FnOnce(&mut ServiceCounters));
    fn count_group(&self, group: GroupId, update: impl FnOnce(&mut GroupCounters));
    fn count_unparsed(&self);
    fn report(&self, sample: Sample);
    /// Whether the host has a live TCP socket for packets with this tuple.
    fn has_connection(&self, tuple: &Tuple, v6: bool) -> bool;
}

/// Whether a sample is due on `next`, which is then put off by `gap`.
#[inline(always)]
pub fn sample_is_due(next: &Word, now: Nanos, gap: Nanos) -> bool {
    let due = now >= next.get();
    if due {
        next.set(now + gap);
    }
    due
}
