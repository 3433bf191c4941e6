//! Carrying out what an operator asks over the control socket.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use shedder_common::Tier;

use super::Supervisor;
use crate::{
    clock::{self, Deadline},
    config::{ConfigError, Scrape, SignalKind},
    daemon::{
        forwarding_warning, pause::Pause, plan::Slot, selection::Selection, summary,
        threads::Command,
    },
    explain, logging,
    serve::ctl::{Request, Response},
    status::{self, Status},
};

impl Supervisor {
    pub async fn answer(&mut self, request: Request) -> Response {
        self.carry_out(request).await.unwrap_or_else(|error| match error.is::<ConfigError>() {
            true => Response::Refused(format!("{error:#}")),
            false => Response::Failed(format!("{error:#}")),
        })
    }

    async fn carry_out(&mut self, request: Request) -> Result<Response> {
        let done = match request {
            Request::Status => return Ok(Response::Status(Box::new(self.status().await?))),
            Request::Incidents => {
                self.log_incidents().await?;
                return Ok(Response::Incidents(self.incidents.list()));
            }
            Request::Explain(question) => {
                return Ok(Response::Explanation(explain::explain(
                    &self.roster.seen_from_outside(&self.written),
                    &question,
                )?));
            }
            Request::Override { keep_tier, lasting, service, replica } => {
                self.set_override(Selection { service, replica }, Some((keep_tier, lasting)))
                    .await?
            }
            Request::ClearOverride { service, replica } => {
                self.set_override(Selection { service, replica }, None).await?
            }
            Request::Report { name, value, lasting, service, replica } => self
                .report(Selection { service, replica }, &name, value, lasting)
                .await
                .map(|()| String::new())?,
            Request::Pause { lasting } => self.store_pause(Some(Pause::lasting(lasting))).await?,
            Request::Resume => self.store_pause(None).await?,
            Request::Reload => {
                let outcome = self.reload().await.context("the configuration was not reloaded");
                self.reloads.failure = outcome.as_ref().err().map(|error| format!("{error:#}"));
                if let Some(why) = &self.reloads.failure {
                    self.reloads.failed += 1;
                    log::error!("{why}");
                }
                outcome.map(|()| "reloaded".into())?
            }
        };
        Ok(Response::Done(done))
    }

    async fn set_override(
        &mut self,
        whose: Selection,
        wanted: Option<(Tier, Duration)>,
    ) -> Result<String> {
        whose.check(&self.written, &self.plan.slots)?;
        let mut done = match wanted {
            Some((keep, lasting)) => {
                let lasting = humantime::format_duration(lasting);
                format!("keep-tier {} for {whose}, for {lasting}", keep.index())
            }
            None => format!("cleared for {whose}"),
        };
        if self.pause.is_some() {
            done += "; the daemon is paused, and admits everything until `shedder resume`";
        }
        log::info!("override: {done}");
        let wanted = wanted.map(|(keep, lasting)| (keep, Deadline::after(lasting)));
        self.command(Command::Override { of: whose, wanted }).await.map(|()| done)
    }

    async fn report(
        &mut self,
        of: Selection,
        name: &str,
        value: f64,
        lasting: Duration,
    ) -> Result<()> {
        of.check(&self.written, &self.plan.slots)?;
        let name = name.strip_prefix("app.").unwrap_or(name);
        let is_it = |kind: &SignalKind| matches!(kind, SignalKind::App(known) if known == name);
        let named = || self.plan.slots.iter().filter(|slot| of.has(&slot.service));
        for Slot { service, .. } in named() {
            if let Some(Scrape { page, .. }) = service.scrapes.iter().find(|it| it.signal == name) {
                bail!(ConfigError(format!(
                    "service {} reads app.{name} from {page}; remove its `scrape`, or name another service with --service",
                    service.name
                )));
            }
        }
        if !named().any(|slot| slot.service.has_signal(is_it)) {
            bail!(ConfigError(format!(
                "no such service has the signal app.{name}; add `app.{name} = {{ limit = … }}` to its [service.signals]"
            )));
        }
        let expires = clock::now() + lasting;
        self.command(Command::Report { of, name: name.into(), value, expires }).await
    }

    pub(super) async fn set_pause(&mut self, pause: Option<Pause>) -> Result<String> {
        let done = Pause::describe(pause);
        if self.pause.is_some() || pause.is_some() {
            log::info!("{done}");
        }
        self.command(Command::Pause(pause.is_some())).await?;
        self.pause = pause;
        Ok(done)
    }

    async fn store_pause(&mut self, pause: Option<Pause>) -> Result<String> {
        // The kill switch works first, whatever becomes of the file.
        let done = self.set_pause(pause).await?;
        let stored = self.pause_file.store(pause);
        stored.with_context(|| format!("{done}, but a restart will undo that")).map(|()| done)
    }

    /// How long until a pause ends by itself.
    pub fn pause_left(&self) -> Option<Duration> {
        Some(self.pause?.until?.at.saturating_sub(clock::now()))
    }

    pub async fn end_pause(&mut self) -> Result<()> {
        self.set_pause(None).await.map(drop)
    }

    async fn status(&mut self) -> Result<Status> {
        self.repair_links(false);
        let started = status::timestamp(self.started);
        let mut status =
            self.reporter.status(&self.threads, &self.counters, &self.written, &started).await?;
        status.services.iter_mut().for_each(|it| self.endpoints.describe(it));
        let links = &self.installation.links;
        if links.attached().next().is_none() {
            let on_host = status.services.iter_mut().filter(|it| it.replicas.is_none());
            on_host.for_each(|it| it.summary = summary::DETACHED.into());
        }
        let own = links.warnings().chain(self.installation.timed.warnings());
        let own = own.chain(forwarding_warning(&self.plan.config)).chain(self.unparsed.warning());
        let own =
            own.chain(self.roster.warnings.iter().cloned()).chain(self.roster_failure.clone());
        let own =
            own.chain(self.endpoints.warnings.iter().cloned()).chain(self.incidents.warning());
        status.warnings.splice(0..0, own.chain(self.reloads.failure.clone()));
        Ok(Status {
            version: env!("CARGO_PKG_VERSION").into(),
            started,
            interfaces: links.status(),
            notes: links.notes().collect(),
            unparsed_share: self.unparsed.share(),
            paused: self.pause.is_some(),
            paused_until: self.pause.and_then(|it| Some(status::timestamp(it.until?.shown))),
            groups: self.quotas.status(clock::now(), &self.counters)?,
            reloads: self.reloads.done,
            failed_reloads: self.reloads.failed,
            dropped_log_lines: logging::dropped_lines(),
            ..status
        })
    }
}
