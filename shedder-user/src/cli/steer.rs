//! `shedder override`, `shedder pause` and `shedder report`: telling the daemon something.

use std::time::Duration;

use anyhow::{Result, bail};
use shedder_common::Tier;

use super::Daemon;
use crate::{
    config::{ConfigError, parse_duration},
    ctl::Request,
};

/// Fix the keep-tier for a while, whatever the pressure
#[derive(clap::Args)]
pub struct Override {
    /// The lowest tier to admit: 3 is every tier, 0 only P0
    #[arg(long, value_name = "N", requires = "lasting", required_unless_present = "clear")]
    keep_tier: Option<Tier>,
    /// For how long, like 30s or 10m
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    lasting: Option<Duration>,
    /// Only this service
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// End the override now
    #[arg(long, conflicts_with_all = ["keep_tier", "lasting"])]
    clear: bool,
    #[command(flatten)]
    daemon: Daemon,
}

impl Override {
    pub fn run(self) -> Result<()> {
        let Self { service, daemon, .. } = self;
        daemon.tell(&match self.keep_tier.zip(self.lasting) {
            Some((keep_tier, lasting)) => Request::Override { keep_tier, lasting, service },
            None => Request::ClearOverride { service },
        })
    }
}

/// Admit everything and stop evicting; this outlasts reloads and restarts
#[derive(clap::Args)]
pub struct Pause {
    /// For how long [default: until `shedder resume`]
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    lasting: Option<Duration>,
    #[command(flatten)]
    daemon: Daemon,
}

impl Pause {
    pub fn run(self) -> Result<()> {
        self.daemon.tell(&Request::Pause { lasting: self.lasting })
    }
}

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
    /// How long the value holds before the signal becomes unknown
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "10s")]
    ttl: Duration,
    #[command(flatten)]
    daemon: Daemon,
}

impl Report {
    pub fn run(self) -> Result<()> {
        let Self { name, value, service, ttl: lasting, daemon } = self;
        // JSON has no way to carry these to the daemon, which checks the rest.
        if !value.is_finite() {
            bail!(ConfigError(format!("{value} is not a reading; give a number of zero or more")));
        }
        daemon.tell(&Request::Report { name, value, lasting, service })
    }
}
