//! `shedder exec`.

mod cgroup;
mod guardian;
mod user;

use std::{
    ffi::OsString,
    io,
    os::{fd::AsRawFd, unix::process::ExitStatusExt},
    process::{ExitCode, ExitStatus},
};

use anyhow::{Context, Result};
use cgroup::ExecCgroup;
use guardian::Guardian;
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use shedder_common::Tier;
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};
use user::User;

use crate::{datapath::marking::Marking, logging, privileges, sockets::interface};

const FORWARDED: [Signal; 6] =
    [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2];

/// Run a command with all its traffic, and its children's, marked as a tier that it cannot raise
#[derive(clap::Args)]
pub struct Exec {
    /// The highest tier that the command's packets may carry
    #[arg(long)]
    tier: Tier,
    /// Run as this user, by name or number [default: whoever called sudo]
    #[arg(long, value_name = "USER")]
    user: Option<String>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Exec {
    pub fn run(self) -> Result<ExitCode> {
        logging::init(log::LevelFilter::Warn);
        privileges::require(&privileges::TO_LOAD, "marking a command's traffic")?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let status = match runtime.block_on(self.supervise())? {
            Ok(status) => status,
            Err(error) => {
                log::error!("cannot run {}: {error}", self.command[0].display());
                // As a shell does.
                return Ok(ExitCode::from(if error.kind() == io::ErrorKind::NotFound {
                    127
                } else {
                    126
                }));
            }
        };
        // A shell stops its script only if the interrupt has killed what it waits for.
        if status.signal() == Some(libc::SIGINT) {
            logging::finish();
            // SAFETY: neither call touches memory.
            unsafe {
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                libc::raise(libc::SIGINT);
            }
        }
        Ok(ExitCode::from(
            status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8,
        ))
    }

    /// The inner error is the command's failure to start.
    async fn supervise(&self) -> Result<io::Result<ExitStatus>> {
        let user = User::choose(self.user.as_deref())?;
        let cgroup = ExecCgroup::create()?;
        let mut marking = Marking::load(cgroup.id()?, self.tier)?;
        let changes = interface::Changes::subscribe()?;
        cover_all(&mut marking)?;
        let _guardian =
            Guardian::watch_over(&cgroup.directory).context("cannot watch over the command")?;
        let mut signals = forward_signals()?;
        logging::start_writer();

        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        cgroup.enter_before_exec(&mut command)?;
        if let Some(user) = user {
            user.become_before_exec(&mut command);
        }
        // In case the guardian is killed too. It comes last, since a change of user clears it.
        // SAFETY: between fork and exec this makes one system call and allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let mut child = match command.spawn() {
            Ok(child) => child,
            Err(error) => return Ok(Err(error)),
        };
        let pid = child
            .id()
            .and_then(|id| Pid::from_raw(id as i32))
            .context("the command has no process id")?;
        let status = loop {
            tokio::select! {
                status = child.wait() => break status?,
                Some(signal) = signals.recv() => if !came_from_terminal(signal) { _ = kill_process(pid, signal) },
                _ = changes.next() => cover_all(&mut marking).unwrap_or_else(|error| log::warn!("{error:#}")),
            }
        };
        // What the command left running stays marked for as long as it runs.
        while cgroup.is_occupied() {
            tokio::select! {
                () = tokio::time::sleep(std::time::Duration::from_millis(50)) => {}
                Some(signal) = signals.recv() => cgroup.signal_all(signal),
                _ = changes.next() => cover_all(&mut marking).unwrap_or_else(|error| log::warn!("{error:#}")),
            }
        }
        Ok(Ok(status))
    }
}

fn cover_all(marking: &mut Marking) -> Result<()> {
    interface::list()?.iter().try_for_each(|interface| marking.cover(interface))
}

/// As under `nohup`. The command inherits that only if no handler replaces it.
fn is_ignored(signal: Signal) -> bool {
    // SAFETY: zeroes are a valid `sigaction`, and the call only writes to it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal.as_raw(), std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

fn forward_signals() -> Result<mpsc::UnboundedReceiver<Signal>> {
    let (caught, signals) = mpsc::unbounded_channel();
    for kind in FORWARDED.into_iter().filter(|kind| !is_ignored(*kind)) {
        let (mut stream, caught) = (signal(SignalKind::from_raw(kind.as_raw()))?, caught.clone());
        tokio::spawn(
            async move { while stream.recv().await.is_some() && caught.send(kind).is_ok() {} },
        );
    }
    Ok(signals)
}

/// Whether the terminal has sent the signal to the command as well, which must not get it twice.
fn came_from_terminal(signal: Signal) -> bool {
    let is_foreground = std::fs::File::open("/dev/tty").is_ok_and(|terminal| {
        // SAFETY: neither call touches memory.
        unsafe { libc::tcgetpgrp(terminal.as_raw_fd()) == libc::getpgrp() }
    });
    is_foreground && [Signal::INT, Signal::QUIT].contains(&signal)
}
