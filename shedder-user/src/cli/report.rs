//! `shedder report`.

use std::time::Duration;

use anyhow::{Result, bail};

use super::client::Daemon;
use crate::{
    config::{ConfigError, parse_duration},
    serve::ctl::Request,
};

/// Give the daemon the value of the signal app.NAME
#[derive(clap::Args)]
pub struct Report {
    /// The signal's name, with or without `app.`
    name: String,
    /// The reading, in the unit of the signal's limit
    #[arg(allow_negative_numbers = true)]
    value: f64,
    /// Only for this service [default: all that have the signal]
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// Only for this replica
    #[arg(long, value_name = "NAME")]
    replica: Option<String>,
    /// How long the value holds before the signal becomes unknown
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "10s")]
    ttl: Duration,
    #[command(flatten)]
    daemon: Daemon,
}

impl Report {
    pub fn run(self) -> Result<()> {
        let Self { name, value, service, replica, ttl: lasting, daemon } = self;
        // JSON has no way to carry these to the daemon, which checks the rest.
        if !value.is_finite() {
            bail!(ConfigError(format!("{value} is not a reading; give a number of zero or more")));
        }
        daemon.tell(&Request::Report { name, value, lasting, service, replica })
    }
}
