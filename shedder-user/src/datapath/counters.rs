//! The program's counters, summed over all CPUs.

use std::path::Path;

use anyhow::Result;
use aya::Ebpf;
use bytemuck::Zeroable;
use shedder_common::{
    counters::{GroupCounters, PINNED_SERVICES, ServiceCounters, TurnCounters},
    rules::{GroupId, ServiceId},
};

use super::{
    layout::{COUNTER_MAPS, TURN_COUNTERS},
    per_cpu::PerCpu,
};

pub struct Counters {
    services: PerCpu<ServiceCounters>,
    more_services: PerCpu<ServiceCounters>,
    groups: PerCpu<GroupCounters>,
    unparsed: PerCpu<u64>,
    turns: PerCpu<TurnCounters>,
}

impl Counters {
    pub(super) fn new(ebpf: &mut Ebpf) -> Result<Self> {
        let [services, groups, unparsed] = COUNTER_MAPS.map(|layout| layout.name);
        Ok(Self {
            services: PerCpu::take(ebpf, services)?,
            more_services: PerCpu::take(ebpf, "MORE_COUNTERS")?,
            groups: PerCpu::take(ebpf, groups)?,
            unparsed: PerCpu::take(ebpf, unparsed)?,
            turns: PerCpu::take(ebpf, TURN_COUNTERS.name)?,
        })
    }

    pub(super) fn pin_in(&self, directory: &Path) -> Result<()> {
        let [services, groups, unparsed] = COUNTER_MAPS.map(|layout| directory.join(layout.name));
        self.services.pin(&services)?;
        self.groups.pin(&groups)?;
        self.unparsed.pin(&unparsed)
    }

    pub(super) fn pin_turns_in(&self, directory: &Path) -> Result<()> {
        self.turns.pin(&directory.join(TURN_COUNTERS.name))
    }

    pub fn turns(&self, service: ServiceId) -> Result<TurnCounters> {
        self.turns.sum(service.index())
    }

    fn place_of(&self, service: ServiceId) -> (&PerCpu<ServiceCounters>, usize) {
        let more = service.index().checked_sub(PINNED_SERVICES);
        more.map_or((&self.services, service.index()), |index| (&self.more_services, index))
    }

    pub fn service(&self, service: ServiceId) -> Result<ServiceCounters> {
        let (map, index) = self.place_of(service);
        map.sum(index)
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
        let (map, index) = self.place_of(service);
        map.set_all(index, Zeroable::zeroed())
    }

    pub fn reset_group(&self, group: GroupId) -> Result<()> {
        self.groups.set_all(group.index(), Zeroable::zeroed())
    }
}
