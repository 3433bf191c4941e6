//! What the tracker needs of the place that it runs in.

use super::{
    event::Event,
    sampling::{Budgets, Sampling},
    slot::Slot,
};
use crate::{
    counters::TurnCounters,
    flow::Keys,
    mptcp::{ListenerSlot, Mptcp},
    packet::Address,
    protocol::{Block, Marks, Side},
    rules::{Rules, ServiceId},
    word::{Nanos, Word},
};

/// One direction of a slot, in one number.
#[derive(Clone, Copy)]
pub struct Place(pub u32);

impl Place {
    #[inline(always)]
    pub(super) fn new(slot: u32, side: Side) -> Self {
        Self(slot << 1 | u32::from(side == Side::Server))
    }

    #[inline(always)]
    pub(super) fn slot(self) -> u32 {
        self.0 >> 1
    }

    #[inline(always)]
    pub(super) fn side(self) -> Side {
        if self.0 & 1 == 0 { Side::Client } else { Side::Server }
    }
}

/// A payload, by its first sequence number, its offset in the frame and its length.
#[derive(Clone, Copy)]
pub struct Span {
    pub seq: u32,
    pub offset: u32,
    pub len: u32,
}

/// The maps and the frame. `None` means that a lookup failed, and the tracker then goes no further.
pub trait Tracker {
    /// The admission program's clock.
    fn now(&self) -> Nanos;
    fn keys(&self) -> Option<&Keys>;
    fn rules(&self) -> Option<&Rules>;
    /// The replica's alias, if it has one.
    #[inline(always)]
    fn alias(&self) -> Option<Address> {
        None
    }
    /// As the verdict has them.
    fn passing_features(&self) -> u64;
    /// A slot of the admission program's table of verdicts.
    fn flow(&self, slot: u32) -> Option<&Word>;
    fn listener(&self, slot: u32) -> Option<&ListenerSlot>;
    fn slot(&self, slot: u32) -> Option<&Slot>;
    fn opening(&self, slot: u32) -> Option<&Word>;
    fn sampling(&self, service: ServiceId) -> Option<Sampling>;
    /// The time in which one request leaks from the alarm's bucket. Zero for no alarm.
    fn alarm_gap(&self, service: ServiceId) -> Option<Nanos>;
    fn budgets(&self, service: ServiceId) -> Option<&Budgets>;
    fn count(&self, service: ServiceId, update: impl FnOnce(&mut TurnCounters));
    /// Stamps the event and queues it, or counts it as lost.
    fn emit(&self, event: Event);

    fn mptcp(&self) -> Mptcp;
    /// Fills the start of `block` with `len` bytes, of which there is at least one, from an offset in the frame.
    fn load(&self, offset: u32, len: usize, block: &mut Block) -> Option<()>;

    // Each calls the function of its name in this module. In the kernel it is verified only once.
    fn step(&self, place: Place, span: Span) -> Marks;
    fn stride(&self, place: Place, span: Span) -> Marks;
    fn read(&self, place: Place, span: Span, known: Marks);
    fn apply(&self, place: Place, marks: Marks, len: u32);
}
