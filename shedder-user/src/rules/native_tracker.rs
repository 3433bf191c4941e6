//! The tracker over ordinary memory, for frames in either direction.

use std::cell::RefCell;

use bytemuck::zeroed_vec;
use shedder_common::{
    MAX_SERVICES,
    connection::{
        self, Budgets, Event, OPENING_SLOTS, Place, Sampling, Scope, Segment, Slot, Span, Tracker,
    },
    counters::TurnCounters,
    flow::Keys,
    maps::{Maps, Nanos, Word},
    mptcp::{ListenerSlot, Mptcp},
    packet::Headers,
    protocol::{Block, Marks, Side},
    rules::{Rules, ServiceId},
};

use super::native::NativeMaps;

/// The maps that the tracker has beside those of the verdict.
pub struct NativeTracker {
    pub sampling: [Sampling; MAX_SERVICES],
    pub alarm_gaps: [Nanos; MAX_SERVICES],
    openings: Vec<Word>,
    budgets: Vec<Budgets>,
}

impl Default for NativeTracker {
    fn default() -> Self {
        Self {
            sampling: [Sampling::default(); MAX_SERVICES],
            alarm_gaps: [0; _],
            openings: zeroed_vec(OPENING_SLOTS),
            budgets: zeroed_vec(MAX_SERVICES),
        }
    }
}

impl NativeTracker {
    /// Does what the tc programs do with a frame that has passed, of which `frame` may be only the start.
    pub fn track(&self, maps: &NativeMaps, frame: &[u8], wire_len: usize) -> Vec<Event> {
        let Some(headers) = Headers::locate(frame).ok().filter(|it| it.tcp) else { return vec![] };
        let is_ours = |segment: &Segment| {
            let port = segment.tuple.destination_port();
            let is_listed = |it| connection::is_of_interest(it, port, Scope::ProtectedAndObserved);
            maps.rules().is_some_and(is_listed)
        };
        let found = [Side::Client, Side::Server].into_iter().find_map(|side| {
            Some((side, Segment::read(frame, wire_len as u32, &headers, side).filter(is_ours)?))
        });
        let option = Mptcp::read(frame, headers.transport);
        found.map_or(vec![], |(side, segment)| {
            self.track_segment(maps, side, &segment, frame, option)
        })
    }

    /// The same for a segment whose payload is in `frame`.
    pub fn track_segment(
        &self,
        maps: &NativeMaps,
        side: Side,
        segment: &Segment,
        frame: &[u8],
        option: Mptcp,
    ) -> Vec<Event> {
        let run = Run { own: self, maps, frame, option, events: RefCell::default() };
        connection::track(&run, Scope::ProtectedAndObserved, side, segment);
        run.events.take()
    }
}

struct Run<'a> {
    own: &'a NativeTracker,
    maps: &'a NativeMaps,
    frame: &'a [u8],
    option: Mptcp,
    events: RefCell<Vec<Event>>,
}

impl Tracker for Run<'_> {
    fn now(&self) -> Nanos {
        self.maps.now()
    }

    fn keys(&self) -> Option<&Keys> {
        Some(&self.maps.settings()?.keys)
    }

    fn passing_features(&self) -> u64 {
        self.maps.passing_features()
    }

    fn rules(&self) -> Option<&Rules> {
        self.maps.rules()
    }

    fn flow(&self, slot: u32) -> Option<&Word> {
        self.maps.flow(slot)
    }

    fn listener(&self, slot: u32) -> Option<&ListenerSlot> {
        self.maps.listener(slot)
    }

    fn slot(&self, slot: u32) -> Option<&Slot> {
        self.maps.connection(slot)
    }

    fn opening(&self, slot: u32) -> Option<&Word> {
        self.own.openings.get(slot as usize)
    }

    fn sampling(&self, service: ServiceId) -> Option<Sampling> {
        self.own.sampling.get(service.index()).copied()
    }

    fn alarm_gap(&self, service: ServiceId) -> Option<Nanos> {
        self.own.alarm_gaps.get(service.index()).copied()
    }

    fn budgets(&self, service: ServiceId) -> Option<&Budgets> {
        self.own.budgets.get(service.index())
    }

    fn count(&self, service: ServiceId, update: impl FnOnce(&mut TurnCounters)) {
        self.maps.count_turn(service, update);
    }

    fn emit(&self, event: Event) {
        self.events.borrow_mut().push(Event { at: self.maps.now(), ..event });
    }

    fn mptcp(&self) -> Mptcp {
        self.option
    }

    fn load(&self, offset: u32, len: usize, block: &mut Block) -> Option<()> {
        let bytes = self.frame.get(offset as usize..)?.get(..len)?;
        bytemuck::bytes_of_mut(&mut block.0)[..len].copy_from_slice(bytes);
        Some(())
    }

    fn step(&self, place: Place, span: Span) -> Marks {
        connection::step(self, place, span)
    }

    fn stride(&self, place: Place, span: Span) -> Marks {
        connection::stride(self, place, span)
    }

    fn read(&self, place: Place, span: Span, known: Marks) {
        connection::read(self, place, span, known);
    }

    fn apply(&self, place: Place, marks: Marks, len: u32) {
        connection::apply(self, place, marks, len);
    }
}
