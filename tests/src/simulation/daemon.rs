//! What the daemon's threads do for the engine: observing the simulated host, and carrying out orders.

use std::{collections::VecDeque, fmt::Write, net::Ipv4Addr, sync::Arc, time::Duration};

use shedder::{
    config::Source,
    engine::{
        CALM_RESOURCES_TICK, CALM_TICK, Engine, Episode, EvictionOrder, Observation, Output,
        QUICK_TICK, RESOURCES_TICK, TICK,
        observation::{self, CpuTotals, Endpoint, Place, Resources, Stalls, Summed},
    },
    observe::{Conversations, thin_for_calm},
};
use shedder_common::{Tier, maps::Sample};

use super::{
    Event, Simulation,
    kernel::{CLIENTS, CLOCK_STEP, Kernel, SERVICE, uptime},
};
use crate::workload::{Listeners, PORT, Seconds, Workload, workers::nanos};

/// How often the daemon counts the connections that it could close.
const CENSUS_PERIOD: Seconds = 0.25;

pub struct Daemon {
    pub kernel: Kernel,
    pub next_tick: Seconds,
    is_calm: bool,
    engine: Engine,
    conversations: Conversations,
    probes: Vec<observation::Connection>,
    resources_due: Seconds,
    census_due: Seconds,
    /// The connections of the tiers in `evict` that have been accepted.
    accepted: Vec<usize>,
    /// For each tier, those that were open at the last count, with the busiest last.
    evictable: [Vec<usize>; 4],
    busy_at_onset: Seconds,
    is_traced: bool,
}

impl Daemon {
    pub fn new(workload: &Workload, is_traced: bool) -> Self {
        let mut config = Source::default().parse(&workload.config(CLIENTS)).expect("it is valid");
        // Ticks fall anywhere in a spike's start.
        let phase = fastrand::Rng::with_seed(workload.seed).f64() * TICK.as_secs_f64();
        Self {
            kernel: Kernel::new(&config),
            next_tick: workload.daemon_starts + phase,
            is_calm: false,
            engine: Engine::new(Arc::new(config.services.remove(0)), CLOCK_STEP),
            conversations: Conversations::default(),
            probes: Vec::new(),
            resources_due: 0.0,
            census_due: 0.0,
            accepted: Vec::new(),
            evictable: Default::default(),
            busy_at_onset: 0.0,
            is_traced,
        }
    }

    pub fn note_accepted(&mut self, connection: usize, tier: usize) {
        if self.engine.service().evict.contains(&Tier::ALL[tier]) {
            self.accepted.push(connection);
        }
    }
}

/// Whether work with this period is due, in which case it is put off for another.
fn is_due(due: &mut Seconds, now: Seconds, period: Seconds) -> bool {
    (now >= *due).then(|| *due = now + period).is_some()
}

/// The engine only compares these, so the interface can carry the number.
fn named(number: u32) -> observation::Connection {
    let [local, peer] = [0, number].map(|address| (Ipv4Addr::from(address), PORT).into());
    observation::Connection { local, peer, interface: number }
}

impl Simulation<'_> {
    pub(super) fn heed_alarm(&mut self) {
        if let Some(daemon) = &mut self.daemon
            && std::mem::take(&mut daemon.kernel.has_rung)
            && daemon.is_calm
        {
            (daemon.next_tick, daemon.resources_due) = (self.now, self.now);
            self.at(self.now, Event::Tick);
        }
    }

    pub(super) fn tick(&mut self) {
        // An alarm leaves behind the tick that it came before.
        let Some(mut daemon) = self.daemon.take_if(|it| nanos(it.next_tick) <= nanos(self.now))
        else {
            return;
        };
        let (observation, mut closing) = self.observe(&mut daemon);
        let output = daemon.engine.step(uptime(self.now), &observation);
        self.record(&mut daemon, &output);
        if let Some(gate) = output.gate {
            daemon.kernel.set_gate(self.now, gate);
        }
        let is_dry_run = daemon.engine.service().dry_run;
        if let Some(EvictionOrder { tier, count }) = output.evictions.filter(|_| !is_dry_run) {
            let candidates = &mut daemon.evictable[tier.index()];
            let chosen = candidates.split_off(candidates.len().saturating_sub(count));
            let is_open = |it: &&usize| !self.connections[**it].server_has_closed;
            self.outcome.evicted += chosen.iter().filter(is_open).count();
            closing.extend(chosen);
        }
        daemon.probes = output.probes;
        if std::mem::replace(&mut daemon.is_calm, output.is_calm) && !output.is_calm {
            daemon.resources_due =
                daemon.resources_due.min(self.now + RESOURCES_TICK.as_secs_f64());
        }
        let tick = if output.is_calm { CALM_TICK } else { TICK };
        daemon.next_tick = self.now + (if output.hurry { QUICK_TICK } else { tick }).as_secs_f64();
        self.at(daemon.next_tick, Event::Tick);
        self.daemon = Some(daemon);
        closing.into_iter().for_each(|connection| self.reset(connection));
    }

    /// With the connections that the kernel program has cut off.
    fn observe(&self, daemon: &mut Daemon) -> (Observation, Vec<usize>) {
        let (samples, events) =
            (std::mem::take(&mut daemon.kernel.samples), &mut daemon.kernel.events);
        for (service, sampling) in
            daemon.conversations.hear(uptime(self.now), &std::mem::take(events))
        {
            daemon.kernel.tracker.sampling[service.index()] = sampling;
        }
        let of_kind = |kind| samples.iter().filter(move |(_, sample)| sample.kind == kind);
        let mut handshakes: Vec<_> = of_kind(Sample::HANDSHAKE)
            .map(|(number, it)| (named(*number), Duration::from_nanos(it.at)))
            .collect();
        if daemon.is_calm {
            thin_for_calm(&mut handshakes);
        }
        if let Some(gap) = daemon.conversations.adjust_alarm(SERVICE) {
            daemon.kernel.tracker.alarm_gaps[SERVICE.index()] = gap;
        }
        let period =
            if daemon.is_calm { CALM_RESOURCES_TICK } else { RESOURCES_TICK }.as_secs_f64();
        let wanted = daemon.probes.iter().chain(handshakes.iter().map(|(it, _)| it));
        let probed = wanted
            .map(|it| (*it, self.connections[it.interface as usize].state(self.now)))
            .collect();
        let (requests, maps) = (daemon.conversations.take(SERVICE), &daemon.kernel.maps);
        let observation = Observation {
            counters: maps.counters(SERVICE),
            turns: daemon.engine.service().has_turns().then(|| maps.turn_counters(SERVICE)),
            endpoints: Some(Ok(self.endpoints())),
            requests: Some(if self.workload.network.is_timed {
                Ok(requests)
            } else {
                Err("it cannot attach".into())
            }),
            handshakes,
            probed,
            resources: is_due(&mut daemon.resources_due, self.now, period)
                .then(|| self.resources()),
            evictable: Some(self.count_evictable(daemon)),
            ..Observation::default()
        };
        (observation, of_kind(Sample::CUT).map(|(number, _)| *number as usize).collect())
    }

    fn endpoints(&self) -> Vec<Endpoint> {
        let has_ports = self.workload.network.listeners == Listeners::PortByTier;
        let endpoint = |(queue, index): (&VecDeque<_>, u16)| Endpoint {
            id: u32::from(index) + 1,
            place: Place::Port(if has_ports { PORT + index } else { PORT }),
            tcp: true,
            queued: queue.len() as u32,
            room: self.workload.backlog as u32,
        };
        self.listeners.iter().zip(0..).map(endpoint).collect()
    }

    fn resources(&self) -> Resources {
        let Workload { workers, computes, .. } = *self.workload;
        let busy = if computes { self.workers.busy_time() } else { 0.0 };
        let idle = self.now * workers as f64 - busy;
        let summed = Summed { cpus: workers, ..Summed::default() };
        Resources {
            read_at: uptime(self.now),
            cpu: Some(Ok(CpuTotals { tasks: busy, busy, idle, own: busy, quota: 0.0, summed })),
            memory_stall: Some(Ok(Stalls::default())),
            ..Resources::default()
        }
    }

    fn count_evictable(&self, daemon: &mut Daemon) -> [usize; 4] {
        if is_due(&mut daemon.census_due, self.now, CENSUS_PERIOD) {
            let active_at =
                |it: usize| self.connections[it].received_at.max(self.connections[it].sent_at);
            daemon.accepted.retain(|it| !self.connections[*it].server_has_closed);
            daemon.accepted.sort_by(|left, right| active_at(*left).total_cmp(&active_at(*right)));
            daemon.evictable = std::array::from_fn(|tier| {
                daemon
                    .accepted
                    .iter()
                    .copied()
                    .filter(|it| self.connections[*it].tier == tier)
                    .collect()
            });
        }
        daemon.evictable.each_ref().map(Vec::len)
    }

    fn record(&mut self, daemon: &mut Daemon, output: &Output) {
        let (now, outcome) = (self.now, &mut self.outcome);
        let mut log = |line: &dyn std::fmt::Display| {
            writeln!(outcome.log, "{now:.3} {line}").expect("a string takes it");
        };
        output.events.iter().for_each(|event| log(event));
        let summary = daemon.engine.summary(uptime(now));
        if daemon.is_traced {
            let known = summary.signals.iter().filter_map(|(signal, value)| {
                Some(format!(" {}={}", signal.kind, signal.kind.unit().show(*value.as_ref().ok()?)))
            });
            let rates = [("admitting", summary.rate), ("capacity", summary.capacity)];
            let rates = rates
                .iter()
                .filter_map(|(name, rate)| Some(format!(" {name}={:.1}/s", (*rate)?.0)));
            log(&format!("keep={}{}", summary.keep, known.chain(rates).collect::<String>()));
        }
        outcome.ticks.push(now);
        outcome.p0_overload_ticks += u32::from(summary.p0_overload);
        if now < self.workload.onset {
            (outcome.tallies[0], daemon.busy_at_onset) =
                (summary.tallies, self.workers.busy_time());
        }
        if let Some(episode) = daemon.engine.episode() {
            outcome.episodes.pop_if(|it| it.began == episode.began);
            outcome.episodes.push(Episode {
                timeline: Default::default(),
                cause: episode.cause.clone(),
                ..*episode
            });
        }
        if now < self.workload.end {
            let offered = (now - self.workload.onset) * self.workload.workers as f64;
            outcome.utilisation = (self.workers.busy_time() - daemon.busy_at_onset) / offered;
            (outcome.tallies[1], outcome.load) = (summary.tallies, summary.load);
            (outcome.headroom, outcome.warnings) =
                (summary.headroom.map(|it| it.share), summary.warnings);
        }
    }
}
