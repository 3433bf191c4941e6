//! The daemon: start-up, and the loop that serves requests, signals and link events.
//!
//! Three threads do the rest: [`tick`] controls, [`survey`] does the slow looking, and one logs.

mod accept;
mod endpoints;
mod evict;
mod forwarding;
mod links;
mod pause;
mod plan;
mod quotas;
mod reflect;
mod service;
mod shed_sources;
mod snapshot;
mod supervisor;
mod survey;
mod tick;
mod ticker;

use std::{
    net::{SocketAddr, TcpListener},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use endpoints::{spawn_control, spawn_debug_log, spawn_metrics};
pub use forwarding::forwarding_warning;
use sd_notify::NotifyState;
use supervisor::Supervisor;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use crate::{
    config::{Config, Mode, Source},
    ctl::{ControlSocket, Request},
    privileges::{self, Capability},
    sockets::interface,
};

pub struct Options {
    pub source: Source,
    pub mode: Mode,
    pub metrics: Option<SocketAddr>,
    pub pin: Option<PathBuf>,
    pub socket: PathBuf,
}

/// Runs until SIGINT or SIGTERM.
pub fn run(options: Options, config: Config) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(serve(options, config))
}

/// What the daemon still needs once the program is loaded.
fn needed_capabilities(options: &Options, config: &Config) -> Capability {
    // Reloads; eviction and `inherit`; finding a listener's processes and their namespace.
    let mut needed = Capability::BPF
        | Capability::NET_ADMIN
        | Capability::SYS_PTRACE
        | Capability::DAC_READ_SEARCH;
    if config.services.iter().any(|service| service.cgroup.is_some()) {
        needed |= Capability::SYS_ADMIN;
    }
    let directory = options
        .socket
        .parent()
        .map(|parent| parent.join("."))
        .and_then(|path| path.metadata().ok());
    if directory.is_some_and(|directory| directory.uid() != rustix::process::geteuid().as_raw()) {
        needed |= Capability::DAC_OVERRIDE;
    }
    needed
}

async fn serve(options: Options, config: Config) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;
    privileges::require(&privileges::TO_LOAD, "loading the XDP program")?;
    let link_changes = interface::Changes::subscribe()?;
    let control = ControlSocket::bind(&options.socket)?;
    let metrics = options.metrics.map(|address| {
        TcpListener::bind(address).with_context(|| {
            format!("cannot serve metrics on {address}; give another --metrics ADDR, or `off`")
        })
    });
    let metrics = metrics.transpose()?;

    let kept = needed_capabilities(&options, &config);
    let (mut supervisor, debug_log) = Supervisor::start(options, config, kept).await?;
    let (requests, mut incoming) = mpsc::channel(1);
    spawn_control(&control, requests.clone())?;
    metrics.map(|listener| spawn_metrics(listener, requests)).transpose()?;
    debug_log.map(spawn_debug_log).transpose()?;
    notify(NotifyState::Ready);

    let watchdog = sd_notify::watchdog_enabled().map(|timeout| timeout / 4);
    let mut chores =
        tokio::time::interval(watchdog.unwrap_or(Duration::MAX).min(Duration::from_millis(500)));
    chores.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let outcome = loop {
        tokio::select! {
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
            _ = hangup.recv() => drop(supervisor.answer(Request::Reload).await),
            Some((request, reply)) = incoming.recv() => drop(reply.send(supervisor.answer(request).await)),
            _ = link_changes.next() => supervisor.follow_links(true),
            _ = chores.tick() => {
                supervisor.follow_links(false);
                if !supervisor.threads_are_alive() {
                    break Err(anyhow!("a thread of the daemon has crashed; everything is admitted"));
                }
                if watchdog.is_some() && supervisor.has_ticked().await {
                    notify(NotifyState::Watchdog);
                }
            }
        }
    };
    notify(NotifyState::Stopping);
    supervisor.stop().await;
    outcome
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        log::warn!("cannot notify the service manager: {error}");
    }
}
