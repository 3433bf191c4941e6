//! A per-CPU array, read as one sum and written as one value.

use std::{
    path::Path,
    sync::{Mutex, MutexGuard, PoisonError},
};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{IterableMap, Map, MapData, PerCpuArray, PerCpuValues},
};
use bytemuck::Pod;
use shedder_common::counters::zip_words;

use super::{
    object::{Plain, take_map},
    sys,
};

pub(super) struct PerCpu<T: Pod> {
    /// The kernel needs no lock, but aya writes only through a unique reference.
    map: Mutex<PerCpuArray<MapData, Plain<T>>>,
    /// Possible CPUs, which may be more than are online or allowed to us.
    cpus: usize,
}

impl<T: Pod> PerCpu<T> {
    pub fn take(ebpf: &mut Ebpf, name: &str) -> Result<Self> {
        let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)?;
        Ok(Self { map: Mutex::new(take_map(ebpf, name)?), cpus })
    }

    fn map(&self) -> MutexGuard<'_, PerCpuArray<MapData, Plain<T>>> {
        self.map.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn sum(&self, index: usize) -> Result<T> {
        let all = self.map().get(&(index as u32), 0)?;
        Ok(all.iter().fold(T::zeroed(), |total, one| zip_words(total, &one.0, u64::wrapping_add)))
    }

    pub fn set_all(&self, index: usize, value: T) -> Result<()> {
        let values = PerCpuValues::try_from(vec![Plain(value); self.cpus])?;
        Ok(self.map().set(index as u32, values, 0)?)
    }

    /// Adds a pinned map of the same values. What the program counts in the same microsecond is lost.
    pub fn add_pinned(&self, path: &Path) -> Result<()> {
        let pinned: PerCpuArray<_, Plain<T>> =
            Map::PerCpuArray(MapData::from_pin(path)?).try_into()?;
        for (theirs, index) in pinned.iter().zip(0..) {
            let (theirs, mut map) = (theirs?, self.map());
            let ours = map.get(&index, 0)?;
            let sums = ours
                .iter()
                .zip(theirs.iter())
                .map(|(a, b)| Plain(zip_words(a.0, &b.0, u64::wrapping_add)));
            map.set(index, PerCpuValues::try_from(sums.collect::<Vec<_>>())?, 0)?;
        }
        Ok(())
    }

    pub fn pin(&self, path: &Path) -> Result<()> {
        Ok(sys::pin(self.map().map().fd(), path)?)
    }
}
