//! A host on virtual time: clients, a network and listeners around a [`Server`], behind a [`Guard`].

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    time::Duration,
};

use shedder::engine::{
    Observation, TICK,
    observation::{
        ConnectionState, CpuTotals, Endpoint, Exchange, Phase, Place, Resources, Stalls, Summed,
    },
    request::RequestKind,
};
use shedder_common::packet::{ACK, SYN};

use crate::{
    guard::{Guard, PORT},
    outcome::{Outcome, Tally},
    scenario::{Queue, Scenario},
    server::{Server, nanos},
    timing::Timing,
};

/// Rates are taken as constant for this long.
const SLICE: f64 = 0.005;
const INSTANT: f64 = 0.0003;
const TICKS_PER_CPU_READING: u64 = 5;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Work,
    LongPoll,
    Instant,
    Flood,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Connecting,
    Unaccepted,
    Unread,
    Read,
    Answered,
}

/// A request. If it opens a connection, that has the same number.
#[derive(Clone, Copy)]
struct Request {
    kind: Kind,
    tier: usize,
    began: f64,
    asked_at: f64,
    stage: Stage,
    transmissions: u8,
    retries_left: u8,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Tick(u64),
    Slice,
    Freeze(bool),
    Begin(usize),
    Syn(usize),
    Ack(usize),
    Answer(usize),
    Deadline(usize),
}

struct Host<'a> {
    scenario: &'a Scenario,
    /// Arrivals have their own numbers, so that they are the same with shedder and without.
    random: [fastrand::Rng; 2],
    now: f64,
    events: BinaryHeap<Reverse<(u64, Event)>>,
    requests: Vec<Request>,
    listeners: Vec<VecDeque<usize>>,
    /// For each tier, the kept-alive connections that are free.
    pools: [usize; 4],
    server: Server<'a>,
    guard: Option<Guard>,
    timing: Timing,
    outcome: Outcome,
}

pub fn run(scenario: &Scenario, seed: u64) -> Outcome {
    let by_second = vec![Default::default(); scenario.seconds as usize + 2];
    let mut host = Host {
        scenario,
        random: [seed, !seed].map(fastrand::Rng::with_seed),
        now: 0.0,
        events: [Reverse((0, Event::Slice))].into(),
        requests: Vec::new(),
        listeners: vec![VecDeque::new(); scenario.listeners.0],
        pools: [0; 4],
        server: Server::new(scenario),
        guard: scenario.settings.map(Guard::new),
        timing: Timing::default(),
        outcome: Outcome { by_second, ..Outcome::default() },
    };
    // Ticks fall anywhere in a spike's start.
    let phase = fastrand::Rng::with_seed(seed).f64() * TICK.as_secs_f64();
    host.after(scenario.daemon_starts + phase, Event::Tick(0));
    for stall in &scenario.stalls {
        host.after(stall.start, Event::Freeze(true));
        host.after(stall.end, Event::Freeze(false));
    }
    while let Some(&Reverse((at, event))) = host.events.peek() {
        let (finish, at) = (host.server.next_finish(), at as f64 / 1e9);
        let finish = finish.filter(|finish| *finish < at);
        host.now = host.now.max(finish.unwrap_or(at));
        host.server.advance_to(host.now);
        if finish.is_some() {
            let request = host.server.finish();
            host.answer(request);
        } else {
            host.events.pop();
            host.handle(event);
        }
        host.accept_and_start_work();
    }
    host.outcome
}

impl Host<'_> {
    fn after(&mut self, seconds: f64, event: Event) {
        self.events.push(Reverse((nanos(self.now + seconds), event)));
    }

    /// Only work is tallied.
    fn tally(&mut self, id: usize, count: impl FnOnce(&mut Tally)) {
        let Request { kind, tier, began, .. } = self.requests[id];
        if kind == Kind::Work {
            count(&mut self.outcome.by_second[began as usize][tier]);
        }
    }

    fn create(&mut self, delay: f64, kind: Kind, tier: usize, retries_left: u8) {
        let (began, stage) = (self.now + delay, Stage::Connecting);
        self.after(delay, Event::Begin(self.requests.len()));
        let request =
            Request { kind, tier, began, asked_at: began, stage, transmissions: 0, retries_left };
        self.requests.push(request);
    }

    fn handle(&mut self, event: Event) {
        let (scenario, is_running) = (self.scenario, self.now < self.scenario.seconds);
        match event {
            Event::Tick(number) if is_running => self.tick(number),
            Event::Slice if is_running => self.draw_arrivals(),
            Event::Tick(_) | Event::Slice => {}
            Event::Freeze(is_frozen) => self.server.is_frozen = is_frozen,
            Event::Begin(id) => self.begin(id),
            Event::Syn(id) => self.syn(id),
            Event::Ack(id) => {
                self.passes(id, ACK);
                if self.listener(id).len() < scenario.backlog {
                    self.listener(id).push_back(id);
                    self.ask(id, Stage::Unaccepted);
                }
            }
            Event::Answer(id) => self.answer(id),
            Event::Deadline(id) => {
                let Request { kind, tier, stage, retries_left, .. } = self.requests[id];
                if stage != Stage::Answered {
                    self.timing.tell(id, self.now, RequestKind::GaveUp);
                    if scenario.queue == Queue::BehindProxy && stage == Stage::Read {
                        self.timing.tell(id, self.now, RequestKind::Closed);
                    }
                }
                if stage != Stage::Answered && retries_left > 0 && is_running {
                    self.create(0.0, kind, tier, retries_left - 1);
                }
            }
        }
    }

    fn draw_arrivals(&mut self) {
        let Scenario { demand, long_polls, flood, instant, capacity, retries, .. } = self.scenario;
        let work =
            demand(self.now).into_iter().enumerate().map(|(tier, it)| (Kind::Work, tier, it));
        let instant = work.clone().map(|(_, tier, load)| (Kind::Instant, tier, load * instant));
        let others = [
            (Kind::LongPoll, 2, long_polls.0(self.now)),
            (Kind::Flood, flood.1, flood.0(self.now)),
        ];
        for (kind, tier, load) in work.chain(instant).chain(others).filter(|(.., load)| *load > 0.0)
        {
            let mut at = 0.0;
            while {
                at -= (1.0 - self.random[0].f64()).ln() / (load * capacity);
                at < SLICE
            } {
                self.create(at, kind, tier, *retries);
            }
        }
        self.after(SLICE, Event::Slice);
    }

    fn begin(&mut self, id: usize) {
        let Request { kind, tier, .. } = self.requests[id];
        self.tally(id, |tally| tally.offered += 1);
        if kind == Kind::Work {
            self.after(self.scenario.deadline, Event::Deadline(id));
        }
        if kind == Kind::Work && self.pools[tier] > 0 {
            self.pools[tier] -= 1;
            self.ask(id, Stage::Unread);
            self.hand_over(id);
        } else {
            self.syn(id);
        }
    }

    fn listener(&mut self, id: usize) -> &mut VecDeque<usize> {
        let hash = (id as u32).wrapping_mul(0x9e37_79b1) >> 16;
        &mut self.listeners[hash as usize % self.scenario.listeners.0]
    }

    fn passes(&mut self, id: usize, flags: u8) -> bool {
        let (now, tier) = (self.now, self.requests[id].tier);
        self.guard.as_mut().is_none_or(|guard| guard.passes(now, id, tier, flags))
    }

    fn syn(&mut self, id: usize) {
        let (is_admitted, request) = (self.passes(id, SYN), self.requests[id]);
        if request.kind == Kind::Flood {
            return;
        }
        self.tally(id, |tally| {
            tally.refused += u64::from(!is_admitted);
            let syns = &mut tally.syns[usize::from(request.transmissions > 0)];
            *syns = [syns[0] + 1, syns[1] + u64::from(is_admitted)];
        });
        self.requests[id].transmissions += 1;
        let backoff = f64::from(1 << request.transmissions);
        if is_admitted && self.listener(id).len() < self.scenario.backlog {
            self.after(self.scenario.round_trip, Event::Ack(id));
        } else if 2.0 * backoff - 1.0 < self.scenario.deadline {
            self.after(backoff, Event::Syn(id));
        }
    }

    fn ask(&mut self, id: usize, stage: Stage) {
        (self.requests[id].stage, self.requests[id].asked_at) = (stage, self.now);
        if self.guard.is_some() && self.now >= self.scenario.daemon_starts {
            self.timing.ask(id, self.now, self.requests[id].tier, stage == Stage::Unaccepted);
        }
    }

    /// Gives the server a request on a connection that it has accepted.
    fn hand_over(&mut self, id: usize) {
        let request = &mut self.requests[id];
        let is_read = request.kind != Kind::Work || self.scenario.queue >= Queue::Inside;
        request.stage = if is_read { Stage::Read } else { Stage::Unread };
        match request.kind {
            Kind::LongPoll => return self.after(self.scenario.long_polls.1, Event::Answer(id)),
            Kind::Instant => return self.after(INSTANT, Event::Answer(id)),
            Kind::Work | Kind::Flood => {}
        }
        self.server.add(id, self.scenario.draw_cost(&mut self.random[1], self.now, request.tier));
    }

    fn accept_and_start_work(&mut self) {
        loop {
            while let Some(id) = self.server.start_one() {
                self.requests[id].stage = Stage::Read;
            }
            let may_accept = match self.scenario.queue {
                Queue::Kernel => self.server.is_idle(),
                _ => !self.server.is_frozen,
            };
            let working =
                self.listeners.iter_mut().skip((self.now >= self.scenario.listeners.1).into());
            let oldest = working.filter(|it| may_accept && !it.is_empty()).min_by_key(|it| it[0]);
            let Some(id) = oldest.and_then(VecDeque::pop_front) else { return };
            self.hand_over(id);
        }
    }

    fn answer(&mut self, id: usize) {
        let Request { kind, tier, began, .. } = self.requests[id];
        self.requests[id].stage = Stage::Answered;
        self.timing.tell(id, self.now, RequestKind::Answered);
        let latency = self.now - began;
        if latency <= self.scenario.deadline {
            self.pools[tier] += usize::from(self.scenario.kept_alive && kind == Kind::Work);
            self.tally(id, |tally| {
                tally.served += 1;
                tally.latencies.extend((tier == 0).then_some(latency as f32));
            });
        }
    }

    fn resources(&self) -> Resources {
        let Scenario { workers, uses_cpu, .. } = *self.scenario;
        let busy = if uses_cpu { self.server.busy_seconds } else { 0.0 };
        let idle = self.now * workers as f64 - busy;
        let summed = Summed { cpus: workers, ..Summed::default() };
        Resources {
            read_at: Duration::from_secs_f64(self.now),
            cpu: Some(Ok(CpuTotals { tasks: busy, busy, idle, own: busy, quota: 0.0, summed })),
            memory_stall: Some(Ok(Stalls::default())),
            ..Resources::default()
        }
    }

    fn tick(&mut self, number: u64) {
        let room = self.scenario.backlog as u32;
        let endpoint = |(queue, id): (&VecDeque<_>, u32)| Endpoint {
            id,
            place: Place::Port(PORT),
            tcp: true,
            queued: queue.len() as u32,
            room,
        };
        let seen = Observation {
            endpoints: Some(Ok(self.listeners.iter().zip(1..).map(endpoint).collect())),
            resources: number.is_multiple_of(TICKS_PER_CPU_READING).then(|| self.resources()),
            requests: Some(match self.scenario.is_timed {
                true => Ok(self.timing.take(self.now)),
                false => Err("it cannot attach".into()),
            }),
            evictable: Some(self.scenario.evictable),
            ..Observation::default()
        };
        let Some(guard) = &mut self.guard else { return };
        let next = guard.tick(
            self.now,
            seen,
            |id| socket_of(&self.requests[id], self.now),
            &mut self.outcome,
        );
        self.after(next.as_secs_f64(), Event::Tick(number + 1));
    }
}

/// What the kernel would say of the connection that a request opened.
fn socket_of(request: &Request, now: f64) -> Option<ConnectionState> {
    const BYTES: u32 = 100;
    let phase = match request.stage {
        Stage::Connecting | Stage::Answered => return None,
        Stage::Unaccepted => Phase::Unaccepted,
        Stage::Unread | Stage::Read => Phase::Open,
    };
    let exchange = Exchange {
        since_data_received: Duration::from_secs_f64(now - request.asked_at),
        bytes_received: BYTES.into(),
        data_segments_in: 1,
        ..Exchange::default()
    };
    let bytes_unread = if request.stage < Stage::Read { BYTES } else { 0 };
    Some(ConnectionState { phase, bytes_unread, exchange })
}
