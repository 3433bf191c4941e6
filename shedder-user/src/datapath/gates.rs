//! Writing the leased keep-tier and token bucket that the program consults.

use std::time::Duration;

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Array, MapData},
    programs::ProgramFd,
};
use bytemuck::Zeroable;
use shedder_common::{
    Tier,
    gate::{Gate, LEASE, Meter},
    maps::{Nanos, Settings},
    rules::ServiceId,
};

use super::{
    object::{CLOCK_PROGRAM, take_map},
    per_cpu::PerCpu,
    sys,
};

pub struct Gates {
    gates: PerCpu<Gate>,
    pulse: Array<MapData, u64>,
    passing_features: Array<MapData, u64>,
    /// Until when a request that a gate has held may still come again.
    turns_until: Option<Nanos>,
    clock: ProgramFd,
}

impl Gates {
    pub(super) fn new(ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self {
            gates: PerCpu::take(ebpf, "KEEP_TIER")?,
            pulse: take_map(ebpf, ".bss.pulse")?,
            passing_features: take_map(ebpf, ".bss.passing")?,
            turns_until: None,
            clock: ebpf.program(CLOCK_PROGRAM).context("no clock program")?.fd()?.try_clone()?,
        })
    }

    /// The time on the XDP program's clock.
    fn now(&self) -> Result<u64> {
        let mut frame = [0; 16];
        sys::test_run(&self.clock, &[0; 16], &mut frame, 1)?;
        Ok(bytemuck::pod_read_unaligned(&frame[..8]))
    }

    /// Renews the lease without which the tc program does nothing at all.
    pub fn pulse(&mut self) -> Result<()> {
        let now = self.now()?;
        if self.turns_until.take_if(|until| *until < now).is_some() {
            self.passing_features.set(0, 0, 0)?;
        }
        Ok(self.pulse.set(0, now + LEASE, 0)?)
    }

    /// Writes a service's keep-tier and bucket for every CPU, under a fresh lease.
    pub fn set(&mut self, service: ServiceId, keep: Tier, meter: Meter) -> Result<()> {
        self.set_aged(service, keep, meter, Duration::ZERO)
    }

    /// Likewise, under a lease that began `age` ago.
    pub fn set_aged(
        &mut self,
        service: ServiceId,
        keep: Tier,
        meter: Meter,
        age: Duration,
    ) -> Result<()> {
        let start = self.now()?.saturating_sub(age.as_nanos() as u64);
        if meter.max_hold_millis != 0 {
            if self.turns_until.is_none() {
                self.passing_features.set(0, Settings::AUTO_TURNS, 0)?;
            }
            self.turns_until = self.turns_until.max(Some(meter.turns_until(start)));
        }
        self.gates.set_all(service.index(), Gate::leased(start, keep, meter))
    }

    pub fn open(&mut self, service: ServiceId) -> Result<()> {
        self.gates.set_all(service.index(), Gate::zeroed())
    }
}
