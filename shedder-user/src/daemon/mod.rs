//! The daemon: start-up, and the loop that serves requests, signals and link events.
//!
//! Three threads do the rest: [`tick`] controls, [`survey`] does the slow looking, and one logs.

mod accept;
mod evict;
mod links;
mod pause;
mod quotas;
mod reflect;
mod service;
mod shed_sources;
mod snapshot;
mod supervisor;
mod survey;
mod tick;

use std::{
    net::{SocketAddr, TcpListener},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use sd_notify::NotifyState;
use supervisor::Supervisor;
pub use supervisor::forwarding_warning;
use tokio::{
    io::unix::AsyncFd,
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot},
};

use crate::{
    config::{Config, Mode, Source},
    ctl::{self, ControlSocket, Request, Response},
    datapath::DebugLog,
    metrics,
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

type Requests = mpsc::Sender<(Request, oneshot::Sender<Response>)>;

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

async fn ask(requests: Requests, request: Request) -> Response {
    let (reply, response) = oneshot::channel();
    // If the loop has ended, the reply is dropped and that shows below.
    let _ = requests.send((request, reply)).await;
    response.await.unwrap_or_else(|_| Response::Failed("the daemon is stopping".into()))
}

fn spawn_control(control: &ControlSocket, requests: Requests) -> Result<()> {
    let listener = tokio::net::UnixListener::from_std(control.listener.try_clone()?)?;
    tokio::spawn(accept::bounded(
        move |context| listener.poll_accept(context).map_ok(|(stream, _)| stream),
        // Long enough for a reload that attaches to an interface.
        Duration::from_secs(30),
        move |stream| {
            let requests = requests.clone();
            async move { _ = ctl::serve(stream, async |request| ask(requests, request).await).await }
        },
    ));
    Ok(())
}

fn spawn_metrics(listener: TcpListener, requests: Requests) -> Result<()> {
    listener.set_nonblocking(true)?;
    log::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    let listener = tokio::net::TcpListener::from_std(listener)?;
    tokio::spawn(accept::bounded(
        move |context| listener.poll_accept(context).map_ok(|(stream, _)| stream),
        Duration::from_secs(5),
        move |stream| {
            let requests = requests.clone();
            metrics::serve(stream, move || {
                let response = ask(requests.clone(), Request::Status);
                async {
                    if let Response::Status(status) = response.await { Some(*status) } else { None }
                }
            })
        },
    ));
    Ok(())
}

fn spawn_debug_log(log: DebugLog) -> Result<()> {
    // SAFETY: the logger owns its descriptor and never replaces it.
    let mut log = unsafe { AsyncFd::register_with_interest(log, tokio::io::Interest::READABLE) }
        .map_err(std::io::Error::from)?;
    tokio::spawn(async move {
        while let Ok(mut ready) = log.readable_mut().await {
            ready.get_inner_mut().flush();
            ready.clear_ready();
        }
    });
    Ok(())
}
