//! Start-up, and the loop that serves requests, signals and link events.

use std::{net::TcpListener, os::unix::fs::MetadataExt, pin::pin, time::Duration};

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tokio::{
    io::unix::AsyncFd,
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use super::{Options, supervisor::Supervisor, unfit};
use crate::{
    config::Config,
    datapath::{self, DebugLog},
    privileges::{self, Capability},
    serve::{
        ctl::{ControlSocket, Request},
        spawn_control, spawn_metrics,
    },
    sockets::interface,
};

/// Runs until SIGINT or SIGTERM.
pub fn run(options: Options, config: Config) -> Result<()> {
    // Each plan compiles megabytes of rules, which glibc would otherwise learn to keep in its heap.
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointer.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10)
    };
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
    if options.source.kubernetes || config.services.iter().any(|service| service.cgroup.is_some()) {
        needed |= Capability::SYS_ADMIN;
    }
    if config.services.iter().any(|it| it.decide.as_ref().is_some_and(|it| it.group.is_some())) {
        needed |= Capability::CHOWN;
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
    let is_on_a_node = options.source.kubernetes;
    let started = match Supervisor::start(options, config, kept).await {
        Err(error) if !(is_on_a_node && datapath::is_refusal(&error)) => return Err(error),
        started => started,
    };
    let (requests, mut incoming) = mpsc::channel(1);
    spawn_control(&control, requests.clone())?;
    metrics.map(|listener| spawn_metrics(listener, requests)).transpose()?;
    let mut stop = pin!(async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    });
    let (mut supervisor, debug_log, mut replicas) = match started {
        Ok(started) => started,
        Err(refusal) => return unfit::stand_by(refusal, incoming, stop).await,
    };
    debug_log.map(spawn_debug_log).transpose()?;
    // Loading the programs has left megabytes free in the heap.
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointer.
    unsafe {
        libc::malloc_trim(0)
    };
    notify(NotifyState::Ready);

    let watchdog = sd_notify::watchdog_enabled().map(|timeout| timeout / 4);
    let mut chores =
        tokio::time::interval(watchdog.unwrap_or(Duration::MAX).min(Duration::from_millis(500)));
    chores.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut ticks = None;
    let outcome = loop {
        let pause_left = supervisor.pause_left();
        tokio::select! {
            () = &mut stop => break Ok(()),
            _ = hangup.recv() => drop(supervisor.answer(Request::Reload).await),
            Some((request, reply)) = incoming.recv() => drop(reply.send(supervisor.answer(request).await)),
            Ok(()) = replicas.changed() => {
                let roster = replicas.borrow_and_update().clone();
                supervisor.adopt_roster(roster).await;
            }
            _ = link_changes.next() => supervisor.repair_links(true),
            _ = tokio::time::sleep(pause_left.unwrap_or_default()), if pause_left.is_some() => {
                if let Err(error) = supervisor.end_pause().await {
                    break Err(error);
                }
            }
            _ = chores.tick() => {
                if let Err(error) = supervisor.do_chores().await {
                    break Err(error);
                }
                if watchdog.is_some() && let now @ Some(_) = supervisor.ticks().await && now != ticks {
                    ticks = now;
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
