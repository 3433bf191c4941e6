//! A workload on virtual time. Clients, network and server are modelled. shedder is the shipped code:
//! it judges and times the packets, and its engine sees what the daemon would show it.

mod clients;
mod connection;
mod daemon;
mod kernel;
mod server;

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
};

use connection::Connection;
use daemon::Daemon;

use crate::workload::{
    Fate, Kind, Listeners, Outcome, Request, Seconds, Workload,
    ideal::Ideal,
    workers::{Scheduler, Workers, nanos},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protection {
    None,
    Shedder,
    /// Likewise, and the log has every tick.
    TracedShedder,
    Ideal,
}

/// One try at a request, on one connection.
#[derive(Clone, Copy)]
struct Attempt {
    /// Indices of its fate and its connection.
    fate: usize,
    connection: usize,
    gives_up_at: Seconds,
    earlier_tries: u8,
    /// How often the SYN, or else the request, has been sent.
    transmissions: u8,
    /// Whether its connection came from a pool.
    is_reusing: bool,
    /// Whether its client has stopped waiting, for whatever reason.
    is_over: bool,
}

/// Each but a tick has the index of an attempt.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Tick,
    Resume,
    /// Of this member of the crowd.
    NextRequest(usize),
    Syn(usize),
    Ack(usize),
    Ask(usize),
    Read(usize),
    Answer(usize),
    /// With how many parts of the answer have gone before.
    Stream(usize, u32),
    Pong(usize),
    Deadline(usize),
}

struct Simulation<'a> {
    workload: &'a Workload,
    now: Seconds,
    events: BinaryHeap<Reverse<(u64, Event)>>,
    attempts: Vec<Attempt>,
    connections: Vec<Connection>,
    /// For each fate, whether its client is still trying.
    is_open: Vec<bool>,
    /// How many of those are of ordinary requests.
    awaited: usize,
    /// For each tier, its idle connections.
    pools: [Vec<usize>; 4],
    /// For each tier, the requests that have left the client, and those that wait in it.
    under_way: [usize; 4],
    unsent: [VecDeque<usize>; 4],
    /// How many requests each member of the crowd has made.
    asked_by_crowd: Vec<u32>,
    /// The connections in each accept queue.
    listeners: Vec<VecDeque<usize>>,
    workers: Box<dyn Scheduler + 'a>,
    daemon: Option<Daemon>,
    outcome: Outcome,
}

pub fn simulate(workload: &Workload, protection: Protection) -> Outcome {
    simulate_only(workload, protection, workload.requests())
}

/// Likewise with these requests, in order of time.
pub fn simulate_only(
    workload: &Workload,
    protection: Protection,
    requests: Vec<Request>,
) -> Outcome {
    let listeners = match workload.network.listeners {
        Listeners::One => 1,
        Listeners::OneStuck(count, _) => count,
        Listeners::PortByTier => 4,
    };
    let is_traced = protection == Protection::TracedShedder;
    let has_shedder = is_traced || protection == Protection::Shedder;
    let simulation = Simulation {
        workload,
        now: 0.0,
        events: BinaryHeap::new(),
        attempts: Vec::new(),
        connections: Vec::new(),
        is_open: Vec::new(),
        awaited: 0,
        pools: Default::default(),
        under_way: [0; 4],
        unsent: Default::default(),
        asked_by_crowd: vec![1; workload.crowd.as_ref().map_or(0, |crowd| crowd.size)],
        listeners: vec![VecDeque::new(); listeners],
        workers: match protection {
            Protection::Ideal => Box::new(Ideal::new(workload)),
            _ => Box::new(Workers::new(workload)),
        },
        daemon: has_shedder.then(|| Daemon::new(workload, is_traced)),
        outcome: Outcome::default(),
    };
    simulation.run(requests)
}

impl Simulation<'_> {
    fn run(mut self, requests: Vec<Request>) -> Outcome {
        if let Some(daemon) = &self.daemon {
            self.at(daemon.next_tick, Event::Tick);
        }
        for (pause, _) in self.workload.speed.spans().filter(|(_, speed)| *speed == 0.0) {
            self.at(pause.end, Event::Resume);
        }
        let mut requests = requests.into_iter().peekable();
        loop {
            let arrival = requests.peek().map_or(Seconds::INFINITY, |request| request.at);
            let event = self.events.peek().map_or(Seconds::INFINITY, |it| it.0.0 as f64 / 1e9);
            let next = arrival.min(event).min(self.workers.next_change());
            if next >= self.workload.end && self.awaited == 0 {
                return self.finish();
            }
            self.now = self.now.max(next);
            self.run_server();
            if let Some(request) = requests.next_if(|_| next == arrival) {
                self.begin(request);
            } else if next == event
                && let Some(Reverse((_, event))) = self.events.pop()
            {
                self.handle(event);
            }
            self.run_server();
            self.heed_alarm();
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Tick => self.tick(),
            Event::Resume => {}
            Event::NextRequest(member) => self.ask_again(member),
            Event::Syn(id) => self.send_syn(id),
            Event::Ack(id) => self.complete_handshake(id),
            Event::Ask(id) => self.send_request(id),
            Event::Read(id) => self.read(id),
            Event::Answer(id) => self.answer(id),
            Event::Stream(id, parts) => self.stream(id, parts),
            Event::Pong(id) => self.send_pong(id),
            Event::Deadline(id) => self.give_up(id),
        }
    }

    fn at(&mut self, time: Seconds, event: Event) {
        self.events.push(Reverse((nanos(time), event)));
    }

    fn request(&self, attempt: usize) -> Request {
        self.outcome.fates[self.attempts[attempt].fate].request
    }

    fn connection(&mut self, attempt: usize) -> &mut Connection {
        &mut self.connections[self.attempts[attempt].connection]
    }

    /// How long a request has been held up so far, if its work is not done.
    fn delay(&self, request: &Request) -> Seconds {
        self.now - self.workload.speed.reaches(request.at, request.work)
    }

    fn finish(mut self) -> Outcome {
        self.now = self.now.max(self.workload.end);
        let fates = std::mem::take(&mut self.outcome.fates).into_iter().zip(&self.is_open);
        let ended =
            fates.filter(|(it, is_open)| !**is_open || !matches!(it.request.kind, Kind::Crowd(_)));
        let fates = ended
            .map(|(it, _)| Fate { queued_for: it.queued_for.min(self.delay(&it.request)), ..it });
        Outcome { fates: fates.collect(), ..self.outcome }
    }
}
