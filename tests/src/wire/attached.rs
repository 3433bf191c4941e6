//! Finding the program on an interface, and its pinned link.

use anyhow::{Context, Result};
use aya::programs::{SchedClassifier, TcAttachType};
use shedder::sockets::interface;

use crate::host::Host;

/// The id of the XDP program on a host's interface, if it has one.
pub fn attached_program(host: &Host, name: &str) -> Result<Option<u32>> {
    let found = host.enter(interface::list)?.into_iter().find(|found| found.name == name);
    Ok(found.context("no such interface")?.xdp.map(|xdp| xdp.program))
}

/// That program, or else the first at tcx ingress.
pub fn open_attached_program(host: &Host, name: &str) -> Result<aya::programs::ProgramFd> {
    let Some(id) = attached_program(host, name)? else {
        let (_, all) = host.enter(|| SchedClassifier::query_tcx(name, TcAttachType::Ingress))?;
        return Ok(all.first().context("no program is attached")?.fd()?);
    };
    let info = aya::programs::loaded_programs().flatten().find(|info| info.id() == id);
    Ok(info.context("the program has gone")?.fd()?)
}

/// The id of the one link that is pinned in `directory`.
pub fn pinned_link_id(directory: &str) -> Result<u32> {
    let mut entries = std::fs::read_dir(directory)?.flatten();
    let pin = entries
        .find(|entry| entry.file_name().to_string_lossy().starts_with("link-"))
        .context("no pinned link")?;
    Ok(aya::programs::links::FdLink::from(aya::programs::links::PinnedLink::from_pin(pin.path())?)
        .info()?
        .id())
}
