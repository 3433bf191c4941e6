//! The observer thread: on every tick it reads counters and queues, and hands them to the control thread.

use std::{
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError, SyncSender},
    },
    time::Duration,
};

use shedder_common::maps::Sample;

use super::{
    messages::{News, Notes, Round, ToControl, ToObserver},
    quiet::Quiet,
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
    engine::{Observation, QUICK_TICK, TICK},
    observe::{Finding, Watcher, questions},
};

/// The kernel may add samples as fast as they are taken.
const SAMPLES_PER_TICK: usize = 4096;

#[derive(Default)]
struct Observed {
    watcher: Watcher,
    shed_sources: ShedSources,
    closed: Closed,
    quiet: Quiet,
}

pub struct Observer {
    counters: Arc<Counters>,
    samples: Samples,
    requests: RequestTimer,
    news: Receiver<(Slot, News)>,
    tables: SocketTables,
    services: PerService<Observed>,
}

impl Observer {
    pub fn new(
        counters: Arc<Counters>,
        samples: Samples,
        timing: Option<TimingFeed>,
        news: Receiver<(Slot, News)>,
    ) -> Self {
        let (tables, services) = Default::default();
        Self { counters, samples, requests: RequestTimer::new(timing), news, tables, services }
    }

    pub fn run(mut self, inbox: &Receiver<ToObserver>, control: &SyncSender<ToControl>) {
        let mut due = clock::now();
        loop {
            let now = clock::now();
            if now >= due {
                // It waits rather than drop the end of a request. Meanwhile the ring counts any loss.
                if control.send(ToControl::Observed(self.observe(now))).is_err() {
                    return;
                }
                // However long that took, the service must have the CPU too.
                due = (due + TICK).max(clock::now() + TICK / 2);
            }
            match inbox.recv_timeout(due.saturating_sub(clock::now())) {
                Ok(ToObserver::Configure(plan)) => self.configure(&plan),
                Ok(ToObserver::Timing(attached)) => self.requests.set_attached(attached),
                Ok(ToObserver::Hurry) => due = due.min(clock::now() + QUICK_TICK),
                Ok(ToObserver::Describe(reply)) => _ = reply.send(self.describe()),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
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

    fn take_news(&mut self, now: Duration) {
        let mut has_moved = false;
        for (slot, news) in self.news.try_iter() {
            let Some(state) = self.services.get(&slot) else { continue };
            has_moved |= matches!(news, News::Found(Finding::Scope(_)));
            match news {
                News::Found(finding) => state.watcher.take(finding),
                News::Closed(closed) => state.closed = closed,
                News::Engaged => state.quiet.stir(now),
            }
        }
        if has_moved {
            self.release_namespaces();
        }
    }

    fn observe(&mut self, now: Duration) -> Round {
        self.take_news(now);
        for sample in self.samples.by_ref().take(SAMPLES_PER_TICK) {
            match self.services.by_index(sample.service.into()) {
                Some(state) if sample.kind != Sample::REFUSAL => state.watcher.saw(&sample),
                Some(state) => state.shed_sources.saw(sample.tuple.source.into()),
                None => {}
            }
        }
        self.requests.catch_up(now);
        let (mut counted, count) = (Vec::new(), self.services.0.len());
        for (slot, state) in &mut self.services.0 {
            // Datagrams and questions give no sample to be woken by.
            let is_asked = slot.service.decide.is_some();
            let has_datagrams = slot.service.ports.iter().any(|spec| !spec.is_tcp());
            if is_asked || has_datagrams || state.watcher.is_busy() {
                state.quiet.stir(now);
            }
            let requests = self.requests.new_requests(slot).max(state.watcher.new_handshakes());
            if !state.quiet.is_due(now, count, requests) {
                continue;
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
        Round { at: now, observations }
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
