//! The discovery thread: locating services, counting their connections and closing some.
//! All of it grows with the number of processes or sockets, and is paced to stay cheap.

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError, Sender, SyncSender},
    time::Duration,
};

use super::{
    messages::{News, ToDiscovery, ToResources},
    services::PerService,
};
use crate::{
    clock,
    daemon::{evict::Evictor, pace::Pace, plan::Slot},
    datapath::OpenTiers,
    discovery::{Locator, ServiceScope, SocketTables},
    engine::{EVICTION_ROUND, EvictionOrder, Known, Unknown},
    observe::{CensusSubject, CensusTaker, Finding, needs_census, take_censuses},
    procfs::Roots,
};

const LONGEST_WAIT: Duration = Duration::from_secs(5);
const LOCATING: Pace = Pace::between(Duration::from_millis(500), LONGEST_WAIT);
const COUNTING: Pace = Pace::between(Duration::from_millis(250), LONGEST_WAIT);

struct Subject {
    locator: Locator,
    scope: Known<ServiceScope>,
    census: CensusTaker,
    evictor: Evictor,
}

pub struct Discovery {
    open_tiers: OpenTiers,
    observer: SyncSender<(Slot, News)>,
    resources: Sender<ToResources>,
    roots: Roots,
    tables: SocketTables,
    services: PerService<Subject>,
}

impl Discovery {
    pub fn new(
        open_tiers: OpenTiers,
        observer: SyncSender<(Slot, News)>,
        resources: Sender<ToResources>,
    ) -> Self {
        let (roots, tables, services) = Default::default();
        Self { open_tiers, observer, resources, roots, tables, services }
    }

    pub fn run(mut self, inbox: &Receiver<ToDiscovery>) {
        let (mut locating, mut counting) = (LOCATING, COUNTING);
        loop {
            let is_counting =
                self.services.0.iter().any(|(slot, it)| needs_census(&slot.service, &it.scope));
            let wait =
                if is_counting { locating.wait().min(counting.wait()) } else { locating.wait() };
            match inbox.recv_timeout(wait) {
                Ok(ToDiscovery::Configure(plan)) => {
                    self.services.configure(&plan, |_| {
                        let (locator, census, evictor) = Default::default();
                        Subject { locator, scope: Err(Unknown::Pending), census, evictor }
                    });
                    self.tables.focus(plan.config.services.iter());
                    locating.hurry();
                    counting.hurry();
                }
                Ok(ToDiscovery::Evict { slot, order, given_at }) => {
                    // The engine would have given another by now, if it still wanted that.
                    if (clock::now() - given_at).as_secs_f64() < EVICTION_ROUND {
                        self.evict(&slot, order);
                    }
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            locating.when_due(|now| self.locate(now));
            counting.when_due(|_| self.count());
        }
    }

    fn locate(&mut self, now: Duration) {
        for (slot, subject) in &mut self.services.0 {
            let scope = subject.locator.locate(now, &slot.service, &self.roots, &mut self.tables);
            if subject.scope != scope {
                // A thread that has gone ends the daemon.
                let _ = self.resources.send(ToResources::Scope(slot.clone(), scope.clone()));
                let _ =
                    self.observer.send((slot.clone(), News::Found(Finding::Scope(scope.clone()))));
                subject.scope = scope;
            }
        }
        self.tables.keep_only(self.services.0.iter().flat_map(|(_, subject)| &subject.scope));
    }

    fn count(&mut self) {
        let (mut subjects, mut reviews) = (Vec::new(), Vec::new());
        for (slot, Subject { scope, census, evictor, .. }) in &mut self.services.0 {
            subjects.push(CensusSubject { service: &slot.service, scope, taker: census });
            reviews.push(evictor.review(&slot.service.evict, &self.open_tiers));
        }
        let findings = take_censuses(subjects, &self.roots, &mut self.tables, |index, socket| {
            reviews[index].consider(socket)
        });
        reviews.into_iter().for_each(|review| review.finish());
        for (index, finding) in findings {
            let _ = self.observer.send((self.services.0[index].0.clone(), News::Found(finding)));
        }
        for (slot, subject) in self.services.0.iter().filter(|it| !it.0.service.evict.is_empty()) {
            tell_of(&subject.evictor, slot, &self.observer);
        }
    }

    fn evict(&mut self, slot: &Slot, order: EvictionOrder) {
        // The settings may have changed since the order was given.
        let found = self.services.0.iter_mut().find(|(known, _)| known.is(slot));
        if let Some((slot, Subject { scope: Ok(scope), evictor, .. })) = found {
            evictor.close(&slot.service, order, self.tables.diag(&scope.namespace));
            tell_of(evictor, slot, &self.observer);
        }
    }
}

fn tell_of(evictor: &Evictor, slot: &Slot, observer: &SyncSender<(Slot, News)>) {
    for news in
        [News::Found(Finding::Evictable(evictor.evictable())), News::Closed(evictor.closed())]
    {
        let _ = observer.send((slot.clone(), news));
    }
}
