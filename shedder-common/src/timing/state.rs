//! The state that timing reads and writes, wherever it is kept.

use bytemuck::{Pod, Zeroable};

use super::{content::Content, event::TimingEvent, segment::Segment};
use crate::{
    flow::Keys,
    mptcp::{ListenerSlot, Mptcp},
    rules::{MaybeTier, Rules, ServiceId},
    word::{Nanos, Volatile, Word},
};

/// Slots for the connections that are followed.
pub const TIMING_SLOTS: usize = 1 << 16;
/// Slots for SYN-ACKs whose connection has yet to carry data. A SYN flood reaches only these.
pub const OPENING_SLOTS: usize = 1 << 16;
/// How long a reported turn holds its slot. The daemon must give up on it sooner.
pub const PATIENCE_MILLIS: u32 = 30_000;

/// How much of a service's traffic is reported. All zeroes report everything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Sampling {
    /// One connection in two to the power of this is followed.
    pub flow_shift: u8,
    /// Of their turns after the first few, one in two to the power of this is reported. Few
    /// connections may carry all the load, and choosing among those would be too coarse.
    pub turn_shift: u8,
}

impl Sampling {
    pub const MAX_SHIFT: u8 = 15;
}

/// A service's limits on reports, which hold whatever the sampling. Padded to a cache line.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct Budgets {
    pub(super) turns: Word,
    pub(super) pieces: Word,
    pub(super) joins: Word,
    padding: [u64; 5],
}

/// A followed connection. Its two directions may be on different CPUs at once.
#[derive(Zeroable)]
#[repr(C, align(8))]
pub struct Slot {
    /// Odd, or zero for nobody's.
    pub(super) fingerprint: Volatile<u32>,
    /// The sequence number after the last that each side has sent.
    pub(super) client_end: Volatile<u32>,
    pub(super) server_end: Volatile<u32>,
    /// What `server_end` was when the turn began.
    pub(super) turn_start: Volatile<u32>,
    /// When the turn began or its last piece was reported, in milliseconds.
    pub(super) touched: Volatile<u32>,
    /// [`TimingEvent::MPTCP`] or nothing.
    pub(super) flags: Volatile<u16>,
    pub(super) tier: Volatile<MaybeTier>,
    /// The flow shift that the connection was chosen under.
    pub(super) shift: Volatile<u8>,
    /// How many more turns are early ones.
    pub(super) early_turns: Volatile<u8>,
    /// How many more pieces of this turn each side may report freely.
    pub(super) client_pieces: Volatile<u8>,
    pub(super) server_pieces: Volatile<u8>,
    /// Nonzero while the daemon is owed the end of a turn.
    pub(super) pending: Volatile<u8>,
    /// Nonzero while the turn is a transaction that the server has left open.
    pub(super) is_transacting: Volatile<u8>,
    /// Nonzero once the server can send no more.
    pub(super) closed: Volatile<u8>,
}

/// What is read of a segment only when it is needed.
pub trait Details {
    fn content(&self, segment: &Segment) -> Content;
    fn mptcp(&self) -> Mptcp;
    /// The last bytes of the payload.
    fn ending(&self, segment: &Segment) -> Option<[u8; 6]>;
}

/// Access to the maps. `None` means that a lookup failed, and nothing is then reported.
pub trait TimingMaps {
    /// The admission program's clock.
    fn now(&self) -> Nanos;
    fn keys(&self) -> Option<&Keys>;
    fn rules(&self) -> Option<&Rules>;
    /// A slot of the admission program's table of verdicts.
    fn flow(&self, slot: u32) -> Option<&Word>;
    fn listener(&self, slot: u32) -> Option<&ListenerSlot>;
    fn slot(&self, slot: u32) -> Option<&Slot>;
    fn opening(&self, slot: u32) -> Option<&Word>;
    fn sampling(&self, service: ServiceId) -> Option<Sampling>;
    fn budgets(&self, service: ServiceId) -> Option<&Budgets>;
    /// Stamps the event and queues it, or counts it as lost.
    fn emit(&self, event: TimingEvent);
}
