//! Starts the daemon's parts, keeps them to the configuration in force, and stops them.

mod requests;

use std::{sync::Arc, time::SystemTime};

use anyhow::{Result, bail};
use tokio::sync::watch;

use super::{
    Options,
    endpoints::{self, Endpoints},
    forwarding_warning, handover,
    incident_log::IncidentLog,
    installation::Installation,
    pause::{Pause, PauseFile},
    plan::Plan,
    quotas::QuotaHistory,
    replicas::{Replicas, Roster},
    report::Reporter,
    threads::{Command, Threads},
    unparsed::Unparsed,
};
use crate::{
    clock,
    config::{Attach, Config, ConfigError, Source},
    datapath::{Counters, DebugLog, Loaded, Pins, Program, Timing},
    logging,
    privileges::{self, Capability},
    rules::Ids,
};

#[derive(Default)]
struct Reloads {
    done: u64,
    failed: u64,
    /// Why the last one was refused, until one succeeds.
    failure: Option<String>,
}

pub struct Supervisor {
    source: Source,
    /// The configuration as it was given, and the containers and pods that there are.
    written: Arc<Config>,
    roster: Arc<Roster>,
    /// Why the plan is not for that roster.
    roster_failure: Option<String>,
    replicas: Replicas,
    plan: Plan,
    installation: Installation,
    threads: Threads,
    endpoints: Endpoints,
    counters: Arc<Counters>,
    quotas: QuotaHistory,
    reporter: Reporter,
    incidents: IncidentLog,
    unparsed: Unparsed,
    pause: Option<Pause>,
    pause_file: PauseFile,
    started: SystemTime,
    reloads: Reloads,
}

impl Supervisor {
    /// Loads and attaches, starts the threads, and gives up all capabilities but `kept`.
    pub async fn start(
        options: Options,
        config: Config,
        kept: Capability,
    ) -> Result<(Self, Option<DebugLog>, watch::Receiver<Arc<Roster>>)> {
        let incidents = IncidentLog::open(options.state_dir.as_deref(), kept)?;
        let pins = options.pin.as_deref().map(Pins::open).transpose()?;
        let earlier = pins.as_ref().map(Pins::ids).transpose()?.unwrap_or_default();
        let Loaded { mut program, mut gates, counters, samples, open_tiers, debug_log } =
            Program::load_for_daemon(
                options.mode,
                pins.as_ref().map(Pins::reusable_maps).unwrap_or_default(),
            )?;
        let (hooks, feed) = match program.load_timing() {
            Ok(Timing { hooks, feed }) => (Ok(hooks), Some(feed)),
            Err(error) => (Err(error), None),
        };
        let (written, roster) = (Arc::new(config), Arc::<Roster>::default());
        let (replicas, rosters) = Replicas::start(&mut program, &options.source, &written, kept)?;
        let (plan, compiled) = Plan::compile(roster.applied_to(&written), &earlier)?;
        let endpoints = Endpoints::start(program.judge()?, kept)?;
        let bound = endpoints.prepare(&plan, &roster)?;
        let (pause_file, recalled) =
            (PauseFile::beside(&options.socket), handover::recall(pins.as_ref(), &plan));
        let pause = pause_file.load();
        if pause.is_none() {
            handover::carry_gates(&recalled, &plan, &mut gates)?;
        }
        let installation =
            Installation::new(program, hooks, pins, options.mode, (&plan, &compiled), &counters)?;
        drop(compiled);
        let counters = Arc::new(counters);
        let threads = Threads::start(gates, counters.clone(), samples, feed, open_tiers, kept)?;
        privileges::keep_only(kept)?;
        logging::start_writer();
        let mut supervisor = Self {
            source: options.source,
            written,
            roster,
            roster_failure: None,
            replicas,
            plan,
            installation,
            threads,
            endpoints,
            counters,
            quotas: QuotaHistory::default(),
            reporter: Reporter::default(),
            incidents,
            unparsed: Unparsed::default(),
            pause: None,
            pause_file,
            started: SystemTime::now(),
            reloads: Reloads::default(),
        };
        supervisor.set_pause(pause).await?;
        let memories = supervisor.installation.memories();
        let capacities = supervisor.incidents.capacities();
        supervisor.command(Command::Resume { memories, recalled, capacities }).await?;
        supervisor.adopt_plan(&earlier, bound).await;
        supervisor.watch_unparsed();
        supervisor.announce();
        supervisor.replicas.configure(&supervisor.written);
        Ok((supervisor, debug_log, rosters))
    }

    /// Tells everything else of a plan that the kernel has. `earlier` says whose counts are in the maps.
    async fn adopt_plan(&mut self, earlier: &Ids, bound: endpoints::Prepared) {
        let cleared =
            self.plan.newcomers(earlier).try_for_each(|id| self.counters.reset_service(id));
        let counted = self.quotas.configure(clock::now(), &self.plan, earlier, &self.counters);
        self.endpoints.commit(bound).await;
        let told = self.threads.configure(&self.plan).await;
        self.installation.time(&self.plan.config);
        self.tell_of_timing();
        self.reporter.forget();
        if let Err(error) = cleared.and(counted).and(told) {
            log::error!("{error:#}");
        }
    }

    fn announce(&self) {
        for service in &self.written.services {
            let (name, ports, law) =
                (&service.name, crate::text::list(&service.ports), service.law);
            let dry_run = if service.dry_run { ", as a dry run that refuses nothing" } else { "" };
            log::info!("service {name}: protecting {ports} with the {law} law{dry_run}");
        }
        if let Some(warning) = forwarding_warning(&self.plan.config) {
            log::warn!("{warning}");
        }
    }

    async fn command(&mut self, command: Command) -> Result<()> {
        self.reporter.forget();
        self.threads.command(command).await
    }

    async fn reload(&mut self) -> Result<()> {
        let written = self.source.load()?;
        if written.interfaces.is_empty() && written.has_service(Attach::Host) {
            bail!(ConfigError("it names no interface; add `interfaces = [\"eth0\"]`".into()));
        }
        if written.has_service(Attach::Inside) && !self.replicas.is_running() {
            bail!(ConfigError(
                "`attach = \"inside\"` takes capabilities that the daemon has given up; restart it"
                    .into()
            ));
        }
        self.put_in_force(self.roster.applied_to(&written), &self.roster.clone()).await?;
        let earlier = std::mem::replace(&mut self.written, Arc::new(written));
        self.replicas.configure(&self.written);
        self.reloads.done += 1;
        if self.written == earlier {
            log::info!("reloaded the configuration, which has not changed");
        } else {
            log::info!("reloaded the configuration");
            self.announce();
        }
        Ok(())
    }

    /// Protects the containers and pods that there are now.
    pub async fn adopt_roster(&mut self, roster: Arc<Roster>) {
        let config = roster.applied_to(&self.written);
        let is_in_force = config == *self.plan.config;
        let outcome = if is_in_force { Ok(()) } else { self.put_in_force(config, &roster).await };
        self.roster_failure =
            outcome.err().map(|error| format!("cannot protect the replicas: {error:#}"));
        match &self.roster_failure {
            Some(why) => log::error!("{why}"),
            None => self.roster = roster,
        }
    }

    async fn put_in_force(&mut self, config: Config, roster: &Roster) -> Result<()> {
        let (plan, compiled) = Plan::compile(config, &self.plan.ids)?;
        let bound = self.endpoints.prepare(&plan, roster)?;
        let prepared = self.installation.prepare(&plan, &compiled)?;
        // A new service may get the slot of one that goes, and must not meet that one's gate.
        let held = self.command(Command::HoldOpen(plan.newcomers(&self.plan.ids).collect())).await;
        if let Err(error) = held.and_then(|()| self.installation.commit(prepared)) {
            return self.command(Command::HoldOpen(Vec::new())).await.and(Err(error));
        }

        let earlier = std::mem::replace(&mut self.plan, plan);
        self.adopt_plan(&earlier.ids, bound).await;
        self.installation.pin(Some(&self.plan).filter(|plan| plan.ids != earlier.ids));
        Ok(())
    }

    pub fn repair_links(&mut self, changed: bool) {
        self.installation.repair_links(changed);
        self.tell_of_timing();
    }

    fn tell_of_timing(&mut self) {
        if let Some(attached) = self.installation.timed.take_news() {
            self.threads.tell_of_timing(attached);
        }
    }

    fn watch_unparsed(&mut self) {
        let (now, has_warned) = (clock::now(), self.unparsed.warning().is_some());
        if self.unparsed.is_due(now)
            && let Ok(unparsed) = self.counters.unparsed()
        {
            self.unparsed.note(now, unparsed, self.installation.links.received_packets());
        }
        if let Some(warning) = self.unparsed.warning().filter(|_| !has_warned) {
            log::warn!("{warning}");
        }
    }

    async fn log_incidents(&mut self) -> Result<()> {
        let findings = self.threads.findings().await?;
        let notes =
            if findings.episodes.is_empty() { Ok(Vec::new()) } else { self.threads.notes().await };
        self.incidents
            .take_in(findings, &notes.unwrap_or_default(), |it| self.endpoints.routes(it));
        Ok(())
    }

    /// What has to be done a few times a second. Fails if the daemon cannot go on.
    pub async fn do_chores(&mut self) -> Result<()> {
        // What a late thread has found is collected the next time.
        let _ = self.log_incidents().await;
        self.repair_links(false);
        self.quotas.mark(clock::now(), &self.counters);
        self.watch_unparsed();
        if !self.threads.are_alive() || !self.replicas.are_alive() || !self.endpoints.are_alive() {
            bail!("a thread of the daemon has crashed; everything is admitted");
        }
        Ok(())
    }

    /// The ticks so far, if the control thread answers.
    pub async fn ticks(&self) -> Option<u64> {
        self.threads.report().await.ok().map(|report| report.ticks)
    }

    pub async fn stop(mut self) {
        // Once while the routes' counts are there, and once for the episodes that stopping ends.
        let _ = self.log_incidents().await;
        self.endpoints.commit(endpoints::Prepared::default()).await;
        // A pinned program stays attached, and only the law's gates are to stand.
        let _ = self.command(Command::Stop).await;
        let _ = self.log_incidents().await;
        self.replicas.stop();
        self.installation.leave();
        self.incidents.close();
    }
}
