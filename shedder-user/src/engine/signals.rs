//! From an observation, through the measurements, to a reading of each of a service's signals.

use std::{collections::BTreeMap, time::Duration};

use super::{
    Blindness, Event, Known, Observation, Unknown, Warning,
    coverage::Coverage,
    measure::{
        Backlog, Context, CpuMeter, Demand, InFlight, Listeners, Probed, QueueMeter, Stage,
        StallMeter, Turns, Utilisation,
    },
    observation::{Census, Connection, Endpoint, Place, Resources},
    reading::Reading,
    tuning::{
        BASELINE_WINDOW, BEATEN, HORIZON, LONGEST_AVERAGE, PerSecond, RATE_SAMPLE, Seconds, TICK,
    },
};
use crate::config::{Service, Signal, SignalKind};

/// After this long with no observation, the law's decision is void.
const OBSERVATION_LIFETIME: Seconds = 1.0;

#[derive(Default)]
pub struct Signals {
    pub demand: Demand,
    /// What waits to be accepted or read.
    pub unread: Backlog,
    /// The share of the requests waiting in the server that it has yet to read.
    pub unread_share: f64,
    /// The first requests that wait for an answer, going by probes. It stands in for timed requests.
    pub unanswered: Backlog,
    pub requests: InFlight,
    pub turns: Turns,
    listeners: Listeners,
    stuck: Vec<Endpoint>,
    coverage: Coverage,
    queue: QueueMeter,
    probed: Probed,
    pub cpu: CpuMeter,
    pub utilisation: Utilisation,
    memory_stall: StallMeter,
    cpu_stall: StallMeter,
    io_stall: StallMeter,
    census: Census,
    /// Each reported value and when it expires.
    reports: BTreeMap<String, (Known<f64>, Duration)>,
    readings: Vec<Reading>,
    observed_at: Option<Duration>,
    max_wait: Option<Duration>,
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
            Reading { signal: signal.clone(), value }
        };
        self.readings = service.signals.iter().map(carried).collect();
        self.max_wait = service.max_wait;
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

    /// The most that its CPUs would let the service do.
    pub fn capacity_by_cpu(&self) -> Option<PerSecond> {
        // A request cannot have used a CPU for longer than it took, whatever else the service does.
        let least = self.cpu.count() / self.requests.backlog.usual_time;
        self.utilisation.capacity_bound().map(|bound| bound.max(least)).filter(|it| it.is_finite())
    }

    pub fn probes(&self, now: Duration) -> Vec<Connection> {
        self.probed.due(now)
    }

    /// Reads every signal anew, and returns the news of their health.
    pub fn observe(
        &mut self,
        now: Duration,
        observation: &Observation,
        is_engaged: bool,
    ) -> Vec<Event> {
        let elapsed = self.observed_at.replace(now).map_or(TICK, |then| now.saturating_sub(then));
        let elapsed = elapsed.as_secs_f64().max(1e-6);
        let context = Context {
            max_wait: self.max_wait,
            is_engaged,
            is_exhausted: self.is_exhausted(&SignalKind::Cpu),
            is_surging: self.demand.surging_alone(),
        };
        self.requests.observe(now.as_secs_f64(), elapsed, &observation.requests, context);
        self.estimate(now, elapsed, observation);
        if !is_engaged {
            let backlog = &self.requests.backlog;
            self.utilisation.learn(
                backlog.delivered(self.demand.arrived),
                &self.requests.steps,
                &self.cpu,
            );
        }
        // Demand that has long done no harm becomes the usual.
        let is_troubled =
            |backlog: &Backlog| (HORIZON..BASELINE_WINDOW).contains(&backlog.standing_for);
        let is_late = is_troubled(&self.unread)
            || self.requests.is_late() && self.requests.backlog.standing_for < BASELINE_WINDOW;
        let is_harmful = is_late && self.demand.surging().contains(&true);
        if !is_engaged && !is_harmful && self.demand.refused == 0 {
            self.demand.learn();
        }
        let (mut events, were_all_unknown) = (Vec::new(), self.are_all_unknown());
        let mut readings = std::mem::take(&mut self.readings);
        for reading in &mut readings {
            let was_faulty = fault(reading).is_some();
            reading.value = self.read(now, &reading.signal);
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
        self.coverage.blindness(service, &self.readings, &self.requests)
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

    fn estimate(&mut self, now: Duration, elapsed: Seconds, observation: &Observation) {
        let endpoints = observation.endpoints.as_ref().map(|all| self.working(now, all));
        let listed = endpoints.as_ref().and_then(|it| it.as_deref().ok()).unwrap_or(&[]);
        let is_overflowing = self.queue.is_overflowing(listed);
        let timed = (self.requests.later, self.requests.sampling_weight());
        let on_open = self.turns.account((now, elapsed), observation.turns, timed);
        let window = self.requests.backlog.averaging_time().min(LONGEST_AVERAGE);
        self.demand.observe(
            (now, elapsed, window),
            &observation.counters,
            (on_open, self.requests.costs()),
            is_overflowing,
        );
        self.cpu.news = None;
        self.coverage.observe(&self.demand, observation.proxy_connections);
        self.queue.note_arrivals(now, &self.demand);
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
            self.probed.add_new(&observation.handshakes, self.demand.connected);
            self.probed.update(now, &observation.probed);
        } else {
            self.probed = Probed::default();
        }
        let (queue, joined) = (self.queue.reading().unwrap_or_default(), self.demand.connected);
        let [unread, unanswered] =
            [Stage::Unread, Stage::Unanswered].map(|stage| self.probed.waiting(now, stage).0);
        let timed = &self.requests.backlog;
        self.unread_share = (queue.len + unread) / timed.queued().max(1.0);
        // Timed requests are counted exactly, where probes only give an estimate.
        let unread = (unread - BEATEN * self.requests.outstanding()).max(0.0);
        self.unread.room = queue.room.filter(|_| queue.len >= unread).map(|room| room + unread);
        self.unread.is_held_up = timed.is_stalled()
            || timed.queued() > 2.0 * timed.growth + RATE_SAMPLE * timed.request_weight;
        self.unread.request_weight = timed.request_weight / self.requests.sampling_weight();
        self.unread.record_len(queue.len + unread, joined, [elapsed, timed.silent_for]);
        self.unanswered.record_len(unanswered, joined, [elapsed, timed.silent_for]);
    }

    fn take_census(&mut self, mut census: Census) {
        if let (Some(Ok(new)), Some(Ok(old))) =
            (&mut census.runnable_per_cpu, &self.census.runnable_per_cpu)
        {
            // One look at the run queue is chance.
            *new = new.midpoint(*old);
        }
        self.census = census;
    }

    /// Whether this signal is of a resource that the service has used up.
    pub fn is_exhausted(&self, kind: &SignalKind) -> bool {
        self.readings.iter().filter(|it| it.signal.kind == *kind).any(|it| match kind {
            SignalKind::Cpu => self
                .cpu
                .is_exhausted_by_service(it.signal.limit, self.utilisation.cpu_share().is_some()),
            SignalKind::MemoryStall => it.pressure() >= Some(1.0),
            _ => false,
        })
    }

    fn read(&self, now: Duration, signal: &Signal) -> Known<f64> {
        let counted = |count: &Option<Known<f64>>| count.clone().unwrap_or(Err(Unknown::Pending));
        match &signal.kind {
            SignalKind::Queue => {
                let (_, unread) = self.probed.waiting(now, Stage::Unread);
                Ok(self.queue.reading()?.wait.max(unread).as_secs_f64())
            }
            SignalKind::QueueDepth => Ok(self.queue.reading()?.depth),
            SignalKind::Slowdown => self.requests.slowdown(),
            SignalKind::Latency { percentile } => {
                self.requests.state().map(|()| self.requests.latency(*percentile))
            }
            SignalKind::Cpu => self.cpu.share(),
            SignalKind::MemoryStall => self.memory_stall.share(),
            // Host-wide, one throttled cgroup reads as a stall although the CPUs are idle.
            SignalKind::CpuStall if self.cpu_stall.is_host_wide() => {
                Ok(self.cpu_stall.share()?.min(self.cpu.share()?))
            }
            SignalKind::CpuStall => self.cpu_stall.share(),
            SignalKind::IoStall => self.io_stall.share(),
            SignalKind::InFlight => counted(&self.census.connections),
            SignalKind::RunQueue => counted(&self.census.runnable_per_cpu),
            SignalKind::Threads => counted(&self.census.threads),
            SignalKind::App(name) => match self.reports.get(name) {
                Some((value, expires)) if now < *expires => value.clone(),
                Some(_) => Err("the last report has expired".into()),
                None => Err("nothing has been reported with `shedder report`".into()),
            },
        }
    }
}
