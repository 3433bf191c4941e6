//! Test hosts, servers and clients, for the tests, the demo and the benchmarks.
//!
//! Network namespaces here have no names and processes die with their parent, so nothing is left
//! behind however a run ends. Traffic stays on veth pairs between those namespaces.

pub mod calls;
pub mod cgroup;
pub mod cluster;
pub mod containers;
pub mod conversation;
pub mod daemon;
pub mod database;
pub mod endurance;
pub mod frame;
pub mod fuzz;
pub mod host;
pub mod integrity;
pub mod live;
pub mod load;
pub mod node;
pub mod packets;
pub mod page;
pub mod peers;
pub mod protocols;
pub mod proxies;
pub mod server;
pub mod servers;
pub mod simulation;
pub mod timed;
pub mod tracked;
pub mod transcript;
pub mod wire;
pub mod workload;

use std::{
    path::PathBuf,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};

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

/// Writes Ethernet frames as a pcap file.
pub fn write_capture(
    path: &std::path::Path,
    frames: impl Iterator<Item = impl AsRef<[u8]>>,
) -> Result<()> {
    use std::io::Write;
    let mut file = std::io::BufWriter::new(std::fs::File::create(path)?);
    file.write_all(
        &[0xa1b2_c3d4_u32, 0x0004_0002, 0, 0, 1 << 18, 1].map(u32::to_le_bytes).concat(),
    )?;
    for (frame, index) in frames.zip(0_u32..) {
        let frame = frame.as_ref();
        let len = frame.len() as u32;
        file.write_all(
            [index / 1_000_000, index % 1_000_000, len, len].map(u32::to_le_bytes).as_flattened(),
        )?;
        file.write_all(frame)?;
    }
    Ok(file.flush()?)
}

/// The first block of code in this language on a page of the manual, or after the heading in `PAGE#HEADING`.
pub fn documented(page: &str, language: &str) -> Result<String> {
    let (path, heading) = page.split_once('#').unwrap_or((page, ""));
    let text = std::fs::read_to_string(source(path))?;
    let text = text.split_once(&format!("# {heading}")).context("no such heading")?.1;
    let block =
        text.split_once(&format!("```{language}\n")).and_then(|(_, rest)| rest.split_once("```"));
    Ok(block.with_context(|| format!("{page} has no {language} block"))?.0.into())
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
