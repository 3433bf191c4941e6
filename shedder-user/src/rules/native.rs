//! The maps in ordinary memory, on a clock that the caller sets.

use std::cell::{Cell, RefCell};

use bytemuck::{Zeroable, zeroed_vec};
use shedder_common::{
    MAX_GROUPS, MAX_SERVICES, Tier,
    connection::{CONNECTION_SLOTS, Slot},
    counters::{GroupCounters, ServiceCounters, TurnCounters},
    fair::{self, USAGE_SLOTS},
    flow::{Keys, Trace},
    gate::{Gate, Meter},
    maps::{
        AllServices, CROSSING_SLOTS, EXCHANGE_SLOTS, FLOW_SLOTS, GroupShared, Maps, Nanos,
        OPEN_SLOTS, Sample, Settings, Shared, TRACE_SLOTS, WATCH_SLOTS, Word,
    },
    mptcp::{LISTENER_SLOTS, ListenerSlot},
    packet::{Address, Tuple},
    reply::Reply,
    rules::{GroupId, Rules, ServiceId, Zone},
};

use super::Compiled;

pub struct NativeMaps {
    now: Nanos,
    settings: Settings,
    /// Until when a request that a gate has held may still come again.
    turns_until: Nanos,
    rules: Box<Rules>,
    gates: [Gate; MAX_SERVICES],
    shared: Vec<Shared>,
    all_services: AllServices,
    group_shared: Vec<GroupShared>,
    flows: Vec<Word>,
    traces: Vec<Trace>,
    visits: Word,
    crossings: Vec<Word>,
    watches: Vec<Word>,
    exchanges: Vec<[Word; 2]>,
    open: Vec<Word>,
    listeners: Vec<ListenerSlot>,
    connections: Vec<Slot>,
    usage: Vec<Word>,
    turn_counters: RefCell<Vec<TurnCounters>>,
    counters: RefCell<Vec<ServiceCounters>>,
    group_counters: RefCell<Vec<GroupCounters>>,
    unparsed: Cell<u64>,
    sample: Cell<Option<Sample>>,
}

impl NativeMaps {
    pub fn new(Compiled { rules, features }: Compiled) -> Self {
        // Fixed keys make a replay repeatable, and nothing here faces a network.
        let mut random = fastrand::Rng::with_seed(0);
        let keys = Keys::from_random(std::array::from_fn(|_| random.u8(..)));
        Self {
            now: 0,
            settings: Settings { features, tick_ns: 0, zero: 0, keys },
            turns_until: 0,
            rules,
            gates: [Gate::zeroed(); MAX_SERVICES],
            shared: zeroed_vec(MAX_SERVICES),
            all_services: AllServices::default(),
            group_shared: zeroed_vec(MAX_GROUPS),
            flows: zeroed_vec(FLOW_SLOTS),
            traces: zeroed_vec(TRACE_SLOTS),
            visits: Word::default(),
            crossings: zeroed_vec(CROSSING_SLOTS),
            watches: zeroed_vec(WATCH_SLOTS),
            exchanges: zeroed_vec(EXCHANGE_SLOTS),
            open: zeroed_vec(OPEN_SLOTS),
            listeners: zeroed_vec(LISTENER_SLOTS),
            connections: zeroed_vec(CONNECTION_SLOTS),
            usage: zeroed_vec(USAGE_SLOTS),
            turn_counters: RefCell::new(zeroed_vec(MAX_SERVICES)),
            counters: RefCell::new(zeroed_vec(MAX_SERVICES)),
            group_counters: RefCell::new(zeroed_vec(MAX_GROUPS)),
            unparsed: Cell::new(0),
            sample: Cell::new(None),
        }
    }

    pub fn set_time(&mut self, now: Nanos) {
        self.now = now;
    }

    pub fn set_gate(&mut self, service: ServiceId, keep: Tier, meter: Meter) {
        self.gates[service.index()] = Gate::leased(self.now, keep, meter);
        self.turns_until = self.turns_until.max(meter.turns_until(self.now));
    }

    /// Leases every service at `keep`, as an override does.
    pub fn set_keep_tier(&mut self, keep: Tier) {
        self.gates.fill(Gate::leased(self.now, keep, Meter::default()));
    }

    pub fn counters(&self, service: ServiceId) -> ServiceCounters {
        self.counters.borrow()[service.index()]
    }

    pub fn turn_counters(&self, service: ServiceId) -> TurnCounters {
        self.turn_counters.borrow()[service.index()]
    }

    pub fn unparsed(&self) -> u64 {
        self.unparsed.get()
    }

    /// The sample that the last frame gave, if any.
    pub fn take_sample(&self) -> Option<Sample> {
        self.sample.take()
    }
}

impl Maps for NativeMaps {
    fn now(&self) -> Nanos {
        self.now
    }

    fn settings(&self) -> Option<&Settings> {
        Some(&self.settings)
    }

    fn passing_features(&self) -> u64 {
        u64::from(self.now < self.turns_until) * Settings::AUTO_TURNS
    }

    fn rules(&self) -> Option<&Rules> {
        Some(&self.rules)
    }

    fn gate(&self, service: ServiceId) -> Option<&Gate> {
        self.gates.get(service.index())
    }

    fn shared(&self, service: ServiceId) -> Option<&Shared> {
        self.shared.get(service.index())
    }

    fn all_services(&self) -> &AllServices {
        &self.all_services
    }

    fn group_shared(&self, group: GroupId) -> Option<&GroupShared> {
        self.group_shared.get(group.index())
    }

    fn flow(&self, slot: u32) -> Option<&Word> {
        self.flows.get(slot as usize)
    }

    fn trace(&self, slot: u32) -> Option<&Trace> {
        self.traces.get(slot as usize)
    }

    fn visits(&self) -> Option<&Word> {
        Some(&self.visits)
    }

    fn crossing(&self, slot: u32) -> Option<&Word> {
        self.crossings.get(slot as usize)
    }

    fn device(&self) -> u32 {
        0
    }

    fn zone(&self) -> Zone {
        Zone::Host
    }

    fn is_first_hand(&self, _: Address) -> bool {
        false
    }

    fn watch(&self, slot: u32) -> Option<&Word> {
        self.watches.get(slot as usize)
    }

    fn exchange(&self, slot: u32) -> Option<&[Word; 2]> {
        self.exchanges.get(slot as usize)
    }

    fn open(&self, slot: u32) -> Option<&Word> {
        self.open.get(slot as usize)
    }

    fn listener(&self, slot: u32) -> Option<&ListenerSlot> {
        self.listeners.get(slot as usize)
    }

    fn count(&self, service: ServiceId, update: impl FnOnce(&mut ServiceCounters)) {
        update(&mut self.counters.borrow_mut()[service.index()]);
    }

    fn connection(&self, slot: u32) -> Option<&Slot> {
        self.connections.get(slot as usize)
    }

    fn usage(&self, slot: u16) -> Option<&Word> {
        self.usage.get(usize::from(slot))
    }

    fn admits_fairly(&self, service: ServiceId, tier: Tier, allowance: u32, source: u64) -> bool {
        fair::admits(self, service, tier, allowance, source).unwrap_or(true)
    }

    fn count_turn(&self, service: ServiceId, update: impl FnOnce(&mut TurnCounters)) {
        update(&mut self.turn_counters.borrow_mut()[service.index()]);
    }

    fn count_group(&self, group: GroupId, update: impl FnOnce(&mut GroupCounters)) {
        update(&mut self.group_counters.borrow_mut()[group.index()]);
    }

    fn count_unparsed(&self) {
        self.unparsed.update(|count| count + 1);
    }

    fn prepare(&self, _: Reply) -> Option<()> {
        Some(())
    }

    fn report(&self, sample: Sample) {
        self.sample.set(Some(Sample { at: self.now, ..sample }));
    }

    fn has_connection(&self, _: &Tuple, _: bool) -> bool {
        false
    }
}
