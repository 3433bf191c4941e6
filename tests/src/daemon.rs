//! A real `shedder run`, and the commands that talk to it.

use std::{
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use shedder::{
    serve::ctl::{self, Request, Response},
    status::{ServiceStatus, Status},
};
use shedder_common::Tier;
use tempfile::TempDir;

use crate::{
    binary,
    host::{Host, NIC, Process, output},
    secs, wait_until,
};

/// Signals for a service that only an override makes shed, however busy the machine is.
pub const NO_SIGNALS: &str =
    "signals = { queue = false, slowdown = false, cpu = false, memory-stall = false }";

/// Daemons whose flags name no mode start in tc mode while this is set. Otherwise they start in native
/// mode, as on a NIC, although `auto` would not choose it on a veth.
pub static AT_TC: AtomicBool = AtomicBool::new(false);

pub const AUTO: [&str; 2] = ["--mode", "auto"];

/// The binary under test.
pub fn shedder() -> PathBuf {
    std::env::var_os("SHEDDER_BIN").map_or_else(|| binary("shedder"), PathBuf::from)
}

/// A directory for a daemon's configuration, socket and log.
pub struct Files(pub TempDir);

impl Files {
    pub fn new(config: &str) -> Result<Self> {
        let files = Self(tempfile::Builder::new().prefix("shedder-").tempdir()?);
        fs::set_permissions(files.0.path(), fs::Permissions::from_mode(0o755))?;
        files.configure(config)?;
        Ok(files)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Replaces the configuration in one step.
    pub fn configure(&self, config: &str) -> Result<()> {
        fs::write(self.path("next.toml"), config)?;
        Ok(fs::rename(self.path("next.toml"), self.path("shedder.toml"))?)
    }

    /// Adds `run` and its arguments to a command. The interface is [`NIC`] unless the file names any, or needs none.
    pub fn run(&self, mut command: Command, flags: &[&str]) -> Result<Command> {
        command
            .arg("run")
            .arg("--config")
            .arg(self.path("shedder.toml"))
            .arg("--socket")
            .arg(self.path("control.sock"));
        let config = fs::read_to_string(self.path("shedder.toml"))?;
        if !config.contains("interfaces")
            && !config.contains("attach =")
            && !flags.contains(&"--kubernetes")
        {
            command.args(["--iface", NIC]);
        }
        if !flags.contains(&"--mode") {
            command.args(["--mode", if AT_TC.load(Ordering::Relaxed) { "tc" } else { "native" }]);
        }
        command.args(flags).env_remove("RUST_LOG");
        command.stderr(File::options().create(true).append(true).open(self.path("log"))?);
        Ok(command)
    }
}

pub struct Daemon {
    pub process: Process,
    pub files: Files,
}

impl Daemon {
    pub fn start(host: &Host, config: &str, flags: &[&str]) -> Result<Self> {
        let files = Files::new(config)?;
        Self::launch(&mut files.run(host.command(shedder()), flags)?, files)
    }

    pub fn launch(command: &mut Command, files: Files) -> Result<Self> {
        let mut daemon = Self { process: Process::spawn(command)?, files };
        daemon.wait_for_start()?;
        Ok(daemon)
    }

    /// Starts another process on the same files, once the last has ended.
    pub fn restart(&mut self, host: &Host, flags: &[&str]) -> Result<()> {
        self.process = Process::spawn(&mut self.files.run(host.command(shedder()), flags)?)?;
        self.wait_for_start()
    }

    pub fn wait_for_start(&mut self) -> Result<()> {
        let is_up = || match self.process.0.try_wait()? {
            Some(status) => bail!("the daemon ended with {status}:\n{}", self.log()),
            None => Ok(self.status().is_ok()),
        };
        wait_until("the daemon answers", secs(60), is_up).map(drop)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.files.path("log")).unwrap_or_default()
    }

    /// The `shedder` command with these arguments, pointed at this daemon.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(shedder());
        command.args(arguments.split(' ')).arg("--socket").arg(self.files.path("control.sock"));
        command
    }

    /// Runs a command that must succeed.
    pub fn run(&self, arguments: &str) -> Result<String> {
        output(&mut self.command(arguments))
    }

    pub fn ask(&self, request: &Request) -> Result<Response> {
        ctl::ask(&self.files.path("control.sock"), request)
    }

    pub fn status(&self) -> Result<Status> {
        match self.ask(&Request::Status)? {
            Response::Status(status) => Ok(*status),
            other => bail!("unexpected answer: {other:?}"),
        }
    }

    /// The status of the first service.
    pub fn service(&self) -> Result<ServiceStatus> {
        self.status()?.services.into_iter().next().context("no service")
    }

    /// The first service's reading of a signal, unless it is unknown.
    pub fn signal(&self, name: &str) -> Result<Option<f64>> {
        let signal = self.service()?.signals.into_iter().find(|signal| signal.name == name);
        Ok(signal.with_context(|| format!("no signal {name}"))?.value)
    }

    pub fn keep(&self, keep_tier: Tier) -> Result<()> {
        self.ask(&Request::Override {
            keep_tier,
            lasting: secs(3600),
            service: None,
            replica: None,
        })
        .map(drop)
    }

    /// Waits for the first service's status to satisfy `check`.
    pub fn wait_until(
        &self,
        what: &str,
        patience: Duration,
        check: impl Fn(&ServiceStatus) -> bool,
    ) -> Result<Duration> {
        wait_until(what, patience, || Ok(check(&self.service()?)))
            .with_context(|| format!("{}\n{}", self.run("status").unwrap_or_default(), self.log()))
    }
}
