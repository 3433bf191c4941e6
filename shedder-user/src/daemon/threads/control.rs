//! The control thread: a finished observation in, a leased gate out.
//!
//! It runs at real-time priority, so it reads no file or socket and waits on no other thread.

use std::{
    collections::{HashMap, VecDeque},
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError, SyncSender},
    },
    time::{Duration, SystemTime},
};

use shedder_common::{Tier, gate::LEASE, rules::ServiceId};

use super::{
    mailbox::Mailbox,
    messages::{
        Command, ControlReport, Dated, Findings, News, Round, Scraped, ServiceReport, ToControl,
        ToDiscovery, ToObserver,
    },
    services::PerService,
};
use crate::{
    clock::{self, Deadline},
    config::Scrape,
    daemon::{plan::Slot, selection::Selection},
    datapath::{Gates, Memories},
    engine::{Capacity, Engine, Episode, Event, Memory, Output, Override, TICK, Unknown},
    observe::{Finding, scrape::PATIENCE},
};

const CHANGES_KEPT: usize = 16;
/// With no observation for this long, overrides are renewed without one.
const LONGEST_SLEEP: Duration = Duration::from_nanos(LEASE / 6);

const MEMORY_PERIOD: Duration = Duration::from_millis(250);

struct Controlled {
    engine: Engine,
    overridden: Option<(Tier, Deadline)>,
    since: SystemTime,
    began: SystemTime,
    changes: Arc<VecDeque<(SystemTime, Event)>>,
    remembered_at: Duration,
    /// What the observer was last told.
    is_calm: bool,
}

impl Controlled {
    fn set_override(&mut self, wanted: Option<(Tier, Deadline)>) {
        self.overridden = wanted;
        self.engine.set_override(wanted.map(|(keep, until)| Override { keep, until: until.at }));
    }

    /// A scraped signal is not at fault until its first scrape has had its time.
    fn await_scrapes(&mut self, scrapes: &[Scrape], known: &[Scrape]) {
        for new in scrapes.iter().filter(|scrape| !known.contains(scrape)) {
            self.engine.report(&new.signal, Err(Unknown::Pending), clock::now() + 2 * PATIENCE);
        }
    }

    fn open_episode(&self, slot: &Slot, is_last: bool) -> Option<Dated> {
        let (episode, is_shedding) = (self.engine.episode()?.clone(), self.engine.is_shedding());
        Some(Dated { slot: slot.clone(), began: self.began, episode, is_shedding, is_last })
    }

    fn announce(&mut self, event: Event) {
        let level = match event {
            Event::Changed { .. } => log::Level::Debug,
            Event::Began(_) | Event::Ended(_) | Event::SignalBack(_) => log::Level::Info,
            Event::SignalLost(..) | Event::Warning(_) => log::Level::Warn,
        };
        log::log!(level, "service {}: {event}", self.engine.service().name);
        if let Event::Began(episode) = &event {
            // It counts from the tick before, which may have been a calm one.
            self.began = SystemTime::now() - episode.length;
        }
        if matches!(event, Event::Changed { .. }) {
            self.since = SystemTime::now();
            let changes = Arc::make_mut(&mut self.changes);
            changes.drain(..changes.len().saturating_sub(CHANGES_KEPT - 1));
            changes.push_back((self.since, event));
        }
    }
}

/// Where outputs go. A message that finds its queue full is dropped: the engine will ask again.
pub struct Outlets {
    pub gates: Gates,
    pub memories: Option<Memories>,
    pub observer: SyncSender<(Slot, News)>,
    pub observer_inbox: Mailbox<ToObserver>,
    pub discovery: SyncSender<ToDiscovery>,
}

impl Outlets {
    fn carry_out(&mut self, now: Duration, slot: &Slot, state: &mut Controlled, output: Output) {
        // A gate that cannot be renewed lapses, which admits everything.
        if let Some(gate) = output.gate
            && let Err(error) = self.gates.set(slot.id, gate.keep, gate.meter)
        {
            log::error!("service {}: {error:#}", slot.service.name);
        }
        // With every gate, so that a crash never leaves the memory of one that has been opened since.
        if output.gate.is_some() || now >= state.remembered_at + MEMORY_PERIOD {
            self.remember(now, slot, state);
        }
        if let Some(order) = output.evictions {
            let order = ToDiscovery::Evict { slot: slot.clone(), order, given_at: now };
            let _ = self.discovery.try_send(order);
        }
        if !output.probes.is_empty() {
            let probes = News::Found(Finding::Probes(output.probes));
            let _ = self.observer.try_send((slot.clone(), probes));
        }
        self.tell_of_calm(slot, state, output.is_calm);
        if output.hurry {
            self.observer_inbox.send(ToObserver::Hurry);
        }
        output.events.into_iter().for_each(|event| state.announce(event));
    }

    fn tell_of_calm(&self, slot: &Slot, state: &mut Controlled, is_calm: bool) {
        if std::mem::replace(&mut state.is_calm, is_calm) != is_calm {
            self.observer_inbox.send(ToObserver::Calm(slot.clone(), is_calm));
        }
    }

    /// Returns whether a closed gate was left for a successor.
    fn remember(&mut self, now: Duration, slot: &Slot, state: &mut Controlled) -> bool {
        let Some(memories) = &mut self.memories else { return false };
        let memory = state.engine.memory(now);
        state.remembered_at = now;
        memories.set(slot.id, slot.identity, memory).is_ok() && memory.lease(now).is_some()
    }

    fn open(&mut self, ids: impl IntoIterator<Item = ServiceId>) {
        // If this fails, the lease lapses.
        ids.into_iter().for_each(|id| _ = self.gates.open(id));
    }
}

/// Counts the ticks that were made, and those that were late or never made.
#[derive(Default)]
struct Punctuality {
    last: Option<Duration>,
    ticks: u64,
    late: u64,
}

impl Punctuality {
    fn count(&mut self, due: Duration, now: Duration) {
        // Rounds that queued up behind one delay count it once.
        let due = due.max(self.last.replace(now).unwrap_or(now) + TICK);
        self.ticks += 1;
        self.late += (now.saturating_sub(due).as_nanos() / TICK.as_nanos()) as u64;
    }
}

pub struct Control {
    outlets: Outlets,
    services: PerService<Controlled>,
    paused: bool,
    /// The overrides of all services and of whole ones, oldest first, for those that are added.
    standing: Vec<(Selection, Option<(Tier, Deadline)>)>,
    held_open: Vec<ServiceId>,
    recalled: Vec<(ServiceId, Memory)>,
    capacities: HashMap<u64, Capacity>,
    /// Episodes that have yet to be collected.
    ended: Vec<Dated>,
    punctuality: Punctuality,
    enforced_at: Duration,
    pulsed_at: Duration,
}

impl Control {
    pub fn new(outlets: Outlets) -> Self {
        Self {
            outlets,
            services: PerService::default(),
            paused: false,
            standing: Vec::new(),
            held_open: Vec::new(),
            recalled: Vec::new(),
            capacities: HashMap::new(),
            ended: Vec::new(),
            punctuality: Punctuality::default(),
            enforced_at: Duration::ZERO,
            pulsed_at: Duration::ZERO,
        }
    }

    pub fn run(mut self, inbox: &Receiver<ToControl>) {
        loop {
            match inbox.recv_timeout(LONGEST_SLEEP) {
                Ok(ToControl::Observed(round)) => self.step(&round),
                Ok(ToControl::Scraped { values, expires }) => {
                    for Scraped { slot, signal, value } in values {
                        if let Some(state) = self.services.get(&slot) {
                            state.engine.report(&signal, value, expires);
                            self.outlets.tell_of_calm(&slot, state, state.engine.is_calm());
                        }
                    }
                }
                Ok(ToControl::Command(command, done)) => {
                    self.obey(command);
                    self.enforce();
                    let _ = done.send(());
                }
                Ok(ToControl::Describe(reply)) => _ = reply.send(self.describe()),
                Ok(ToControl::Collect(reply)) => {
                    if let Err(Findings { episodes, .. }) = reply.send(self.collect()) {
                        self.ended = episodes.into_iter().filter(|it| it.is_last).collect();
                    }
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let now = clock::now();
            if now >= self.enforced_at + LONGEST_SLEEP {
                self.enforce();
            }
            if now >= self.pulsed_at + LONGEST_SLEEP && self.outlets.gates.pulse().is_ok() {
                self.pulsed_at = now;
            }
        }
    }

    fn step(&mut self, round: &Round) {
        for (slot, observation) in &round.observations {
            if let Some(state) = self.services.get(slot) {
                // Even behind a gate that is held open, the engine must hear how its requests end.
                let mut output = state.engine.step(round.at, observation);
                output.gate = output.gate.filter(|_| !self.held_open.contains(&slot.id));
                for event in &output.events {
                    if let Event::Ended(episode) = event {
                        self.ended.push(Dated {
                            slot: slot.clone(),
                            began: state.began,
                            episode: Episode::clone(episode),
                            is_shedding: false,
                            is_last: true,
                        });
                    }
                }
                self.outlets.carry_out(round.at, slot, state, output);
            }
        }
        self.enforced_at = clock::now();
        self.punctuality.count(round.due, self.enforced_at);
    }

    fn enforce(&mut self) {
        let now = clock::now();
        for (slot, state) in &mut self.services.0 {
            if !self.held_open.contains(&slot.id) {
                state.engine.set_paused(self.paused);
                let output = state.engine.enforce(now);
                self.outlets.carry_out(now, slot, state, output);
            }
        }
        self.enforced_at = now;
    }

    fn each(&mut self, of: &Selection) -> impl Iterator<Item = &mut Controlled> {
        self.services.0.iter_mut().filter(|(slot, _)| of.has(&slot.service)).map(|(_, state)| state)
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Resume { memories, recalled, capacities } => {
                (self.outlets.memories, self.recalled) = (memories, recalled);
                self.capacities = capacities;
            }
            Command::Configure(plan) => {
                let recalled = std::mem::take(&mut self.recalled);
                // An overload may be what ends a replica.
                let stays = |old: &Slot| plan.slots.iter().any(|new| new.is(old));
                let going = self.services.0.iter().filter(|(slot, _)| !stays(slot));
                self.ended.extend(going.filter_map(|(slot, state)| state.open_episode(slot, true)));
                let gone = self.services.configure(&plan, |slot| {
                    let mut engine = Engine::new(slot.service.clone(), clock::coarse_step());
                    if let Some((_, memory)) = recalled.iter().find(|(id, _)| *id == slot.id) {
                        engine.resume(clock::now(), memory);
                    }
                    if let Some(capacity) = self.capacities.remove(&slot.identity) {
                        engine.recall(clock::now(), capacity);
                    }
                    let (since, changes) = (SystemTime::now(), Arc::default());
                    let mut state = Controlled {
                        engine,
                        overridden: None,
                        since,
                        began: since,
                        changes,
                        remembered_at: Duration::ZERO,
                        is_calm: false,
                    };
                    // A service that a reload brings back starts with none of its own.
                    let applies = |of: &Selection| {
                        of.has(&slot.service)
                            && (of.service.is_none() || slot.service.replica.is_some())
                    };
                    state.set_override(
                        self.standing.iter().rfind(|(of, _)| applies(of)).and_then(|it| it.1),
                    );
                    state.await_scrapes(&slot.service.scrapes, &[]);
                    state
                });
                for (slot, state) in &mut self.services.0 {
                    let earlier = state.engine.service().clone();
                    state.await_scrapes(&slot.service.scrapes, &earlier.scrapes);
                    state.engine.reconfigure(slot.service.clone());
                }
                self.outlets.open(gone);
                self.held_open.clear();
            }
            Command::HoldOpen(ids) => {
                self.outlets.open(ids.iter().copied());
                self.held_open = ids;
            }
            Command::Override { of, wanted } => {
                self.each(&of).for_each(|state| state.set_override(wanted));
                if of.replica.is_none() {
                    self.standing.retain(|(earlier, _)| of.service.is_some() && *earlier != of);
                    self.standing.push((of, wanted));
                }
            }
            Command::Pause(paused) => self.paused = paused,
            Command::Report { of, name, value, expires } => {
                self.each(&of).for_each(|state| state.engine.report(&name, Ok(value), expires));
            }
            Command::Stop => {
                for (slot, mut state) in self.services.0.drain(..) {
                    self.ended.extend(state.open_episode(&slot, true));
                    if !self.outlets.remember(clock::now(), &slot, &mut state) {
                        self.outlets.open([slot.id]);
                    }
                }
            }
        }
    }

    fn collect(&mut self) -> Findings {
        let (now, services) = (clock::now(), || self.services.0.iter());
        let mut episodes = std::mem::take(&mut self.ended);
        episodes.extend(services().filter_map(|(slot, state)| state.open_episode(slot, false)));
        let capacities = services().map(|(slot, state)| (slot.clone(), state.engine.capacity(now)));
        Findings { episodes, capacities: capacities.collect() }
    }

    fn describe(&self) -> ControlReport {
        let now = clock::now();
        let describe = |(slot, state): &(Slot, Controlled)| ServiceReport {
            slot: slot.clone(),
            summary: state.engine.summary(now),
            overridden: state.overridden.filter(|(_, until)| now < until.at),
            since: state.since,
            changes: state.changes.clone(),
        };
        ControlReport {
            services: self.services.0.iter().map(describe).collect(),
            ticks: self.punctuality.ticks,
            late_ticks: self.punctuality.late,
            cpu_time: clock::thread_cpu(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tick_that_a_delay_swallows_is_late() {
        let mut punctuality = Punctuality::default();
        for (due, at) in [(0, 0), (20, 20), (40, 59), (60, 100), (120, 300), (140, 301), (550, 551)]
        {
            punctuality.count(Duration::from_millis(due), Duration::from_millis(at));
        }
        assert_eq!((punctuality.ticks, punctuality.late), (7, 1 + 9));
    }
}
