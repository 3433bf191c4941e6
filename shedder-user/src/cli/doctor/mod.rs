//! `shedder doctor`.

mod containers;
mod findings;
mod interface;
mod kernel;
mod proxies;
mod running;
mod scrapes;
mod services;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use findings::Findings;

use super::{client::Daemon, output::print, suggest};
use crate::config::{Attach, DEFAULT_PATH, InterfaceName, Source};

/// Check that this host and a configuration are ready; attaches nothing
#[derive(clap::Args)]
pub struct Doctor {
    /// An interface to check [default: the configuration's, or all that are up]
    #[arg(long = "iface", value_name = "IF")]
    interfaces: Vec<InterfaceName>,
    /// The configuration to check [default: /etc/shedder/shedder.toml if there is one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    daemon: Daemon,
}

impl Doctor {
    pub fn run(self) -> Result<()> {
        let path =
            self.config.or_else(|| Path::new(DEFAULT_PATH).exists().then(|| DEFAULT_PATH.into()));
        let config = path.map(|path| Source::file(&path).load()).transpose()?;
        let configured = config.as_ref().map(|config| &config.interfaces[..]).unwrap_or_default();
        let names = match if self.interfaces.is_empty() { configured } else { &self.interfaces } {
            [] if config.as_ref().is_some_and(|it| !it.has_service(Attach::Host)) => Vec::new(),
            [] => suggest::interfaces()?,
            names => names.iter().map(ToString::to_string).collect(),
        };

        let mut findings = Findings::default();
        kernel::examine(&mut findings);
        for name in &names {
            interface::examine(&mut findings, name, config.as_ref())?;
        }
        services::examine(&mut findings, config.as_ref())?;
        config.iter().try_for_each(|config| scrapes::examine(&mut findings, config))?;
        running::examine(&mut findings, &self.daemon);
        print(&findings.text)?;
        if findings.failures > 0 {
            bail!("`shedder run` would not start here; see the lines marked FAIL");
        }
        Ok(())
    }
}
