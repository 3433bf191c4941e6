//! Workloads drawn from a seed.
//!
//! A workload has one trait of each of five dimensions. The seed picks its family, which is one
//! trait. Its arrivals are otherwise any, and each other dimension is plain four times in five.

use std::ops::Range;

use anyhow::Result;
use fastrand::Rng;

use super::{
    Class, Crowd, NEVER, Network, Order, Queue, Seconds, Spread, Steps, Times, Trace, Workload,
};

type Trait = (&'static str, fn(&mut Draft));

const SERVERS: &[Trait] = &[
    ("newest-first", |it| it.load.order = Order::NewestFirst),
    ("quick-503s", quick_503s),
    ("expiring", |it| it.load.order = Order::Expiring(it.between(0.3, 1.5) * it.load.deadline)),
    ("partial-pool", |it| it.load.classes = Class::PARTLY_POOLED),
    ("shared-cpu", shared_cpu),
];
const COSTS: &[Trait] = &[
    ("site", |it| it.load.classes = Class::SITE),
    ("costly-tier", |it| it.load.tier_cost[3] = it.between(5.0, 20.0)),
    ("streams", streams),
    ("idlers", idlers),
];
const ARRIVALS: &[Trait] = &[
    ("steady", steady),
    ("step", step),
    ("ramp", ramp),
    ("pulses", pulses),
    ("peaks", peaks),
    ("fan-out", fan_out),
    ("crowd", crowd),
    ("retries", retries),
];
const EVENTS: &[Trait] = &[
    ("pause", pause),
    ("cold-start", cold_start),
    ("slow-spell", slow_spell),
    ("resizing", resizing),
    ("dependency", dependency),
];
const CONNECTIONS: &[Trait] = &[
    ("pools", pools),
    ("shed-requests", |it| it.pooled_with("shed = 'requests'")),
    ("eviction", |it| it.pooled_with("evict = ['P3']")),
];
/// No other family has these traits: one needs files, and the other takes long to run.
const TRACES: &str = "traces";
pub const FAST: &str = "fast";

pub fn names() -> Vec<&'static str> {
    let traits = [ARRIVALS, CONNECTIONS, COSTS, SERVERS, EVENTS].concat();
    traits.iter().map(|it| it.0).chain([TRACES, FAST]).collect()
}

pub fn family(seed: u64) -> &'static str {
    let names = names();
    names[(seed % names.len() as u64) as usize]
}

/// The workload of a seed, and its traits. `None` if it needs the traces, and no folder is named.
pub fn draw(seed: u64) -> Result<Option<(Workload, Vec<&'static str>)>> {
    let family = family(seed);
    let mut draft = Draft::new(seed, family);
    draft.apply(SERVERS, 0.2);
    draft.apply(COSTS, 0.2);
    if family == TRACES {
        let Some(traces) = Trace::both()? else { return Ok(None) };
        trace(&mut draft, traces);
    } else {
        // Half of the events are all that happens.
        let is_alone = EVENTS.iter().any(|it| it.0 == family) && draft.random.bool();
        draft.apply(if is_alone { &ARRIVALS[..1] } else { ARRIVALS }, 1.0);
    }
    draft.apply(EVENTS, 0.2);
    draft.apply(CONNECTIONS, 0.2);
    draft.place_queue();
    Ok(Some((draft.load, draft.traits)))
}

struct Draft {
    load: Workload,
    family: &'static str,
    traits: Vec<&'static str>,
    random: Rng,
    /// Each tier's load before the onset, and its part of any more.
    calm: [Times; 4],
    surge: [f64; 4],
    /// How long an overload of this server must last to show how it settles.
    lasting: Seconds,
}

impl Draft {
    fn new(seed: u64, family: &'static str) -> Self {
        let mut draft = Self {
            load: Workload::steady(1.0, 1, 0.0, 0.0),
            family,
            traits: Vec::new(),
            random: Rng::with_seed(seed).fork(),
            calm: [0.0; 4],
            surge: [0.0; 4],
            lasting: 0.0,
        };
        let is_fast = family == FAST;
        let (capacities, times) =
            if is_fast { ((2e3, 2e4), (0.001, 0.05)) } else { ((5.0, 1e3), (0.005, 0.4)) };
        let capacity = draft.between(capacities.0, capacities.1);
        let workers = (capacity * draft.between(times.0, times.1)).ceil();
        let plain = Workload::steady(capacity, workers as usize, 0.0, 0.0);
        // Slow servers need longer to show the same.
        let least = (25.0 * plain.response_time()).max(100.0 / capacity);
        let (calm, lasting) = if is_fast { (2.0, 3.0) } else { (5.0, draft.between(8.0, 16.0)) };
        draft.lasting = lasting.max(2.0 * least);
        draft.load = Workload {
            seed,
            onset: least.max(calm),
            end: least.max(calm) + draft.lasting,
            spread: Spread::Lognormal(draft.between(0.3, 1.1)),
            computes: workers <= 8.0 && draft.random.bool(),
            backlog: draft.one_of([511, 4096]).max(capacity as usize / 2),
            deadline: draft.one_of([0.9, 2.0, 5.0_f64]).max(plain.deadline),
            network: Network { round_trip: draft.between(0.0002, 0.03), ..Network::default() },
            ..plain
        };
        let [p0, p1] = [draft.between(0.1, 0.3), draft.between(0.15, 0.35)];
        let (shares, calm) =
            ([p0, p1, 0.7 * (1.0 - p0 - p1), 0.3 * (1.0 - p0 - p1)], draft.between(0.25, 0.75));
        draft.calm = shares.map(|share| share * calm);
        // A crawler, a rush of visitors, or one that brings some more of the upper tiers too.
        draft.surge =
            draft.one_of([[0.0, 0.0, 0.0, 1.0], [0.0, 0.0, 0.5, 0.5], [0.01, 0.03, 0.66, 0.3]]);
        draft.load.demand = Steps::constant(draft.calm);
        draft
    }

    /// Applies the family if it is among `traits`, or else by this chance any of them.
    fn apply(&mut self, traits: &[Trait], chance: f64) {
        let any = self.random.choice(traits).filter(|_| self.random.f64() < chance);
        if let Some((name, change)) = traits.iter().find(|it| it.0 == self.family).or(any) {
            self.traits.push(name);
            change(self);
        }
    }

    /// Only the simplest servers can leave their queue to the kernel.
    fn place_queue(&mut self) {
        let is_simple = self.load.order == Order::OldestFirst
            && self.load.classes.len() == 1
            && self.load.pools.is_none()
            && self.load.crowd.as_ref().is_none_or(|crowd| !crowd.is_kept_alive)
            && !["streams", "idlers", "dependency"].iter().any(|it| self.traits.contains(it));
        let queues = [Queue::Inside, Queue::BehindProxy, Queue::Kernel, Queue::Unread];
        self.load.queue = queues[self.random.usize(..if is_simple { 4 } else { 2 })];
    }

    /// Evenly on a logarithmic scale.
    fn between(&mut self, low: f64, high: f64) -> f64 {
        low * (high / low).powf(self.random.f64())
    }

    fn one_of<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[self.random.usize(..N)]
    }

    fn at_load(&self, load: Times) -> [Times; 4] {
        let more = load - self.calm.iter().sum::<f64>();
        std::array::from_fn(|tier| self.calm[tier] + more * self.surge[tier])
    }

    /// A load above capacity, which a fast server can be run at in reasonable time.
    fn overload(&mut self) -> Times {
        self.between(1.2, if self.family == FAST { 4.0 } else { 10.0 })
    }

    /// `load` for `width` of each `period`, from the onset.
    fn repeat(&mut self, load: Times, width: Seconds, period: Seconds) {
        let (loads, count) = (self.at_load(load), (self.lasting / period).ceil().max(2.0));
        let starts = (0..count as u32).map(|it| self.load.onset + f64::from(it) * period);
        let demand = self.load.demand.clone();
        self.load.demand = starts.fold(demand, |it, start| it.during(start..start + width, loads));
        self.load.end = self.load.onset + count * period;
    }

    /// An event begins with the onset, or within the first half of what follows.
    fn event(&mut self, lasting: Seconds) -> Range<Seconds> {
        let delay = self.one_of([0.0, 0.5]) * self.random.f64() * (self.load.end - self.load.onset);
        let start = self.load.onset + delay;
        self.load.end = self.load.end.max(start + lasting + self.lasting / 2.0);
        start..start + lasting
    }

    fn pooled_with(&mut self, settings: &'static str) {
        pools(self);
        self.load.settings = settings;
    }
}

fn quick_503s(it: &mut Draft) {
    let room = it.between(1.0, 4.0) * it.load.workers as f64;
    it.load.order = Order::Bounded((room as usize).max(10));
}

fn shared_cpu(it: &mut Draft) {
    (it.load.order, it.load.computes) = (Order::Shared, true);
    it.load.workers = it.load.workers.min(it.one_of([1, 2, 4, 8]));
}

fn streams(it: &mut Draft) {
    it.load.streams = (it.between(0.05, 0.5), it.between(1.0, 10.0));
    it.load.sends_head_first = it.random.u8(..4) == 0;
}

/// Long polls, which may begin or triple at the onset, and WebSockets.
fn idlers(it: &mut Draft) {
    let polls = it.between(0.1, 1.0) * it.load.capacity.min(500.0);
    let before = polls * it.one_of([0.0, 1.0 / 3.0, 1.0]);
    it.load.long_polls =
        (Steps::constant(before).then(it.load.onset, polls), it.between(2.0, 20.0));
    it.load.websockets = it.one_of([0, 50, 300, 600]);
}

fn steady(it: &mut Draft) {
    if it.random.bool() {
        let busier = it.calm.iter().sum::<f64>().max(it.between(0.5, 0.9));
        it.load.demand = Steps::constant(it.calm).then(it.load.onset, it.at_load(busier));
    }
}

fn step(it: &mut Draft) {
    let load = it.overload();
    it.load.demand = Steps::constant(it.calm).during(it.load.scored(), it.at_load(load));
}

/// Over seconds, or over minutes where that is not too many requests.
fn ramp(it: &mut Draft) {
    let is_slow = it.load.capacity < 300.0 && it.random.bool();
    let (peak, rising) = match is_slow {
        true => (it.between(1.3, 3.0), it.between(60.0, 180.0)),
        false => (it.overload(), it.between(0.3, 1.0) * it.lasting),
    };
    let (onset, calm) = (it.load.onset, it.calm.iter().sum::<f64>());
    let shape = |share| it.at_load(calm + share * (peak - calm));
    it.load.demand = Steps::constant(it.calm).ramp(onset..onset + rising, shape);
    it.load.end = onset + rising + it.lasting / 2.0;
}

fn pulses(it: &mut Draft) {
    let (load, width) = (it.overload().max(2.0), it.between(0.1, 0.3) * it.lasting);
    let period = width * it.between(2.0, 4.0);
    it.repeat(load, width, period);
}

/// Up to twice the capacity, for so short a time that half a second of work queues at most.
fn peaks(it: &mut Draft) {
    let (load, queued, period) =
        (it.between(1.3, 1.99), it.between(0.1, 0.5), it.between(4.0, 8.0));
    it.repeat(load, queued / (load - 1.0), period);
}

/// Many requests at once, as when one fans out.
fn fan_out(it: &mut Draft) {
    const WIDTH: Seconds = 0.01;
    let (queued, period) = (it.between(0.1, 1.5), it.between(4.0, 8.0));
    it.repeat(queued / WIDTH, WIDTH, period);
}

fn crowd(it: &mut Draft) {
    let (size, joining) =
        (it.between(20.0, 500.0) as usize, it.one_of([0.01, 0.1, 0.5]) * it.lasting);
    let joins = it.load.onset..it.load.onset + joining;
    it.load.crowd = Some(Crowd { size, joins, is_kept_alive: it.random.bool() });
}

/// A step that ends, after which only the retries could keep the overload going.
fn retries(it: &mut Draft) {
    step(it);
    it.load.retries = it.random.u8(1..=3);
    it.load.end += it.lasting / 2.0;
}

fn trace(it: &mut Draft, traces: &'static [Trace; 2]) {
    it.traits.push(TRACES);
    it.load.trace = Some((&traces[it.random.usize(..2)], it.random.usize(..1 << 20)));
    if it.random.bool() {
        step(it);
    }
    it.load.end += it.lasting;
}

fn pause(it: &mut Draft) {
    let lasting = it.between(0.1, 3.0);
    it.load.speed = Steps::constant(1.0).during(it.event(lasting), 0.0);
}

/// A restart, after which caches fill.
fn cold_start(it: &mut Draft) {
    let (down, warming, cold) = (it.between(0.2, 1.0), it.between(2.0, 8.0), it.between(0.1, 0.5));
    let Range { start, end } = it.event(down + warming);
    let warmth = |share| if share < 1.0 { cold + share * (1.0 - cold) } else { 1.0 };
    it.load.speed = Steps::constant(1.0).then(start, 0.0).ramp(start + down..end, warmth);
}

fn slow_spell(it: &mut Draft) {
    let (lasting, speed) = (it.between(1.0, 6.0), it.between(0.1, 0.6));
    it.load.speed = Steps::constant(1.0).during(it.event(lasting), speed);
}

/// Capacity halves or doubles, for good.
fn resizing(it: &mut Draft) {
    let speed = it.one_of([0.5, 0.5, 2.0]);
    it.load.speed = Steps::constant(1.0).then(it.event(0.0).start, speed);
}

/// It gets up to fifty times slower, for clients that wait that long, or it hangs.
fn dependency(it: &mut Draft) {
    let (usual, slower) = (it.between(0.005, 0.05), it.between(5.0, 50.0));
    let (share, later) = match it.random.u8(..3) {
        0 => (it.between(0.2, 0.95), NEVER),
        _ => (it.one_of([0.3, 1.0]), usual * slower),
    };
    it.load.dependency = (share, Steps::constant(usual).then(it.event(0.0).start, later));
    if later < NEVER {
        it.load.deadline += 3.0 * later;
    }
}

fn pools(it: &mut Draft) {
    it.load.pools = Some(it.one_of([0, 0, 16, 64]));
    it.load.crowd.iter_mut().for_each(|crowd| crowd.is_kept_alive = true);
}
