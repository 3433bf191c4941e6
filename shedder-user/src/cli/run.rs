//! `shedder run` and `shedder detach`.

use std::{
    collections::BTreeSet,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};

use super::{Daemon, print};
use crate::{
    config::{ConfigError, DEFAULT_PATH, MetricsAddress, Mode, Source},
    daemon, datapath, logging,
    sockets::{Diag, interface},
    text,
};

/// Attach to interfaces and shed low tiers under overload, until SIGINT or SIGTERM
#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    source: Source,
    /// auto, native (in the driver) or generic (any interface, but slower)
    #[arg(long, default_value = "auto")]
    mode: Mode,
    /// Where to serve Prometheus metrics, or `off`
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9473")]
    metrics: MetricsAddress,
    /// A bpffs directory in which the program and its counters outlive the daemon
    #[arg(long, value_name = "DIR")]
    pin: Option<PathBuf>,
    /// error, warn, info, or debug for a sample of refused connections [default: RUST_LOG, or info]
    #[arg(long, value_name = "LEVEL")]
    log_level: Option<log::LevelFilter>,
    #[command(flatten)]
    daemon: Daemon,
}

impl Run {
    pub fn run(self) -> Result<()> {
        let from_environment = || std::env::var("RUST_LOG").ok()?.rsplit('=').next()?.parse().ok();
        logging::init(self.log_level.or_else(from_environment).unwrap_or(log::LevelFilter::Info));
        if self.source.config.is_none()
            && self.source.ports.is_empty()
            && !Path::new(DEFAULT_PATH).exists()
        {
            std::io::stderr().write_all(suggestion(&self.source)?.as_bytes())?;
            bail!(ConfigError(format!(
                "no port to protect; give --port or --config, or write {DEFAULT_PATH}"
            )));
        }
        let config = self.source.load()?;
        if config.interfaces.is_empty() {
            let names = text::list(candidates()?);
            bail!(ConfigError(format!(
                "no interface to attach to; give --iface or set `interfaces` (there are: {names})"
            )));
        }
        let Self {
            source,
            mode,
            metrics: MetricsAddress(metrics),
            pin,
            daemon: Daemon { socket },
            ..
        } = self;
        daemon::run(daemon::Options { source, mode, metrics, pin, socket }, config)
    }
}

/// The interfaces that traffic from other hosts can arrive on.
pub(super) fn candidates() -> Result<Vec<String>> {
    let usable = interface::list()?
        .into_iter()
        .filter(|found| found.is_up && found.is_ethernet && !found.is_loopback);
    Ok(usable.map(|found| text::printable(&found.name)).collect())
}

/// The ports that are listening, and a command that would protect them.
fn suggestion(source: &Source) -> Result<String> {
    let listeners = Diag::open()?.listeners(&(1..=u16::MAX))?;
    let reachable =
        listeners.iter().map(|socket| socket.id.local()).filter(|local| !local.ip().is_loopback());
    let ports: BTreeSet<_> = reachable.map(|local| local.port()).collect();
    let worth_shedding = ports.iter().filter(|port| !crate::config::LIFELINES.contains(port));
    let mut flags: String = worth_shedding.take(8).map(|port| format!(" --port {port}")).collect();
    if flags.is_empty() {
        flags = " --port 8080".into();
    }
    let given = source.interfaces.first().map(ToString::to_string);
    let interface = given.or(candidates()?.into_iter().next()).unwrap_or_else(|| "eth0".into());
    let listening = if ports.is_empty() { "none".into() } else { text::list(&ports) };
    Ok(format!(
        "TCP ports that other hosts can reach: {listening}\nTo see what would be shed, without shedding anything:\n\n    \
         sudo shedder run --iface {interface}{flags} --dry-run\n\n"
    ))
}

/// Remove a pinned program from its interfaces, with its counters
#[derive(clap::Args)]
pub struct Detach {
    /// The directory that was given to `run`
    #[arg(long, value_name = "DIR")]
    pin: PathBuf,
}

impl Detach {
    pub fn run(self) -> Result<()> {
        print(&match datapath::detach(&self.pin)? {
            0 => "nothing was pinned there\n".into(),
            1 => "detached from 1 interface\n".into(),
            count => format!("detached from {count} interfaces\n"),
        })
    }
}
