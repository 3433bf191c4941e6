//! The maps that the daemon works while the program runs: gates, counters and samples.

use std::path::Path;

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Array, MapData, PerCpuArray, PerCpuValues, RingBuf},
};
use bytemuck::{Pod, Zeroable};
use shedder_common::{
    Tier,
    counters::{GroupCounters, ServiceCounters, zip_words},
    flow::Keys,
    gate::{Gate, Meter},
    maps::{GroupShared, Nanos, Sample},
    packet::Tuple,
    rules::{GroupId, ServiceId},
};

use super::{
    layout::COUNTER_MAPS,
    object::{CLOCK_PROGRAM, Plain, take_map},
    sys,
};

type PerCpu<T> = PerCpuArray<MapData, Plain<T>>;

pub struct Dials {
    gates: PerCpu<Gate>,
    counters: PerCpu<ServiceCounters>,
    group_counters: PerCpu<GroupCounters>,
    unparsed: PerCpu<u64>,
    quotas: Array<MapData, [u8; size_of::<GroupShared>()]>,
    samples: RingBuf<MapData>,
    clock: aya::programs::ProgramFd,
    /// Possible CPUs, which may be more than are online or allowed to us.
    cpus: usize,
}

fn sum<T: Pod>(map: &PerCpu<T>, index: usize) -> Result<T> {
    let per_cpu = map.get(&(index as u32), 0)?;
    Ok(per_cpu.iter().fold(T::zeroed(), |total, one| zip_words(total, &one.0, u64::wrapping_add)))
}

fn set_all<T: Pod>(map: &mut PerCpu<T>, cpus: usize, index: usize, value: T) -> Result<()> {
    Ok(map.set(index as u32, PerCpuValues::try_from(vec![Plain(value); cpus])?, 0)?)
}

impl Dials {
    pub(super) fn new(ebpf: &mut Ebpf) -> Result<Self> {
        let [counters, group_counters, unparsed] = COUNTER_MAPS.map(|layout| layout.name);
        Ok(Self {
            gates: take_map(ebpf, "KEEP_TIER")?,
            counters: take_map(ebpf, counters)?,
            group_counters: take_map(ebpf, group_counters)?,
            unparsed: take_map(ebpf, unparsed)?,
            quotas: take_map(ebpf, "QUOTAS")?,
            samples: take_map(ebpf, "SAMPLES")?,
            clock: ebpf.program(CLOCK_PROGRAM).context("no clock program")?.fd()?.try_clone()?,
            cpus: aya::util::nr_cpus().map_err(|(_, error)| error)?,
        })
    }

    /// Pins the counter maps in `directory`.
    pub(super) fn pin_counters(&self, directory: &Path) -> Result<()> {
        use aya::maps::IterableMap;
        let maps = [self.counters.map(), self.group_counters.map(), self.unparsed.map()];
        for (map, layout) in maps.into_iter().zip(COUNTER_MAPS) {
            sys::pin(map.fd(), &directory.join(layout.name))?;
        }
        Ok(())
    }

    /// The time on the XDP program's clock.
    fn now(&self) -> Result<Nanos> {
        let mut frame = [0; 16];
        sys::test_run(&self.clock, &[0; 16], &mut frame, 1)?;
        Ok(bytemuck::pod_read_unaligned(&frame[..8]))
    }

    /// Writes a service's keep-tier and bucket for every CPU, under a fresh lease.
    pub fn set_gate(&mut self, service: ServiceId, keep: Tier, meter: Meter) -> Result<()> {
        let gate = Gate::leased(self.now()?, keep, meter);
        set_all(&mut self.gates, self.cpus, service.index(), gate)
    }

    pub fn open_gate(&mut self, service: ServiceId) -> Result<()> {
        set_all(&mut self.gates, self.cpus, service.index(), Gate::zeroed())
    }

    pub fn counters(&self, service: ServiceId) -> Result<ServiceCounters> {
        sum(&self.counters, service.index())
    }

    pub fn group_counters(&self, group: GroupId) -> Result<GroupCounters> {
        sum(&self.group_counters, group.index())
    }

    pub fn unparsed(&self) -> Result<u64> {
        sum(&self.unparsed, 0)
    }

    /// Readies a slot for a service that is new to it.
    pub fn reset_service(&mut self, service: ServiceId) -> Result<()> {
        set_all(&mut self.counters, self.cpus, service.index(), Zeroable::zeroed())
    }

    pub fn reset_group(&mut self, group: GroupId) -> Result<()> {
        set_all(&mut self.group_counters, self.cpus, group.index(), Zeroable::zeroed())
    }

    /// Forgives what a group has spent, which means nothing under other limits.
    pub fn refill_quota(&mut self, group: GroupId) -> Result<()> {
        Ok(self.quotas.set(group.index() as u32, [0; size_of::<GroupShared>()], 0)?)
    }

    pub fn next_sample(&mut self) -> Option<Sample> {
        bytemuck::try_pod_read_unaligned(&self.samples.next()?).ok()
    }
}

/// The tiers that connections to evicting services were admitted in.
pub struct OpenTiers {
    table: Array<MapData, u64>,
    keys: Keys,
}

impl OpenTiers {
    pub(super) fn new(ebpf: &mut Ebpf, keys: Keys) -> Result<Self> {
        Ok(Self { table: take_map(ebpf, "OPEN")?, keys })
    }

    /// `None` if the connection did not come through the program, or has been forgotten.
    pub fn tier(&self, tuple: &Tuple) -> Option<Tier> {
        let hash = self.keys.hash(tuple, 0);
        hash.open_tier(self.table.get(&hash.open_slot(), 0).ok()?)
    }
}
