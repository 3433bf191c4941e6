//! What the daemon is started with, beside its configuration.

use std::{net::SocketAddr, path::PathBuf};

use crate::config::{Mode, Source};

pub struct Options {
    pub source: Source,
    pub mode: Mode,
    pub metrics: Option<SocketAddr>,
    pub pin: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub socket: PathBuf,
}
