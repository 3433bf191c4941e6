//! The state that the verdict reads and writes, wherever it is kept.

use bytemuck::{Pod, Zeroable};

use crate::{
    Tier,
    connection::Slot,
    counters::{GroupCounters, ServiceCounters, TurnCounters},
    flow::Trace,
    gate::Gate,
    mptcp::ListenerSlot,
    packet::{Address, Tuple},
    reply::Reply,
    rules::{GroupId, Rules, ServiceId, Zone},
};
pub use crate::{
    flow::{FLOW_SLOTS, OPEN_SLOTS, TRACE_SLOTS},
    quota::GroupShared,
    settings::Settings,
    word::{Nanos, Word},
};

/// Slots for handshakes whose completion is awaited. Small enough to stay in cache.
pub const WATCH_SLOTS: usize = 1 << 14;
/// Slots for the device on which a flow of datagrams is charged.
pub const CROSSING_SLOTS: usize = 1 << 12;
/// Slots for 503 exchanges under way.
pub const EXCHANGE_SLOTS: usize = 1 << 17;

/// A service's words that all CPUs share, which fill a cache line.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct Shared {
    /// The token bucket: the time up to which tokens have been spent.
    pub bucket: Word,
    /// The reply budget, likewise.
    pub replies: Word,
    pub next_handshake_sample: Word,
    pub next_refusal_sample: Word,
    /// The budget for MPTCP joins that pass unjudged.
    pub joins: Word,
    /// From P1 down, what the sources that are refused have had of late. See [`crate::fair`].
    pub refused_usage: [Word; 3],
}

/// The words that all services share.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct AllServices {
    /// The end of the queue in which services wait to give a sample, for each kind.
    pub handshake_samples: Word,
    pub refusal_samples: Word,
    /// When a 503 exchange last began.
    pub latest_exchange: Word,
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
    pub kind: u16,
}

impl Sample {
    pub const HANDSHAKE: u16 = 0;
    pub const REFUSAL: u16 = 1;
    /// The server's socket is to be closed. Every one of these is reported.
    pub const CUT: u16 = 2;
}

/// Access to the maps. `None` means that a lookup failed, and the packet then passes.
pub trait Maps {
    /// A clock that moves once per kernel tick, from any origin.
    fn now(&self) -> Nanos;
    fn settings(&self) -> Option<&Settings>;
    /// The features that are in force for now, beside those in the settings.
    fn passing_features(&self) -> u64;
    fn rules(&self) -> Option<&Rules>;
    /// This CPU's copy of what the daemon last decided.
    fn gate(&self, service: ServiceId) -> Option<&Gate>;
    fn shared(&self, service: ServiceId) -> Option<&Shared>;
    fn all_services(&self) -> &AllServices;
    fn group_shared(&self, group: GroupId) -> Option<&GroupShared>;
    fn flow(&self, slot: u32) -> Option<&Word>;
    fn trace(&self, slot: u32) -> Option<&Trace>;
    /// This CPU's budget of visits to the table of flows.
    fn visits(&self) -> Option<&Word>;
    fn crossing(&self, slot: u32) -> Option<&Word>;
    /// The index of the interface that the frame is on.
    fn device(&self) -> u32;
    fn zone(&self) -> Zone;
    /// What the rules know a destination by: the replica's alias, if it has one.
    #[inline(always)]
    fn home(&self, destination: Address) -> Address {
        destination
    }
    /// Whether a socket on this machine sent the frame, from its own address, and nothing has forwarded it.
    fn is_first_hand(&self, source: Address) -> bool;
    fn watch(&self, slot: u32) -> Option<&Word>;
    fn exchange(&self, slot: u32) -> Option<&[Word; 2]>;
    fn open(&self, slot: u32) -> Option<&Word>;
    fn listener(&self, slot: u32) -> Option<&ListenerSlot>;
    fn count(&self, service: ServiceId, update: impl FnOnce(&mut ServiceCounters));
    fn connection(&self, slot: u32) -> Option<&Slot>;
    fn usage(&self, slot: u16) -> Option<&Word>;
    /// Calls [`crate::fair::admits`].
    fn admits_fairly(&self, service: ServiceId, tier: Tier, allowance: u32, source: u64) -> bool;
    fn count_turn(&self, service: ServiceId, update: impl FnOnce(&mut TurnCounters));
    fn count_group(&self, group: GroupId, update: impl FnOnce(&mut GroupCounters));
    fn count_unparsed(&self);
    /// Keeps the reply for a verdict that says to send one.
    fn prepare(&self, reply: Reply) -> Option<()>;
    fn report(&self, sample: Sample);
    /// Whether the host has a live TCP socket for packets with this tuple.
    fn has_connection(&self, tuple: &Tuple, v6: bool) -> bool;
}
