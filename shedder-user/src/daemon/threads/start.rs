//! Starting the threads, and the supervisor's end of their channels.

use std::{
    sync::{
        Arc,
        mpsc::{self, Sender, SyncSender},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::sync::{
    mpsc::{UnboundedSender, unbounded_channel},
    oneshot,
};

use super::{
    control::{Control, Outlets},
    discovery::Discovery,
    mailbox::{self, Mailbox},
    messages::{
        Command, ControlReport, Findings, Notes, ToControl, ToDiscovery, ToObserver, ToResources,
    },
    observer::Observer,
    priority, resources, scraper,
};
use crate::{
    daemon::plan::{Plan, Slot},
    datapath::{Counters, Gates, OpenTiers, Samples, TimingFeed},
    engine::Known,
    privileges::{self, Capability},
};

/// Messages that may wait for a thread: a few for each service.
const QUEUE: usize = 8 * shedder_common::MAX_SERVICES;
/// All of a stack is resident once it is locked, so it is kept small.
const STACK_BYTES: usize = 512 << 10;

pub struct Threads {
    control: SyncSender<ToControl>,
    observer: Mailbox<ToObserver>,
    resources: Sender<ToResources>,
    discovery: SyncSender<ToDiscovery>,
    scraper: UnboundedSender<Plan>,
    handles: [JoinHandle<()>; 5],
}

/// Starts a thread that does `prepare` with the daemon's first privileges, and `work` with only `kept`.
pub fn spawn(
    name: &str,
    kept: Capability,
    prepare: fn(),
    work: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    let (tell, outcome) = mpsc::channel();
    let builder = thread::Builder::new().name(name.into()).stack_size(STACK_BYTES);
    let handle = builder.spawn(move || {
        prepare();
        let dropped = privileges::keep_only(kept);
        let may_work = dropped.is_ok();
        if tell.send(dropped).is_ok() && may_work {
            work();
        }
    })?;
    outcome.recv()?.map(|()| handle)
}

fn prepare_control() {
    priority::make_real_time();
    if let Err(error) = priority::lock_memory() {
        log::info!("memory is not locked ({error}); that takes CAP_IPC_LOCK or a higher limit");
    }
}

async fn answer<T>(reply: oneshot::Receiver<T>, thread: &str) -> Result<T> {
    // If the thread has gone, the reply was dropped.
    let answer = tokio::time::timeout(Duration::from_secs(2), reply).await;
    answer
        .ok()
        .and_then(Result::ok)
        .with_context(|| format!("the {thread} thread does not answer; everything is admitted"))
}

impl Threads {
    /// They do nothing until they are given a plan.
    pub fn start(
        gates: Gates,
        counters: Arc<Counters>,
        samples: Samples,
        timing: Option<TimingFeed>,
        open_tiers: OpenTiers,
        kept: Capability,
    ) -> Result<Self> {
        let (control, control_inbox) = mpsc::sync_channel(QUEUE);
        let (observer, observer_inbox) = mailbox::channel()?;
        let (news, news_inbox) = mpsc::sync_channel(QUEUE);
        let (resources, resources_inbox) = mpsc::channel();
        let (discovery, discovery_inbox) = mpsc::sync_channel(QUEUE);

        let controlling = Control::new(Outlets {
            gates,
            memories: None,
            observer: news.clone(),
            observer_inbox: observer.clone(),
            discovery: discovery.clone(),
        });
        let observing = Observer::new(counters, samples, timing, news_inbox);
        let (rounds, pacing) = (control.clone(), resources.clone());
        let discovering = Discovery::new(open_tiers, news.clone(), resources.clone());
        let ((scraper, plans), scraped) = (unbounded_channel(), control.clone());
        let scraping =
            move || match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => scraper::run(&runtime, plans, &scraped),
                Err(error) => log::error!("cannot start the scraper: {error}"),
            };
        let handles = [
            spawn("tick", kept, prepare_control, move || controlling.run(&control_inbox))?,
            spawn(
                "observer",
                kept,
                || _ = priority::raise(),
                move || _ = observing.run(&observer_inbox, &rounds, &pacing),
            )?,
            spawn("resources", kept, || {}, move || resources::run(&resources_inbox, &news))?,
            spawn("discovery", kept, || {}, move || discovering.run(&discovery_inbox))?,
            spawn("scraper", kept, || {}, scraping)?,
        ];
        Ok(Self { control, observer, resources, discovery, scraper, handles })
    }

    /// Returns once the command is in force.
    pub async fn command(&self, command: Command) -> Result<()> {
        let (done, reply) = oneshot::channel();
        let _ = self.control.try_send(ToControl::Command(command, done));
        answer(reply, "control").await
    }

    pub async fn configure(&self, plan: &Plan) -> Result<()> {
        // In this order, so that each knows a new service before it hears of it from the next.
        self.observer.send(ToObserver::Configure(plan.clone()));
        let _ = self.resources.send(ToResources::Configure(plan.clone()));
        let done = self.command(Command::Configure(plan.clone())).await;
        let _ = self.notes().await;
        let _ = self.discovery.send(ToDiscovery::Configure(plan.clone()));
        let _ = self.scraper.send(plan.clone());
        done
    }

    pub fn tell_of_timing(&self, attached: Known<()>) {
        self.observer.send(ToObserver::Timing(attached));
    }

    pub async fn report(&self) -> Result<ControlReport> {
        let (tell, reply) = oneshot::channel();
        let _ = self.control.try_send(ToControl::Describe(tell));
        answer(reply, "control").await
    }

    pub async fn findings(&self) -> Result<Findings> {
        let (tell, reply) = oneshot::channel();
        let _ = self.control.try_send(ToControl::Collect(tell));
        answer(reply, "control").await
    }

    pub async fn notes(&self) -> Result<Vec<(Slot, Notes)>> {
        let (tell, reply) = oneshot::channel();
        self.observer.send(ToObserver::Describe(tell));
        answer(reply, "observer").await
    }

    pub fn are_alive(&self) -> bool {
        !self.handles.iter().any(JoinHandle::is_finished)
    }
}
