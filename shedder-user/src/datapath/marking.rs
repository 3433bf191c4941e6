//! Capping the tier of all that a cgroup sends, with a program on each interface's egress.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use aya::{
    Ebpf, EbpfLoader,
    programs::{SchedClassifier, TcAttachType, tc},
    util::KernelVersion,
};
use shedder_common::Tier;

use crate::{privileges, sockets::interface::Interface};

const MARKING: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/marking"));
/// For devices without a link header, and with one.
const PROGRAMS: [&str; 2] = ["shedder_mark_l3", "shedder_mark"];

/// Dropping it detaches the programs.
pub struct Marking {
    ebpf: Ebpf,
    covered: BTreeSet<u32>,
}

impl Marking {
    pub fn load(cgroup_id: u64, ceiling: Tier) -> Result<Self> {
        privileges::require(&privileges::TO_LOAD, "marking a command's traffic")?;
        let ceiling = ceiling as u8;
        let mut loader = EbpfLoader::new();
        loader
            .btf(None)
            .override_global("CGROUP", &cgroup_id, true)
            .override_global("CEILING", &ceiling, true);
        let mut marking = Self { ebpf: loader.load(MARKING)?, covered: BTreeSet::new() };
        for name in PROGRAMS {
            marking.program(name)?.load()?;
        }
        Ok(marking)
    }

    fn program(&mut self, name: &str) -> Result<&mut SchedClassifier> {
        Ok(self.ebpf.program_mut(name).context("no such program in the BPF object")?.try_into()?)
    }

    /// Attaches to the interface, unless that has been done.
    pub fn cover(&mut self, interface: &Interface) -> Result<()> {
        if self.covered.contains(&interface.index) {
            return Ok(());
        }
        let name = &interface.name;
        let program = self.program(PROGRAMS[usize::from(interface.is_ethernet)])?;
        if KernelVersion::current().is_ok_and(|version| version >= KernelVersion::new(6, 6, 0)) {
            // First in line, since another program may end the line.
            let first = tc::TcAttachOptions::TcxOrder(aya::programs::LinkOrder::first());
            program.attach_with_options(name, TcAttachType::Egress, first)
        } else {
            // If this fails for any reason but that it is there, so does the attach.
            let _ = tc::qdisc_add_clsact(name);
            program.attach(name, TcAttachType::Egress)
        }
        .with_context(|| format!("cannot attach the marking program to {name}"))?;
        self.covered.insert(interface.index);
        Ok(())
    }
}
