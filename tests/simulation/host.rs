//! A host on virtual time. The verdict logic, token bucket, queue meter and controller are the real
//! ones; clients, network and server are modelled.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    ops::Range,
    time::Duration,
};

use lab::frame::Frame;
use shedder::{
    config::{Service, Source},
    control::{Controller, Evidence, Reading, Sample, TICK, Traffic, eviction::Terms},
    rules::{Ids, compile, native::NativeMaps},
    signals::queue::{Door, QueueMeter},
};
use shedder_common::{
    Tier,
    counters::{ServiceCounters, zip_words},
    packet::{ACK, SYN},
    rules::ServiceId,
    verdict::{Verdict, decide},
};

const CONFIG: &str = "trust-dscp = [\"192.0.2.0/24\"]\n[[service]]\nname = \"web\"\nports = [8080]
signals = { cpu = false, memory-stall = false }";
/// The kernel's coarse clock at HZ=250.
const CLOCK_STEP: f64 = 0.004;
/// Rates are taken as constant for this long.
const SLICE: f64 = 0.005;

/// Times are in seconds.
pub struct Scenario {
    pub seconds: f64,
    /// Requests a second that the server manages at a cost factor of 1, over all its CPUs.
    pub capacity: f64,
    pub cpus: usize,
    /// Each tier's demand over capacity, by time.
    pub demand: Box<dyn Fn(f64) -> [f64; 4]>,
    pub cost_factor: Box<dyn Fn(f64) -> f64>,
    /// Whether one request in ten costs ten times as much as the others.
    pub uneven: bool,
    /// Whether the server is frozen, by time.
    pub stalled: Box<dyn Fn(f64) -> bool>,
    pub round_trip: f64,
    /// Clients retransmit their SYN after 1 and 3 s if this allows.
    pub deadline: f64,
    /// How often a client that failed starts again at once.
    pub retries: u8,
    /// SYNs that never complete, over capacity, by time, and their tier.
    pub flood: (Box<dyn Fn(f64) -> f64>, Tier),
    pub backlog: usize,
}

pub fn at_load(load: f64) -> [f64; 4] {
    lab::load::mix(1.0, load)
}

impl Scenario {
    /// `load` times capacity during `spike`, and 0.7 times otherwise.
    pub fn spike(capacity: f64, cpus: usize, load: f64, spike: Range<f64>, seconds: f64) -> Self {
        Self {
            seconds,
            capacity,
            cpus,
            demand: Box::new(move |now| at_load(if spike.contains(&now) { load } else { 0.7 })),
            cost_factor: Box::new(|_| 1.0),
            uneven: false,
            stalled: Box::new(|_| false),
            round_trip: 0.001,
            deadline: 0.9,
            retries: 0,
            flood: (Box::new(|_| 0.0), Tier::P3),
            backlog: (capacity as usize).max(4096),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Request {
    id: u32,
    tier: Tier,
    began: u64,
    transmissions: u8,
    retries_left: u8,
    is_real: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Tick,
    Slice,
    Syn(Request),
    Ack(Request),
    Done(Request),
    /// A client has given up.
    Failed(Request),
}

/// What became of the requests of one tier that began in one second.
#[derive(Clone, Default)]
pub struct Tally {
    pub offered: u64,
    pub served: u64,
    pub refused: u64,
    /// SYNs, and how many of them got in: first ones, then retransmissions.
    pub syns: [[u64; 2]; 2],
    /// For P0 only.
    pub latencies: Vec<f32>,
}

pub struct Outcome {
    pub by_second: Vec<[Tally; 4]>,
    pub p0_overload_ticks: u32,
}

impl Outcome {
    pub fn sum(
        &self,
        seconds: Range<usize>,
        tiers: Range<usize>,
        count: impl Fn(&Tally) -> u64,
    ) -> f64 {
        self.by_second[seconds]
            .iter()
            .flat_map(|second| &second[tiers.clone()])
            .map(count)
            .sum::<u64>() as f64
    }

    pub fn served(&self, seconds: Range<usize>, tier: usize) -> f64 {
        self.sum(seconds.clone(), tier..tier + 1, |tally| tally.served)
            / self.sum(seconds, tier..tier + 1, |tally| tally.offered)
    }

    pub fn goodput(&self, seconds: Range<usize>) -> f64 {
        self.sum(seconds.clone(), 0..4, |tally| tally.served) / seconds.len() as f64
    }

    pub fn refused(&self, seconds: Range<usize>) -> f64 {
        self.sum(seconds, 0..4, |tally| tally.refused)
    }

    pub fn p0_p99(&self, seconds: Range<usize>) -> f64 {
        let mut all: Vec<_> =
            self.by_second[seconds].iter().flat_map(|second| second[0].latencies.clone()).collect();
        all.sort_by(f32::total_cmp);
        all[all.len() * 99 / 100].into()
    }
}

struct Host<'a> {
    scenario: &'a Scenario,
    random: fastrand::Rng,
    now: u64,
    events: BinaryHeap<Reverse<(u64, Event)>>,
    next_id: u32,
    frames: [Vec<u8>; 4],
    maps: NativeMaps,
    service: Service,
    counted: ServiceCounters,
    traffic: Traffic,
    meter: QueueMeter,
    controller: Controller,
    queue: VecDeque<Request>,
    busy: usize,
    outcome: Outcome,
}

fn nanos(seconds: f64) -> u64 {
    (seconds * 1e9) as u64
}

pub fn run(scenario: &Scenario, seed: u64) -> Outcome {
    let mut config = Source::default().parse(CONFIG).expect("valid");
    let compiled = compile(&config, &Ids::default().carried_to(&config)).expect("valid");
    let mut host = Host {
        scenario,
        random: fastrand::Rng::with_seed(seed),
        now: 0,
        events: [Reverse((0, Event::Tick)), Reverse((0, Event::Slice))].into(),
        next_id: 0,
        frames: Tier::ALL.map(|tier| Frame::syn(false, 8080).marked(tier).bytes()),
        maps: NativeMaps::new(compiled),
        service: config.services.remove(0),
        counted: ServiceCounters::default(),
        traffic: Traffic::default(),
        meter: QueueMeter::default(),
        controller: Controller::new(Duration::from_secs_f64(CLOCK_STEP)),
        queue: VecDeque::new(),
        busy: 0,
        outcome: Outcome {
            by_second: vec![Default::default(); (scenario.seconds + 60.0) as usize],
            p0_overload_ticks: 0,
        },
    };
    while let Some(Reverse((now, event))) = host.events.pop() {
        host.now = now;
        host.maps.set_time(now - now % nanos(CLOCK_STEP));
        host.handle(event);
        host.start_work();
    }
    host.outcome
}

impl Host<'_> {
    fn seconds(&self) -> f64 {
        self.now as f64 / 1e9
    }

    fn after(&mut self, seconds: f64, event: Event) {
        self.events.push(Reverse((self.now + nanos(seconds), event)));
    }

    fn tally(&mut self, request: &Request) -> &mut Tally {
        &mut self.outcome.by_second[(request.began / 1_000_000_000) as usize][request.tier.index()]
    }

    fn begin(&mut self, delay: f64, tier: Tier, retries_left: u8, is_real: bool) {
        self.next_id += 1;
        let request = Request {
            id: self.next_id,
            tier,
            began: self.now + nanos(delay),
            transmissions: 0,
            retries_left,
            is_real,
        };
        self.tally(&request).offered += u64::from(is_real);
        self.after(delay, Event::Syn(request));
    }

    fn handle(&mut self, event: Event) {
        let scenario = self.scenario;
        match event {
            Event::Tick => self.tick(),
            Event::Slice if self.seconds() < scenario.seconds => {
                let real = Tier::ALL
                    .into_iter()
                    .zip((scenario.demand)(self.seconds()))
                    .map(|(tier, load)| (tier, load, true));
                for (tier, load, is_real) in
                    real.chain([(scenario.flood.1, scenario.flood.0(self.seconds()), false)])
                {
                    let mut at = 0.0;
                    while {
                        at -= (1.0 - self.random.f64()).ln() / (load * scenario.capacity);
                        at < SLICE
                    } {
                        self.begin(at, tier, scenario.retries, is_real);
                    }
                }
                self.after(SLICE, Event::Slice);
            }
            Event::Slice => {}
            Event::Syn(request) => self.syn(request),
            Event::Ack(request) => {
                self.send(&request, ACK);
                if self.queue.len() < scenario.backlog {
                    self.queue.push_back(request)
                } else {
                    self.give_up(request)
                }
            }
            Event::Done(request) => {
                self.busy -= 1;
                let latency = (self.now - request.began) as f64 / 1e9;
                if latency > scenario.deadline {
                    return self.give_up(request);
                }
                let tally = self.tally(&request);
                tally.served += 1;
                tally.latencies.extend((request.tier == Tier::P0).then_some(latency as f32));
            }
            Event::Failed(request) if self.seconds() < scenario.seconds => {
                self.begin(0.0, request.tier, request.retries_left - 1, true)
            }
            Event::Failed(_) => {}
        }
    }

    /// Passes a segment of this request's connection through the real verdict logic.
    fn send(&mut self, request: &Request, flags: u8) -> bool {
        let frame = &mut self.frames[request.tier.index()];
        let seq = request.id.wrapping_mul(0x2545_f491).wrapping_add((flags == ACK).into());
        frame[34..36].copy_from_slice(&(request.id as u16).to_be_bytes());
        frame[38..42].copy_from_slice(&seq.to_be_bytes());
        frame[47] = flags;
        decide(&frame[..], &self.maps).verdict == Verdict::Pass
    }

    fn syn(&mut self, mut request: Request) {
        let is_admitted = self.send(&request, SYN);
        if !request.is_real {
            return;
        }
        let tally = self.tally(&request);
        tally.refused += u64::from(!is_admitted);
        let syns = &mut tally.syns[usize::from(request.transmissions > 0)];
        *syns = [syns[0] + 1, syns[1] + u64::from(is_admitted)];
        let backoff = f64::from(1 << request.transmissions);
        request.transmissions += 1;
        if is_admitted && self.queue.len() < self.scenario.backlog {
            self.after(self.scenario.round_trip, Event::Ack(request));
        } else if 2.0 * backoff - 1.0 < self.scenario.deadline {
            self.after(backoff, Event::Syn(request));
        } else {
            self.give_up(request);
        }
    }

    fn give_up(&mut self, request: Request) {
        if request.retries_left > 0 {
            let at = (request.began + nanos(self.scenario.deadline)).max(self.now);
            self.events.push(Reverse((at, Event::Failed(request))));
        }
    }

    /// The server works on a request even if its client has left, which is what makes overload collapse it.
    fn start_work(&mut self) {
        let scenario = self.scenario;
        while self.busy < scenario.cpus
            && !self.queue.is_empty()
            && !(scenario.stalled)(self.seconds())
        {
            let mean =
                scenario.cpus as f64 / scenario.capacity * (scenario.cost_factor)(self.seconds());
            let weight = if !scenario.uneven {
                1.0
            } else if self.random.u8(..10) == 0 {
                10.0 / 1.9
            } else {
                1.0 / 1.9
            };
            let request = self.queue.pop_front().expect("not empty");
            self.busy += 1;
            self.after(mean * weight, Event::Done(request));
        }
    }

    fn tick(&mut self) {
        let (now, id) = (Duration::from_nanos(self.now), ServiceId::from_bits(0));
        let counters = self.maps.counters(id);
        let growth = zip_words(
            counters,
            &std::mem::replace(&mut self.counted, counters),
            u64::saturating_sub,
        );
        self.traffic.observe(TICK, &growth, self.meter.is_overflowing());
        self.meter.note_arrivals(now, &self.traffic);
        self.meter.observe(
            now,
            Ok(vec![Door {
                tcp: true,
                queued: self.queue.len() as u32,
                room: self.scenario.backlog as u32,
            }]),
        );
        let queue = self.meter.reading().expect("just observed");
        let readings = [Reading {
            value: Ok(queue.wait.as_secs_f64()),
            evidence: Evidence::Wait(queue.backlog),
        }];
        let sample = Sample {
            traffic: &self.traffic,
            readings: &readings,
            enforced: true,
            eviction: Terms::NONE,
        };
        let decision = self.controller.step(now, &self.service, &sample);
        self.maps.set_gate(id, decision.keep, decision.meter);
        self.outcome.p0_overload_ticks += u32::from(decision.p0_overload);
        if self.seconds() < self.scenario.seconds {
            self.after(TICK.as_secs_f64(), Event::Tick);
        }
    }
}
