//! The resources thread: reads the files behind `cpu` and the stall signals, at a pace that it can afford.

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError, SyncSender},
    time::Duration,
};

use super::{
    messages::{News, ToResources},
    services::PerService,
};
use crate::{
    daemon::{pace::Pace, plan::Slot},
    discovery::ServiceScope,
    engine::{CALM_RESOURCES_TICK, Known, RESOURCES_TICK, Unknown},
    observe::{Files, Finding, ResourceReader},
    procfs::Roots,
};

const PACE: Pace = Pace::between(RESOURCES_TICK, Duration::from_secs(2));
/// Up to this many files or clocks, a service is not slowed by the pace of larger ones.
const FEW_SOURCES: usize = 32;

struct Subject {
    scope: Known<ServiceScope>,
    reader: ResourceReader,
}

impl Subject {
    fn is_large(&self) -> bool {
        let sources = |scope: &ServiceScope| scope.usage.len().max(scope.pressure_cgroups.len());
        self.scope.as_ref().is_ok_and(|scope| sources(scope) > FEW_SOURCES)
    }
}

pub fn run(inbox: &Receiver<ToResources>, observer: &SyncSender<(Slot, News)>) {
    let (roots, mut services) = (Roots::default(), PerService::<Subject>::default());
    let mut paces = [(false, PACE), (true, PACE)];
    loop {
        match inbox.recv_timeout(paces[0].1.wait()) {
            Ok(ToResources::Configure(plan)) => {
                let new =
                    |_: &_| Subject { scope: Err(Unknown::Pending), reader: Default::default() };
                services.configure(&plan, new);
            }
            Ok(ToResources::Scope(slot, scope)) => {
                if let Some(subject) = services.get(&slot) {
                    subject.scope = scope;
                }
            }
            Ok(ToResources::Calm(is_calm)) => {
                let shortest = if is_calm { CALM_RESOURCES_TICK } else { RESOURCES_TICK };
                paces.iter_mut().for_each(|(_, pace)| pace.set_shortest(shortest));
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        for (large, pace) in &mut paces {
            pace.when_due(|now| {
                let mut files = Files::under(&roots);
                for (slot, it) in services.0.iter_mut().filter(|(_, it)| it.is_large() == *large) {
                    let resources = it.reader.read(now, &slot.service, &it.scope, &mut files);
                    // Totals lose nothing if one is dropped.
                    let _ = observer
                        .try_send((slot.clone(), News::Found(Finding::Resources(resources))));
                }
            });
        }
    }
}
