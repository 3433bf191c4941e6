//! The timing programs' logic over ordinary memory, on the clock of a [`NativeMaps`].

use std::cell::RefCell;

use bytemuck::zeroed_vec;
use shedder_common::{
    MAX_SERVICES,
    flow::Keys,
    maps::{Maps, Nanos, Word},
    mptcp::{ListenerSlot, Mptcp},
    rules::{Rules, ServiceId},
    timing::{
        self, Budgets, Content, Details, OPENING_SLOTS, Sampling, Scope, Segment, Side, Slot,
        TIMING_SLOTS, TimingEvent, TimingMaps,
    },
};

use super::native::NativeMaps;

pub struct NativeTiming {
    pub admission: NativeMaps,
    pub sampling: [Sampling; MAX_SERVICES],
    slots: Vec<Slot>,
    openings: Vec<Word>,
    budgets: Vec<Budgets>,
    events: RefCell<Vec<TimingEvent>>,
}

impl NativeTiming {
    pub fn new(admission: NativeMaps) -> Self {
        Self {
            admission,
            sampling: [Sampling::default(); MAX_SERVICES],
            slots: zeroed_vec(TIMING_SLOTS),
            openings: zeroed_vec(OPENING_SLOTS),
            budgets: zeroed_vec(MAX_SERVICES),
            events: RefCell::default(),
        }
    }

    /// The events that a segment on a protected interface gives.
    pub fn observe(
        &self,
        side: Side,
        segment: &Segment,
        payload: &[u8],
        option: Mptcp,
    ) -> Vec<TimingEvent> {
        timing::observe(self, Scope::ProtectedAndObserved, side, segment, &Given(payload, option));
        self.events.take()
    }
}

struct Given<'a>(&'a [u8], Mptcp);

impl Details for Given<'_> {
    fn content(&self, segment: &Segment) -> Content {
        Content::read(segment.len, |at| self.0.get(at as usize..)?.first_chunk().copied())
    }

    fn mptcp(&self) -> Mptcp {
        self.1
    }

    fn ending(&self, _: &Segment) -> Option<[u8; 6]> {
        self.0.last_chunk().copied()
    }
}

impl TimingMaps for NativeTiming {
    fn now(&self) -> Nanos {
        self.admission.now()
    }

    fn keys(&self) -> Option<&Keys> {
        Some(&self.admission.settings()?.keys)
    }

    fn rules(&self) -> Option<&Rules> {
        self.admission.rules()
    }

    fn flow(&self, slot: u32) -> Option<&Word> {
        self.admission.flow(slot)
    }

    fn listener(&self, slot: u32) -> Option<&ListenerSlot> {
        self.admission.listener(slot)
    }

    fn slot(&self, slot: u32) -> Option<&Slot> {
        self.slots.get(slot as usize)
    }

    fn opening(&self, slot: u32) -> Option<&Word> {
        self.openings.get(slot as usize)
    }

    fn sampling(&self, service: ServiceId) -> Option<Sampling> {
        self.sampling.get(service.index()).copied()
    }

    fn budgets(&self, service: ServiceId) -> Option<&Budgets> {
        self.budgets.get(service.index())
    }

    fn emit(&self, event: TimingEvent) {
        self.events.borrow_mut().push(TimingEvent { at: self.admission.now(), ..event });
    }
}
