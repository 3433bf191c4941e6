//! `shedder override`.

use std::time::Duration;

use anyhow::Result;
use shedder_common::Tier;

use super::client::Daemon;
use crate::{config::parse_duration, serve::ctl::Request};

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
    /// Only this replica
    #[arg(long, value_name = "NAME")]
    replica: Option<String>,
    /// End the override now
    #[arg(long, conflicts_with_all = ["keep_tier", "lasting"])]
    clear: bool,
    #[command(flatten)]
    daemon: Daemon,
}

impl Override {
    pub fn run(self) -> Result<()> {
        let Self { service, replica, daemon, .. } = self;
        daemon.tell(&match self.keep_tier.zip(self.lasting) {
            Some((keep_tier, lasting)) => {
                Request::Override { keep_tier, lasting, service, replica }
            }
            None => Request::ClearOverride { service, replica },
        })
    }
}
