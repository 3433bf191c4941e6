//! From an observation, through the estimators, to a reading of each of a service's signals.

use std::{collections::BTreeMap, time::Duration};

use super::{
    Blindness, Event, Known, Observation, Unknown, Warning,
    blind::Sight,
    estimators::{
        CpuMeter, Listeners, Probed, QueueMeter, RequestBook, Stage, StallMeter, Traffic, Turns,
    },
    observation::{Census, Connection, Endpoint, Place, Resources},
    reading::{Backlog, Evidence, Progress, Reading},
    tuning::{OBSERVATION_LIFETIME, RUN_QUEUE_WEIGHT},
};
use crate::config::{Service, Signal, SignalKind};

#[derive(Default)]
pub struct Signals {
    pub traffic: Traffic,
    pub requests: RequestBook,
    pub turns: Turns,
    listeners: Listeners,
    stuck: Vec<Endpoint>,
    sight: Sight,
    queue: QueueMeter,
    probed: Probed,
    cpu: CpuMeter,
    memory_stall: StallMeter,
    cpu_stall: StallMeter,
    io_stall: StallMeter,
    census: Census,
    /// Each reported value and when it expires.
    reports: BTreeMap<String, (Known<f64>, Duration)>,
    readings: Vec<Reading>,
    observed_at: Option<Duration>,
    is_held: bool,
}

fn fault(reading: &Reading) -> Option<&std::sync::Arc<str>> {
    reading.value.as_ref().err()?.fault()
}

impl Signals {
    pub fn new(service: &Service) -> Self {
        let mut signals = Self::default();
        signals.reconfigure(service);
        signals
    }

    pub fn reconfigure(&mut self, service: &Service) {
        let carried = |signal: &Signal| {
            let earlier = self.readings.iter().find(|reading| reading.signal.kind == signal.kind);
            let value = earlier.map_or(Err(Unknown::Pending), |reading| reading.value.clone());
            Reading { signal: signal.clone(), value, evidence: Evidence::Level }
        };
        self.readings = service.signals.iter().map(carried).collect();
    }

    pub fn report(&mut self, name: &str, value: Known<f64>, expires: Duration) {
        self.reports.insert(name.into(), (value, expires));
    }

    pub fn readings(&self) -> &[Reading] {
        &self.readings
    }

    pub fn are_fresh(&self, now: Duration) -> bool {
        let age = |at| now.saturating_sub(at).as_secs_f64();
        self.observed_at.is_some_and(|at| age(at) < OBSERVATION_LIFETIME)
    }

    pub fn probes(&self, now: Duration) -> Vec<Connection> {
        self.probed.due(now)
    }

    /// Reads every signal anew, and returns the news of their health. `is_held` says that the
    /// law is engaged.
    pub fn observe(
        &mut self,
        now: Duration,
        observation: &Observation,
        is_held: bool,
    ) -> Vec<Event> {
        (self.observed_at, self.is_held) = (Some(now), is_held);
        self.requests.observe(now, &observation.requests, is_held);
        self.estimate(now, observation);
        let (mut events, were_all_unknown) = (Vec::new(), self.are_all_unknown());
        let mut readings = std::mem::take(&mut self.readings);
        for reading in &mut readings {
            let was_faulty = fault(reading).is_some();
            (reading.value, reading.evidence) = match self.read(now, &reading.signal) {
                Ok((value, evidence)) => (Ok(value), evidence),
                Err(why) => (Err(why), Evidence::Level),
            };
            let kind = || reading.signal.kind.clone();
            events.extend(match (was_faulty, fault(reading)) {
                (false, Some(why)) => Some(Event::SignalLost(kind(), why.clone())),
                (true, None) => Some(Event::SignalBack(kind())),
                _ => None,
            });
        }
        self.readings = readings;
        if self.are_all_unknown() && !were_all_unknown {
            events.push(Event::Warning(Warning::AllUnknown));
        }
        events
    }

    fn are_all_unknown(&self) -> bool {
        self.readings.iter().all(|reading| fault(reading).is_some())
    }

    pub fn warnings(&self) -> Vec<Warning> {
        let unknown = |reading: &Reading| {
            Some(Warning::SignalUnknown(reading.signal.kind.clone(), fault(reading)?.clone()))
        };
        let all = self.are_all_unknown().then_some(Warning::AllUnknown);
        self.readings.iter().filter_map(unknown).chain(all).collect()
    }

    pub fn stuck_listeners(&self, service: &Service) -> impl Iterator<Item = Warning> {
        let shared =
            self.stuck.iter().map(|it| Warning::Stuck(it.place.name(service), Some(it.id)));
        let ports = self.requests.stuck_ports().map(|port| Place::Port(port).name(service));
        shared.chain(ports.map(|name| Warning::Stuck(name, None)))
    }

    pub fn blindness(&self, service: &Service) -> Option<Blindness> {
        self.sight.blindness(service, &self.readings, &self.requests)
    }

    /// The endpoints that are not stuck.
    fn working(&mut self, now: Duration, endpoints: &Known<Vec<Endpoint>>) -> Known<Vec<Endpoint>> {
        let (mut working, stuck) = self.listeners.sort(now, endpoints.as_deref().unwrap_or(&[]));
        self.stuck = stuck;
        for port in self.requests.stuck_ports() {
            working.retain(|endpoint| !endpoint.tcp || endpoint.place != Place::Port(port));
        }
        endpoints.as_ref().map(|_| working).map_err(Clone::clone)
    }

    fn estimate(&mut self, now: Duration, observation: &Observation) {
        let endpoints = observation.endpoints.as_ref().map(|all| self.working(now, all));
        let listed = endpoints.as_ref().and_then(|it| it.as_deref().ok()).unwrap_or(&[]);
        let is_overflowing = self.queue.is_overflowing(listed);
        let timed = self.turns.account(now, observation.turns, self.requests.timed());
        self.traffic.observe(now, &observation.counters, timed, is_overflowing);
        self.sight.observe(&self.traffic, observation.proxy_connections);
        self.queue.note_arrivals(now, &self.traffic);
        if let Some(endpoints) = &endpoints {
            self.queue.observe(now, endpoints);
        }
        if let Some(Resources { read_at, cpu, memory_stall, cpu_stall, io_stall }) =
            &observation.resources
        {
            self.cpu.observe(*read_at, cpu);
            self.memory_stall.observe(*read_at, memory_stall);
            self.cpu_stall.observe(*read_at, cpu_stall);
            self.io_stall.observe(*read_at, io_stall);
        }
        if let Some(census) = &observation.census {
            self.take_census(census.clone());
        }
        if self.queue.reading().is_ok() {
            self.probed.add_new(&observation.handshakes, self.traffic.work.connected);
            self.probed.update(now, &observation.probed);
        } else {
            self.probed = Probed::default();
        }
    }

    fn take_census(&mut self, mut census: Census) {
        if let (Some(Ok(new)), Some(Ok(old))) =
            (&mut census.runnable_per_cpu, &self.census.runnable_per_cpu)
        {
            *new = old + RUN_QUEUE_WEIGHT * (*new - old);
        }
        self.census = census;
    }

    /// Clients that give up before they are even accepted show a stall, and no collapse.
    fn line(&self) -> Known<(f64, Backlog, Progress)> {
        let (slowdown, line, mut progress) = self.requests.slowdown()?;
        if self.queue.reading().is_ok_and(|it| 2.0 * it.wait.as_secs_f64() > progress.wait) {
            progress.abandoned = 0.0;
        }
        Ok((slowdown, line, progress))
    }

    fn read(&self, now: Duration, signal: &Signal) -> Known<(f64, Evidence)> {
        let resource = |value, mut exhausted: bool| {
            let (unanswered, wait) = if self.requests.sees_requests() {
                exhausted &= self.is_held || self.requests.is_slowed();
                self.requests.unanswered(self.is_held)
            } else {
                let (unanswered, wait) = self.probed.waiting(now, Stage::Unanswered);
                (unanswered, wait.as_secs_f64())
            };
            (value, Evidence::Resource { exhausted, unanswered, wait })
        };
        let level = |value| (value, Evidence::Level);
        let counted = |count: &Option<Known<f64>>| count.clone().unwrap_or(Err(Unknown::Pending));
        Ok(match &signal.kind {
            SignalKind::Queue => self.probed.add_unread(now, self.queue.reading()?),
            SignalKind::QueueDepth => {
                let queue = self.queue.reading()?;
                (queue.depth, Evidence::Depth(queue.backlog, queue.wait.as_secs_f64()))
            }
            SignalKind::Slowdown => {
                let (slowdown, line, progress) = self.line()?;
                (slowdown, Evidence::Line(line, progress))
            }
            SignalKind::Latency { percentile } => {
                let (_, line, progress) = self.line()?;
                (self.requests.latency(*percentile), Evidence::Latency(line, progress))
            }
            SignalKind::Cpu => {
                resource(self.cpu.share()?, self.cpu.is_exhausted_by_service(signal.limit))
            }
            SignalKind::MemoryStall => {
                self.memory_stall.share().map(|share| resource(share, share >= signal.limit))?
            }
            // Host-wide, one throttled cgroup reads as a stall although the CPUs are idle.
            SignalKind::CpuStall if self.cpu_stall.is_host_wide() => {
                level(self.cpu_stall.share()?.min(self.cpu.share()?))
            }
            SignalKind::CpuStall => level(self.cpu_stall.share()?),
            SignalKind::IoStall => level(self.io_stall.share()?),
            SignalKind::InFlight => level(counted(&self.census.connections)?),
            SignalKind::RunQueue => level(counted(&self.census.runnable_per_cpu)?),
            SignalKind::Threads => level(counted(&self.census.threads)?),
            SignalKind::App(name) => match self.reports.get(name) {
                Some((value, expires)) if now < *expires => level(value.clone()?),
                Some(_) => Err("the last report has expired")?,
                None => Err("nothing has been reported with `shedder report`")?,
            },
        })
    }
}
