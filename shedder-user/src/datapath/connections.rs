//! What the program tells of single connections: samples, and the tiers of open ones.

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{Array, MapData, RingBuf},
};
use shedder_common::{Tier, flow::Keys, maps::Sample, packet::Tuple};

use super::object::take_map;

/// Completed handshakes and refusals. It ends when there are none left, and goes on when more come.
pub struct Samples(RingBuf<MapData>);

impl Samples {
    pub(super) fn new(ebpf: &mut Ebpf) -> Result<Self> {
        take_map(ebpf, "SAMPLES").map(Self)
    }
}

impl Iterator for Samples {
    type Item = Sample;

    fn next(&mut self) -> Option<Sample> {
        bytemuck::try_pod_read_unaligned(&self.0.next()?).ok()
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
