//! `shedder detach`.

use std::path::PathBuf;

use anyhow::Result;

use super::output::print;
use crate::datapath;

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
        })?;
        match datapath::remove_leftover_filters()? {
            0 => Ok(()),
            _ => print("removed the tc filters that an earlier daemon had left\n"),
        }
    }
}
