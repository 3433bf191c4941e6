//! `shedder pause`.

use std::time::Duration;

use anyhow::Result;

use super::client::Daemon;
use crate::{config::parse_duration, serve::ctl::Request};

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
