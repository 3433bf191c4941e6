//! All that the control thread owns: every service's state, the pause and the overrides.

use std::{sync::mpsc, time::Duration};

use anyhow::{Result, bail};
use shedder_common::Tier;

use super::{
    pause::Pause,
    plan::Plan,
    quotas::QuotaHistory,
    service::{Override, ServiceState},
    snapshot,
    survey::{Findings, Order},
};
use crate::{
    clock::{self, Deadline},
    config::{ConfigError, SignalKind},
    datapath::Dials,
    rules::Ids,
    signals::Host,
    status::{self, Status},
    text,
};

pub struct Ticker {
    dials: Dials,
    ids: Ids,
    host: Host,
    services: Vec<ServiceState>,
    quotas: QuotaHistory,
    orders: mpsc::Sender<Order>,
    pause: Option<Pause>,
    /// The override of all services, for those that a reload adds.
    overall: Option<Override>,
    ticks: u64,
    late_ticks: u64,
}

impl Ticker {
    /// `ids` says whose counts are already in the maps.
    pub fn new(dials: Dials, ids: Ids, orders: mpsc::Sender<Order>) -> Self {
        let (host, quotas) = (Host::default(), QuotaHistory::default());
        Self {
            dials,
            ids,
            host,
            services: Vec::new(),
            quotas,
            orders,
            pause: None,
            overall: None,
            ticks: 0,
            late_ticks: 0,
        }
    }

    pub fn tick(&mut self, now: Duration, is_late: bool) {
        self.ticks += 1;
        self.late_ticks += u64::from(is_late);
        if self.pause.is_some_and(|pause| pause.until.is_some_and(|until| now >= until.at)) {
            self.set_pause(None);
        }
        // The kernel may add samples as fast as they are taken.
        for sample in std::iter::from_fn(|| self.dials.next_sample()).take(4096) {
            if let Some(state) = self
                .services
                .iter_mut()
                .find(|state| state.id.index() == usize::from(sample.service))
            {
                state.take_sample(&sample);
            }
        }
        for state in &mut self.services {
            // A gate that cannot be renewed lapses, which admits everything.
            match state.tick(now, &mut self.dials, &mut self.host, self.pause.is_some()) {
                Ok(Some(order)) => {
                    _ = self.orders.send(Order::Evict(state.config.name.clone(), order))
                }
                Ok(None) => {}
                Err(error) => log::error!("service {}: {error:#}", state.config.name),
            }
        }
        self.quotas.tick(now, &self.dials);
    }

    /// Takes on a new configuration. Services keep their state by name.
    pub fn configure(&mut self, plan: Plan) -> Result<()> {
        let now = clock::now();
        let mut earlier = std::mem::take(&mut self.services);
        for gone in
            earlier.iter().filter(|state| !plan.ids.services.contains_key(&state.config.name))
        {
            self.dials.open_gate(gone.id)?;
        }
        for config in &plan.config.services {
            let id = plan.ids.service(&config.name);
            if !self.ids.services.contains_key(&config.name) {
                self.dials.reset_service(id)?;
            }
            let mut state = match earlier.iter().position(|state| state.config.name == config.name)
            {
                Some(at) => earlier.swap_remove(at),
                None => ServiceState::new(
                    now,
                    id,
                    config.clone(),
                    self.dials.counters(id)?,
                    self.overall,
                ),
            };
            state.reconfigure(config);
            self.services.push(state);
        }
        self.quotas.configure(now, &plan, &self.ids, &mut self.dials)?;
        self.host.focus(plan.config.services.iter());
        self.ids = plan.ids;
        let _ = self.orders.send(Order::Configure(plan.config));
        self.enforce();
        Ok(())
    }

    pub fn take_findings(&mut self, findings: Findings) {
        let now = clock::now();
        for (name, finding) in findings {
            if let Some(state) = self.services.iter_mut().find(|state| state.config.name == name) {
                state.take_finding(now, finding);
            }
        }
        let sites = self.services.iter().filter_map(|state| state.sensor.site());
        self.host.namespaces.keep_only(sites.map(|site| &site.namespace));
    }

    /// Puts a change into effect without waiting for the next tick.
    fn enforce(&mut self) {
        for state in &mut self.services {
            if let Err(error) = state.enforce(clock::now(), &mut self.dials, self.pause.is_some()) {
                log::error!("service {}: {error:#}", state.config.name);
            }
        }
    }

    fn named(&mut self, name: Option<&str>) -> Result<impl Iterator<Item = &mut ServiceState>> {
        let is_named =
            move |state: &ServiceState| name.is_none_or(|name| name == state.config.name);
        if !self.services.iter().any(is_named) {
            let (name, known) = (name.unwrap_or_default(), text::list(self.ids.services.keys()));
            bail!(ConfigError(format!("there is no service {name:?}; the daemon has {known}")));
        }
        Ok(self.services.iter_mut().filter(move |state| is_named(state)))
    }

    pub fn set_override(
        &mut self,
        service: Option<String>,
        wanted: Option<(Tier, Duration)>,
    ) -> Result<String> {
        let new = wanted.map(|(keep, lasting)| Override { keep, until: Deadline::after(lasting) });
        self.named(service.as_deref())?.for_each(|state| state.overridden = new);
        if service.is_none() {
            self.overall = new;
        }
        let whose =
            service.map_or_else(|| "every service".into(), |name| format!("service {name}"));
        let mut done = match wanted {
            Some((keep, lasting)) => {
                format!(
                    "keep-tier {} for {whose}, for {}",
                    keep.index(),
                    humantime::format_duration(lasting)
                )
            }
            None => format!("cleared for {whose}"),
        };
        if self.pause.is_some() {
            done += "; the daemon is paused, and admits everything until `shedder resume`";
        }
        log::info!("override: {done}");
        self.enforce();
        Ok(done)
    }

    pub fn set_pause(&mut self, pause: Option<Pause>) -> String {
        let done = match pause.map(|pause| pause.until) {
            Some(Some(until)) => {
                format!("paused: admitting everything until {}", status::timestamp(until.shown))
            }
            Some(None) => "paused: admitting everything until `shedder resume`".into(),
            None => "resumed".into(),
        };
        if std::mem::replace(&mut self.pause, pause).is_some() || pause.is_some() {
            log::info!("{done}");
        }
        self.enforce();
        done
    }

    pub fn report(
        &mut self,
        service: Option<String>,
        name: &str,
        value: f64,
        lasting: Duration,
    ) -> Result<String> {
        let name = name.strip_prefix("app.").unwrap_or(name);
        let is_it = |kind: &SignalKind| matches!(kind, SignalKind::App(known) if known == name);
        let mut takers = self
            .named(service.as_deref())?
            .filter(|state| state.config.has_signal(is_it))
            .peekable();
        if takers.peek().is_none() {
            bail!(ConfigError(format!(
                "no such service has the signal app.{name}; add `app.{name} = {{ limit = … }}` to its [service.signals]"
            )));
        }
        takers.for_each(|state| state.sensor.report(name, value, clock::now() + lasting));
        Ok(String::new())
    }

    pub fn ticks(&self) -> u64 {
        self.ticks
    }

    pub fn snapshot(&self) -> Result<Status> {
        let now = clock::now();
        let service = |state: &ServiceState| {
            Ok(snapshot::service(now, state, &self.dials.counters(state.id)?))
        };
        let services: Vec<_> = self.services.iter().map(service).collect::<Result<_>>()?;
        let warnings = services.iter().flat_map(|service| {
            service.warnings.iter().map(|warning| format!("service {}: {warning}", service.name))
        });
        Ok(Status {
            paused: self.pause.is_some(),
            paused_until: self
                .pause
                .and_then(|pause| pause.until)
                .map(|until| status::timestamp(until.shown)),
            warnings: warnings.collect(),
            services,
            groups: self.quotas.status(now, &self.dials)?,
            unparsed: self.dials.unparsed()?,
            ticks: self.ticks,
            late_ticks: self.late_ticks,
            tick_cpu_seconds: clock::thread_cpu().as_secs_f64(),
            ..Status::default()
        })
    }

    /// Opens every gate and controls nothing from now on.
    pub fn stop(&mut self) {
        for state in self.services.drain(..) {
            // If this fails, the lease lapses.
            let _ = self.dials.open_gate(state.id);
        }
    }
}
