//! The survey thread: work that grows with the number of processes or sockets, paced to stay cheap.

use std::{
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use super::evict::{Closed, Evictor};
use crate::{
    clock,
    config::{Config, Service},
    control::eviction,
    datapath::OpenTiers,
    signals::{
        Host,
        census::{Census, Counter},
        site::{Locator, Site},
    },
};

/// The least time between locating the services, and between counts.
const PERIODS: [Duration; 2] = [Duration::from_millis(500), Duration::from_millis(250)];
/// Each of the two kinds of work waits this many times as long as it took: half a percent of a core.
const PACE: u32 = 200;
/// But never longer than this, or what is known of a large host would be too old to use.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

pub enum Order {
    Configure(Arc<Config>),
    Evict(String, eviction::Order),
}

pub enum Finding {
    Site(Result<Site, String>),
    Census(Census),
    Closed(Closed),
}

/// Each with the name of its service.
pub type Findings = Vec<(String, Finding)>;

struct Subject {
    config: Service,
    locator: Locator,
    site: Option<Result<Site, String>>,
    counter: Counter,
    evictor: Evictor,
}

struct Surveyor {
    subjects: Vec<Subject>,
    host: Host,
    open_tiers: OpenTiers,
    findings: Findings,
    /// When to locate the services next, and when to count.
    due: [Duration; 2],
    /// What each last cost.
    costs: [Duration; 2],
}

pub fn spawn(
    orders: Receiver<Order>,
    deliver: impl Fn(Findings) -> bool + Send + 'static,
    open_tiers: OpenTiers,
) -> std::io::Result<JoinHandle<()>> {
    let mut surveyor = Surveyor {
        subjects: Vec::new(),
        host: Host::default(),
        open_tiers,
        findings: Vec::new(),
        due: Default::default(),
        costs: Default::default(),
    };
    thread::Builder::new().name("survey".into()).spawn(move || {
        loop {
            match orders
                .recv_timeout(surveyor.due[0].min(surveyor.due[1]).saturating_sub(clock::now()))
            {
                Ok(Order::Configure(config)) => surveyor.configure(&config),
                Ok(Order::Evict(name, order)) => surveyor.evict(name, order),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            surveyor.when_due(0, Surveyor::locate);
            surveyor.when_due(1, Surveyor::count);
            let findings = std::mem::take(&mut surveyor.findings);
            if !findings.is_empty() && !deliver(findings) {
                return;
            }
        }
    })
}

impl Surveyor {
    fn configure(&mut self, config: &Config) {
        let mut earlier = std::mem::take(&mut self.subjects);
        for service in &config.services {
            let known = earlier.iter().position(|subject| subject.config.name == service.name);
            let (locator, counter, evictor) = match known.map(|at| earlier.swap_remove(at)) {
                Some(Subject { locator, counter, evictor, .. }) => (locator, counter, evictor),
                None => Default::default(),
            };
            self.subjects.push(Subject {
                config: service.clone(),
                locator,
                site: None,
                counter,
                evictor,
            });
        }
        self.host.focus(config.services.iter());
        self.due = Default::default();
    }

    fn when_due(&mut self, which: usize, work: fn(&mut Self, Duration)) {
        let (now, cpu) = (clock::now(), clock::thread_cpu());
        if now >= self.due[which] {
            work(self, now);
            // One costly round, such as a search for a new listener's process, is no reason to slow down.
            let cost = clock::thread_cpu() - cpu;
            let usual = std::mem::replace(&mut self.costs[which], cost).min(cost);
            self.due[which] = clock::now() + (usual * PACE).clamp(PERIODS[which], LONGEST_WAIT);
        }
    }

    fn locate(&mut self, now: Duration) {
        for subject in &mut self.subjects {
            let site = subject.locator.locate(now, &subject.config, &mut self.host);
            if subject.site.as_ref() != Some(&site) {
                self.findings.push((subject.config.name.clone(), Finding::Site(site.clone())));
                subject.site = Some(site);
            }
        }
        let sites = self.subjects.iter().filter_map(|subject| subject.site.as_ref()?.as_ref().ok());
        self.host.namespaces.keep_only(sites.map(|site| &site.namespace));
    }

    fn count(&mut self, _: Duration) {
        for Subject { config, site, counter, evictor, .. } in &mut self.subjects {
            let mut review = evictor.review(&config.evict, &self.open_tiers);
            let census = match site {
                Some(Ok(site)) => {
                    counter.count(config, site, &mut self.host, |socket| review.consider(socket))
                }
                _ => Census::default(),
            };
            review.finish();
            if census.sockets.is_some() || census.threads.is_some() || census.run_queue.is_some() {
                self.findings.push((config.name.clone(), Finding::Census(census)));
            }
            if !config.evict.is_empty() {
                self.findings.push((config.name.clone(), Finding::Closed(evictor.closed())));
            }
        }
    }

    fn evict(&mut self, name: String, order: eviction::Order) {
        let subject = self.subjects.iter_mut().find(|subject| subject.config.name == name);
        if let Some(Subject { config, site: Some(Ok(site)), evictor, .. }) = subject {
            evictor.close(config, order, self.host.namespaces.diag(&site.namespace));
            self.findings.push((name, Finding::Closed(evictor.closed())));
        }
    }
}
