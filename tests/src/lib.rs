//! Test hosts, servers and clients, for the tests, the demo and the benchmarks.
//!
//! Network namespaces here have no names and processes die with their parent, so nothing is left
//! behind however a run ends. Traffic stays on veth pairs between those namespaces.

pub mod daemon;
pub mod frame;
pub mod fuzz;
pub mod host;
pub mod load;
pub mod packets;
pub mod peers;
pub mod server;
pub mod wire;

use std::{
    path::PathBuf,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// A binary of this workspace, from the profile that the running one was built in.
pub fn binary(name: &str) -> PathBuf {
    let own = std::env::current_exe().unwrap_or_default();
    let mut beside = own.ancestors().skip(1).take(2).map(|directory| directory.join(name));
    beside.find(|path| path.exists()).unwrap_or_else(|| name.into())
}

/// A file of this repository.
pub fn source(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// Polls until `check` holds, and returns how long that took.
pub fn wait_until(
    what: &str,
    patience: Duration,
    mut check: impl FnMut() -> Result<bool>,
) -> Result<Duration> {
    let start = Instant::now();
    while !check()? {
        if start.elapsed() > patience {
            bail!("after {patience:?}, still waiting until {what}");
        }
        sleep(millis(10));
    }
    Ok(start.elapsed())
}
