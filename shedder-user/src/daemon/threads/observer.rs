//! The observer thread: on every tick it reads counters and queues, and hands them to the control thread.

use std::{
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError, SyncSender},
    },
    time::Duration,
};

use super::{
    messages::{News, Notes, Round, ToControl, ToObserver},
    services::PerService,
};
use crate::{
    clock,
    daemon::{
        evict::Closed,
        plan::{Plan, Slot},
        shed_sources::ShedSources,
    },
    datapath::{Counters, Samples},
    discovery::{ServiceScope, SocketTables},
    engine::TICK,
    observe::{Finding, Watcher},
};

/// The kernel may add samples as fast as they are taken.
const SAMPLES_PER_TICK: usize = 4096;

#[derive(Default)]
struct Observed {
    watcher: Watcher,
    shed_sources: ShedSources,
    closed: Closed,
}

pub struct Observer {
    counters: Arc<Counters>,
    samples: Samples,
    news: Receiver<(Slot, News)>,
    tables: SocketTables,
    services: PerService<Observed>,
}

impl Observer {
    pub fn new(counters: Arc<Counters>, samples: Samples, news: Receiver<(Slot, News)>) -> Self {
        Self { counters, samples, news, tables: Default::default(), services: Default::default() }
    }

    pub fn run(mut self, inbox: &Receiver<ToObserver>, control: &SyncSender<ToControl>) {
        let mut due = clock::now();
        loop {
            let now = clock::now();
            if now >= due {
                if control.send(ToControl::Observed(self.observe(now))).is_err() {
                    return;
                }
                // However long that took, the service must have the CPU too.
                due = (due + TICK).max(clock::now() + TICK / 2);
            }
            match inbox.recv_timeout(due.saturating_sub(clock::now())) {
                Ok(ToObserver::Configure(plan)) => self.configure(&plan),
                Ok(ToObserver::Describe(reply)) => _ = reply.send(self.describe()),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn configure(&mut self, plan: &Plan) {
        self.services.configure(plan, |_| Observed::default());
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

    fn observe(&mut self, now: Duration) -> Round {
        self.take_news();
        for sample in self.samples.by_ref().take(SAMPLES_PER_TICK) {
            match self.services.by_index(sample.service.into()) {
                Some(state) if sample.refused == 0 => state.watcher.saw_handshake(&sample),
                Some(state) => state.shed_sources.saw(sample.tuple.source.into()),
                None => {}
            }
        }
        let observe = |(slot, state): &mut (Slot, Observed)| {
            // With no observations, the engine opens the gate.
            let counters = self.counters.service(slot.id);
            let counters = counters
                .inspect_err(|error| log::error!("service {}: {error:#}", slot.service.name))
                .ok()?;
            state
                .shed_sources
                .apportion(counters.tiers.iter().map(|it| it.shed + it.would_shed).sum());
            Some((
                slot.clone(),
                state.watcher.observe(now, &slot.service, counters, &mut self.tables),
            ))
        };
        Round { at: now, observations: self.services.0.iter_mut().filter_map(observe).collect() }
    }

    fn describe(&self) -> Vec<(Slot, Notes)> {
        let notes = |state: &Observed| Notes {
            scope: state.watcher.scope().map(ServiceScope::describe),
            most_shed: state.shed_sources.top(),
            closed: state.closed.clone(),
        };
        self.services.0.iter().map(|(slot, state)| (slot.clone(), notes(state))).collect()
    }
}
