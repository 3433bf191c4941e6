//! Owns the program, its links and the configuration, and carries out requests.

use std::time::SystemTime;

use anyhow::{Context, Result, bail};

use super::{
    Options, forwarding_warning,
    links::Links,
    pause::{Pause, PauseFile},
    plan::Plan,
    reflect::Reflection,
    survey, tick,
    ticker::Ticker,
};
use crate::{
    config::{Config, ConfigError, Source},
    ctl::{Request, Response},
    datapath::{DebugLog, Loaded, Pins, Program},
    explain, logging,
    privileges::{self, Capability},
    status::{self, Status},
};

pub struct Supervisor {
    source: Source,
    plan: Plan,
    program: Program,
    links: Links,
    pins: Option<Pins>,
    tick: tick::Handle,
    survey: std::thread::JoinHandle<()>,
    pause_file: PauseFile,
    reflection: Reflection,
    started: SystemTime,
    reloads: u64,
    failed_reloads: u64,
    /// Why the last reload was refused, until one succeeds.
    reload_failure: Option<String>,
    last_ticks: u64,
}

impl Supervisor {
    /// Loads and attaches, gives up all capabilities but `kept`, and only then starts threads.
    pub async fn start(
        options: Options,
        config: Config,
        kept: Capability,
    ) -> Result<(Self, Option<DebugLog>)> {
        let mut pins = options.pin.as_deref().map(Pins::open).transpose()?;
        let earlier = pins.as_ref().map(Pins::ids).transpose()?.unwrap_or_default();
        let Loaded { mut program, dials, open_tiers, debug_log } = Program::load(pins.as_ref())?;
        let (plan, compiled) = Plan::compile(config, &earlier)?;
        program.install(&compiled)?;
        let mut reflection = Reflection::default();
        reflection.provide_for(&plan.config)?;

        let mut links = Links::new(options.mode);
        links.commit(links.prepare(&plan.config.interfaces, &program, pins.as_ref())?, &program)?;
        if let Some(pins) = &mut pins {
            pins.keep_links(links.attached())?;
            pins.keep_counters(&dials)?;
        }
        let pause_file = PauseFile::beside(&options.socket);
        let (orders, survey_inbox) = std::sync::mpsc::channel();
        let mut ticker = Ticker::new(dials, earlier, orders);
        ticker.set_pause(pause_file.load());
        ticker.configure(plan.clone())?;
        pins.as_mut().map(|pins| pins.record(&plan.ids)).transpose()?;

        let tick = tick::spawn(ticker, || privileges::keep_only(kept))?;
        logging::start_writer();
        let survey = survey::spawn(survey_inbox, tick.findings_sink(), open_tiers)?;
        let supervisor = Self {
            source: options.source,
            plan,
            program,
            links,
            pins,
            tick,
            survey,
            pause_file,
            reflection,
            started: SystemTime::now(),
            reloads: 0,
            failed_reloads: 0,
            reload_failure: None,
            last_ticks: 0,
        };
        supervisor.announce();
        Ok((supervisor, debug_log))
    }

    fn announce(&self) {
        for service in &self.plan.config.services {
            let (name, ports, law) =
                (&service.name, crate::text::list(&service.ports), service.law);
            let dry_run = if service.dry_run { ", in dry-run" } else { "" };
            log::info!("service {name}: protecting {ports} with the {law} law{dry_run}");
        }
        if let Some(warning) = forwarding_warning(&self.plan.config) {
            log::warn!("{warning}");
        }
    }

    pub async fn answer(&mut self, request: Request) -> Response {
        self.carry_out(request).await.unwrap_or_else(|error| match error.is::<ConfigError>() {
            true => Response::Refused(format!("{error:#}")),
            false => Response::Failed(format!("{error:#}")),
        })
    }

    async fn carry_out(&mut self, request: Request) -> Result<Response> {
        let done = match request {
            Request::Status => return Ok(Response::Status(Box::new(self.status().await?))),
            Request::Explain(question) => {
                return Ok(Response::Explanation(explain::explain(&self.plan.config, &question)?));
            }
            Request::Override { keep_tier, lasting, service } => {
                self.tick
                    .call(move |ticker| ticker.set_override(service, Some((keep_tier, lasting))))
                    .await??
            }
            Request::ClearOverride { service } => {
                self.tick.call(|ticker| ticker.set_override(service, None)).await??
            }
            Request::Report { name, value, lasting, service } => {
                self.tick
                    .call(move |ticker| ticker.report(service, &name, value, lasting))
                    .await??
            }
            Request::Pause { lasting } => self.set_pause(Some(Pause::lasting(lasting))).await?,
            Request::Resume => self.set_pause(None).await?,
            Request::Reload => {
                let outcome = self.reload().await.context("the configuration was not reloaded");
                self.reload_failure = outcome.as_ref().err().map(|error| format!("{error:#}"));
                if let Some(why) = &self.reload_failure {
                    self.failed_reloads += 1;
                    log::error!("{why}");
                }
                outcome?
            }
        };
        Ok(Response::Done(done))
    }

    async fn set_pause(&mut self, pause: Option<Pause>) -> Result<String> {
        // The kill switch works first, whatever becomes of the file.
        let done = self.tick.call(move |ticker| ticker.set_pause(pause)).await?;
        self.pause_file
            .store(pause)
            .with_context(|| format!("{done}, but a restart will undo that"))?;
        Ok(done)
    }

    async fn reload(&mut self) -> Result<String> {
        let config = self.source.load()?;
        if config.interfaces.is_empty() {
            bail!(ConfigError("it names no interface; add `interfaces = [\"eth0\"]`".into()));
        }
        let (plan, compiled) = Plan::compile(config, &self.plan.ids)?;
        let change = self.links.prepare(&plan.config.interfaces, &self.program, None)?;
        self.reflection.provide_for(&plan.config)?;

        // Gates of reused slots open before the new rules can reach them.
        let next = plan.clone();
        self.tick.call(|ticker| ticker.configure(next)).await??;
        if let Err(error) = self.program.install(&compiled) {
            let current = self.plan.clone();
            self.tick.call(|ticker| ticker.configure(current)).await??;
            return Err(error);
        }
        self.links.commit(change, &self.program)?;
        let (is_renamed, is_changed) = (plan.ids != self.plan.ids, plan.config != self.plan.config);
        self.plan = plan;
        self.reloads += 1;
        self.pin(is_renamed);
        log::info!(
            "reloaded the configuration{}",
            if is_changed { "" } else { ", which has not changed" }
        );
        if is_changed {
            self.announce();
        }
        Ok("reloaded".into())
    }

    fn pin(&mut self, with_names: bool) {
        let Some(pins) = &mut self.pins else { return };
        let names = if with_names { pins.record(&self.plan.ids) } else { Ok(()) };
        if let Err(error) = names.and_then(|()| pins.keep_links(self.links.attached())) {
            log::warn!("a restart will not be seamless: {error:#}");
        }
    }

    async fn status(&mut self) -> Result<Status> {
        self.follow_links(false);
        let mut status = self.tick.call(|ticker| ticker.snapshot()).await??;
        let own = self
            .links
            .warnings()
            .chain(forwarding_warning(&self.plan.config))
            .chain(self.reload_failure.clone());
        status.warnings.splice(0..0, own);
        Ok(Status {
            version: env!("CARGO_PKG_VERSION").into(),
            started: status::timestamp(self.started),
            interfaces: self.links.status(),
            reloads: self.reloads,
            failed_reloads: self.failed_reloads,
            dropped_log_lines: logging::dropped_lines(),
            ..status
        })
    }

    /// `changed` says that the kernel reported a change to some interface.
    pub fn follow_links(&mut self, changed: bool) {
        if self.links.follow(&self.program, changed) {
            self.pin(false);
        }
    }

    pub fn threads_are_alive(&self) -> bool {
        self.tick.is_alive() && !self.survey.is_finished()
    }

    /// Whether the control thread has ticked since this was last asked.
    pub async fn has_ticked(&mut self) -> bool {
        let ticks = self.tick.call(|ticker| ticker.ticks()).await.unwrap_or(self.last_ticks);
        std::mem::replace(&mut self.last_ticks, ticks) != ticks
    }

    pub async fn stop(mut self) {
        // A pinned program stays attached, and need not wait for its lease to lapse.
        let _ = self.tick.call(Ticker::stop).await;
        if self.pins.is_some() {
            self.reflection.leave_on();
            log::info!("stopping; the pinned program stays attached and admits everything");
        } else {
            drop(self.links);
            log::info!("detached");
        }
    }
}
