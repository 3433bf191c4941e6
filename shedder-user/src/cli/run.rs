//! `shedder run`.

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};

use super::{client::Daemon, suggest};
use crate::{
    config::{Attach, ConfigError, DEFAULT_PATH, MetricsAddress, Mode, Source},
    daemon, logging, text,
};

/// Attach to interfaces and shed low tiers under overload, until SIGINT or SIGTERM
#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    source: Source,
    /// native (XDP in the driver), tc (any device, beside any program), generic (XDP without GRO), or auto: native on a NIC that takes it, else tc
    #[arg(long, default_value = "auto")]
    mode: Mode,
    /// Where to serve Prometheus metrics, or `off`
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9473")]
    metrics: MetricsAddress,
    /// A bpffs directory in which the program and its counters outlive the daemon
    #[arg(long, value_name = "DIR")]
    pin: Option<PathBuf>,
    /// Where incidents, and the capacity last measured, outlast the daemon
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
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
            && !self.source.kubernetes
            && !Path::new(DEFAULT_PATH).exists()
        {
            std::io::stderr().write_all(suggest::dry_run(&self.source)?.as_bytes())?;
            bail!(ConfigError(format!(
                "no port to protect; give --port or --config, or write {DEFAULT_PATH}"
            )));
        }
        let config = self.source.load()?;
        if config.interfaces.is_empty() && config.has_service(Attach::Host) {
            let names = text::list(suggest::interfaces()?);
            bail!(ConfigError(format!(
                "no interface to attach to; give --iface or set `interfaces` (there are: {names})"
            )));
        }
        let Self {
            source,
            mode,
            metrics: MetricsAddress(metrics),
            pin,
            state_dir,
            daemon: Daemon { socket },
            ..
        } = self;
        daemon::run(daemon::Options { source, mode, metrics, pin, state_dir, socket }, config)
    }
}
