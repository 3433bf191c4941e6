//! The observer thread: on every tick it reads counters and queues, and hands them to the control thread.
//!
//! Waking is most of its cost, so it sleeps through ticks while every service is calm.

use std::{
    sync::{
        Arc,
        mpsc::{Receiver, Sender, SyncSender, TryRecvError},
    },
    time::Duration,
};

use shedder_common::maps::Sample;

use super::{
    mailbox::Inbox,
    messages::{News, Notes, Round, ToControl, ToObserver, ToResources},
    requests::RequestTimer,
    services::PerService,
};
use crate::{
    clock,
    daemon::{
        evict::Closed,
        plan::{Plan, Slot},
        shed_sources::ShedSources,
    },
    datapath::{Counters, Samples, TimingFeed},
    discovery::{ServiceScope, SocketTables},
    engine::{CALM_TICK, Observation, QUICK_TICK, TICK},
    observe::{Finding, Watcher, questions},
};

/// The kernel may add samples as fast as they are taken.
const SAMPLES_PER_TICK: usize = 4096;
/// Among more services than this, a calm one is observed half as often.
const FEW_SERVICES: usize = 8;

#[derive(Default)]
struct Observed {
    watcher: Watcher,
    shed_sources: ShedSources,
    closed: Closed,
    is_calm: bool,
}

impl Observed {
    fn can_wait(&self) -> bool {
        self.is_calm && !self.watcher.has_sockets_to_close()
    }
}

pub struct Observer {
    counters: Arc<Counters>,
    samples: Samples,
    requests: RequestTimer,
    news: Receiver<(Slot, News)>,
    tables: SocketTables,
    services: PerService<Observed>,
    /// When the last round was, and the last that had the calm services too. They share their listings.
    looked_at: Duration,
    looked_at_all: Duration,
    hurried_to: Option<Duration>,
}

impl Observer {
    pub fn new(
        counters: Arc<Counters>,
        samples: Samples,
        timing: Option<TimingFeed>,
        news: Receiver<(Slot, News)>,
    ) -> Self {
        let (tables, services, looked_at, looked_at_all, hurried_to) = Default::default();
        let requests = RequestTimer::new(timing);
        Self {
            counters,
            samples,
            requests,
            news,
            tables,
            services,
            looked_at,
            looked_at_all,
            hurried_to,
        }
    }

    pub fn run(
        mut self,
        inbox: &Inbox<ToObserver>,
        control: &SyncSender<ToControl>,
        resources: &Sender<ToResources>,
    ) -> Option<()> {
        // It waits rather than drop the end of a request. Meanwhile the ring counts any loss.
        let hand_on = |round| control.send(ToControl::Observed(round)).ok();
        let mut was_calm = false;
        (self.looked_at, self.looked_at_all) = (clock::now(), clock::now());
        loop {
            if clock::now() >= self.due() {
                hand_on(self.observe(self.due(), false))?;
            }
            match inbox.take() {
                Ok(ToObserver::Configure(plan)) => self.configure(&plan),
                Ok(ToObserver::Timing(attached)) => self.requests.set_attached(attached),
                Ok(ToObserver::Hurry) => self.hurry(QUICK_TICK),
                Ok(ToObserver::Calm(slot, is_calm)) => {
                    if let Some(state) = self.services.get(&slot) {
                        state.is_calm = is_calm;
                    }
                }
                Ok(ToObserver::Describe(reply)) => {
                    let has_calm = self.services.0.iter().any(|(_, it)| it.can_wait());
                    if has_calm && clock::now() >= self.looked_at_all + TICK {
                        hand_on(self.observe(clock::now(), true))?;
                    }
                    let _ = reply.send(self.describe());
                }
                Err(TryRecvError::Empty) => {
                    if std::mem::replace(&mut was_calm, self.is_calm()) != was_calm {
                        resources.send(ToResources::Calm(was_calm)).ok()?;
                    }
                    self.sleep(inbox);
                }
                Err(TryRecvError::Disconnected) => return None,
            }
        }
    }

    fn is_calm(&self) -> bool {
        self.services.0.iter().all(|(_, state)| state.can_wait())
    }

    fn calm_tick(&self) -> Duration {
        if self.services.0.len() > FEW_SERVICES { 2 * CALM_TICK } else { CALM_TICK }
    }

    fn due(&self) -> Duration {
        let usual = match self.is_calm() {
            true => self.looked_at_all + self.calm_tick(),
            false => self.looked_at + TICK,
        };
        usual.min(self.hurried_to.unwrap_or(usual))
    }

    fn hurry(&mut self, within: Duration) {
        self.hurried_to = Some(self.due().min(clock::now() + within));
    }

    fn sleep(&mut self, inbox: &Inbox<ToObserver>) {
        let is_calm = self.is_calm();
        let bell = self.requests.bell().filter(|_| is_calm);
        if inbox.wait(bell, self.due().saturating_sub(clock::now())) {
            self.requests.catch_up(clock::now());
            if self.services.0.iter().any(|(slot, _)| self.requests.has_alarm(slot)) {
                self.hurry(Duration::ZERO);
            }
        } else if is_calm {
            // The ticks that it slept through were not late.
            self.looked_at = self.looked_at.max(self.due().min(clock::now()) - TICK);
        }
    }

    fn configure(&mut self, plan: &Plan) {
        self.services.configure(plan, |_| Observed::default());
        self.requests.configure(plan);
        self.tables.focus(plan.config.services.iter());
        self.release_namespaces();
    }

    fn release_namespaces(&mut self) {
        self.tables.keep_only(self.services.0.iter().filter_map(|(_, it)| it.watcher.scope()));
    }

    fn take_news(&mut self) {
        let mut has_moved = false;
        for (slot, news) in self.news.try_iter() {
            let Some(state) = self.services.get(&slot) else { continue };
            has_moved |= matches!(news, News::Found(Finding::Scope(_)));
            match news {
                News::Found(finding) => state.watcher.take(finding),
                News::Closed(closed) => state.closed = closed,
            }
        }
        if has_moved {
            self.release_namespaces();
        }
    }

    fn observe(&mut self, due: Duration, is_of_all: bool) -> Round {
        let now = clock::now();
        let is_of_all = is_of_all || now >= self.looked_at_all + self.calm_tick();
        if is_of_all {
            self.looked_at_all = now;
        }
        self.take_news();
        for sample in self.samples.by_ref().take(SAMPLES_PER_TICK) {
            match self.services.by_index(sample.service.into()) {
                Some(state) if sample.kind != Sample::REFUSAL => state.watcher.saw(&sample),
                Some(state) => state.shed_sources.saw(sample.tuple.source.into()),
                None => {}
            }
        }
        self.requests.catch_up(now);
        let mut counted = Vec::new();
        for (slot, state) in &mut self.services.0 {
            if state.can_wait() {
                if !is_of_all && !self.requests.has_alarm(slot) {
                    continue;
                }
                state.watcher.thin_probes();
            }
            let turns = slot.service.has_turns().then(|| self.counters.turns(slot.id));
            let (counters, turns) =
                match self.counters.service(slot.id).and_then(|it| Ok((it, turns.transpose()?))) {
                    Ok(both) => both,
                    Err(error) => {
                        // With no observations the engine opens its gate.
                        log::error!("{error:#}");
                        continue;
                    }
                };
            let refused = counters.tiers.iter().map(|it| it.shed + it.would_shed);
            let refused_turns =
                turns.iter().flat_map(|it| it.tiers).map(|it| it.shed + it.would_shed);
            let all: u64 = refused.chain(refused_turns).sum();
            let again =
                counters.tiers.iter().map(|it| it.retries.saturating_sub(it.retries_admitted));
            state.shed_sources.apportion(now, [all, all.saturating_sub(again.sum())]);
            counted.push((&*slot, state, counters, turns));
        }
        // Services share a listing of the queues. Were it older than their counters, what arrived
        // in between would seem to have been served.
        let mut observations = Vec::new();
        for (slot, state, counters, turns) in counted {
            let seen = state.watcher.observe(now, &slot.service, counters, &mut self.tables);
            let requests = Some(self.requests.take(slot));
            let seen = Observation { requests, turns, ..seen };
            observations.push((
                slot.clone(),
                if slot.service.decide.is_some() {
                    questions::as_connections(seen, &slot.service)
                } else {
                    seen
                },
            ));
        }
        // However long that took, the service must have the CPU too.
        (self.looked_at, self.hurried_to) = (due.min(now).max(clock::now() - TICK / 2), None);
        Round { due, at: now, observations }
    }

    fn describe(&self) -> Vec<(Slot, Notes)> {
        let notes = |state: &Observed| Notes {
            scope: state.watcher.scope().map(ServiceScope::describe),
            most_shed: state.shed_sources.since_start.top(),
            lately_shed: state.shed_sources.lately.top(),
            closed: state.closed.clone(),
            warnings: state.watcher.warnings(),
        };
        self.services.0.iter().map(|(slot, state)| (slot.clone(), notes(state))).collect()
    }
}
