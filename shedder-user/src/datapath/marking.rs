//! Capping the tier of all that a cgroup sends, with a program on each interface's egress.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use aya::{EbpfLoader, programs::ProgramFd};
use shedder_common::Tier;

use super::{
    attachment::{Attachment, Seat},
    clsact::Role,
    object::load_classifier,
    sys::Direction,
};
use crate::{privileges, sockets::interface::Interface};

const MARKING: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/marking"));

/// A program for what one cgroup sends, or with an id of zero for everything.
pub(super) fn load(cgroup_id: u64, ceiling: Tier) -> Result<ProgramFd> {
    let ceiling = ceiling as u8;
    let mut ebpf = EbpfLoader::new()
        .btf(None)
        .override_global("CGROUP", &cgroup_id, true)
        .override_global("CEILING", &ceiling, true)
        .load(MARKING)?;
    load_classifier(&mut ebpf, "shedder_mark")
}

/// Dropping it detaches the program.
pub struct Marking {
    program: ProgramFd,
    covered: BTreeMap<u32, Attachment>,
}

impl Marking {
    pub fn load(cgroup_id: u64, ceiling: Tier) -> Result<Self> {
        privileges::require(&privileges::TO_LOAD, "marking a command's traffic")?;
        Ok(Self { program: load(cgroup_id, ceiling)?, covered: BTreeMap::new() })
    }

    /// Attaches to the interface, unless that has been done. It goes first, since another program may end the line.
    pub fn cover(&mut self, interface: &Interface) -> Result<()> {
        if self.covered.get(&interface.index).is_some_and(|it| it.interface().is_some()) {
            return Ok(());
        }
        let name = &interface.name;
        let seat = Seat::first(Direction::Egress, Role::Marking);
        let attachment = Attachment::at_tc(&self.program, interface, seat)
            .with_context(|| format!("cannot attach the marking program to {name}"))?;
        if matches!(&attachment, Attachment::Filter(filter) if filter.is_outranked()) {
            log::warn!(
                "other tc filters run first on {name}, and what they take stays unmarked; give them a priority above 1"
            );
        }
        self.covered.insert(interface.index, attachment);
        Ok(())
    }
}
