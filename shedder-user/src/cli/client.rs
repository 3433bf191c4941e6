//! Talking to a running daemon.

use std::path::PathBuf;

use anyhow::{Result, bail};

use super::output::print;
use crate::{
    serve::ctl::{self, Request, Response},
    status::Status,
    text::printable,
};

/// How to reach the daemon.
#[derive(clap::Args)]
pub struct Daemon {
    /// The daemon's control socket
    #[arg(long, value_name = "PATH", env = "SHEDDER_SOCKET", default_value = ctl::DEFAULT_SOCKET)]
    pub socket: PathBuf,
}

impl Daemon {
    /// Sends a request and prints what was done.
    pub fn tell(&self, request: &Request) -> Result<()> {
        match ctl::ask(&self.socket, request)? {
            Response::Done(done) if done.is_empty() => Ok(()),
            Response::Done(done) => print(&format!("{}\n", printable(&done))),
            other => bail!("the daemon gave an unexpected answer: {other:?}"),
        }
    }

    pub fn status(&self) -> Result<Status> {
        match ctl::ask(&self.socket, &Request::Status)? {
            Response::Status(status) => Ok(*status),
            other => bail!("the daemon gave an unexpected answer: {other:?}"),
        }
    }
}
