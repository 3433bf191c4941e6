//! The program's counters, summed over all CPUs.

use std::path::Path;

use anyhow::Result;
use aya::Ebpf;
use bytemuck::Zeroable;
use shedder_common::{
    counters::{GroupCounters, ServiceCounters, TurnCounters},
    rules::{GroupId, ServiceId},
};

use super::{layout::COUNTER_MAPS, per_cpu::PerCpu};

pub struct Counters {
    services: PerCpu<ServiceCounters>,
    groups: PerCpu<GroupCounters>,
    unparsed: PerCpu<u64>,
    turns: PerCpu<TurnCounters>,
}

impl Counters {
    pub(super) fn new(ebpf: &mut Ebpf) -> Result<Self> {
        let [services, groups, unparsed, turns] = COUNTER_MAPS.map(|layout| layout.name);
        Ok(Self {
            services: PerCpu::take(ebpf, services)?,
            groups: PerCpu::take(ebpf, groups)?,
            unparsed: PerCpu::take(ebpf, unparsed)?,
            turns: PerCpu::take(ebpf, turns)?,
        })
    }

    pub(super) fn pin_in(&self, directory: &Path) -> Result<()> {
        let [services, groups, unparsed, turns] =
            COUNTER_MAPS.map(|layout| directory.join(layout.name));
        self.services.pin(&services)?;
        self.groups.pin(&groups)?;
        self.unparsed.pin(&unparsed)?;
        self.turns.pin(&turns)
    }

    pub fn turns(&self, service: ServiceId) -> Result<TurnCounters> {
        self.turns.sum(service.index())
    }

    /// Adds the services' counters of layout 1, whose map was shorter.
    pub(super) fn migrate(&self, directory: &Path) -> Result<()> {
        self.services.add_pinned(&directory.join(COUNTER_MAPS[0].name))
    }

    pub fn service(&self, service: ServiceId) -> Result<ServiceCounters> {
        self.services.sum(service.index())
    }

    pub fn group(&self, group: GroupId) -> Result<GroupCounters> {
        self.groups.sum(group.index())
    }

    pub fn unparsed(&self) -> Result<u64> {
        self.unparsed.sum(0)
    }

    /// Readies a slot for a service that is new to it.
    pub fn reset_service(&self, service: ServiceId) -> Result<()> {
        self.turns.set_all(service.index(), Zeroable::zeroed())?;
        self.services.set_all(service.index(), Zeroable::zeroed())
    }

    pub fn reset_group(&self, group: GroupId) -> Result<()> {
        self.groups.set_all(group.index(), Zeroable::zeroed())
    }
}
