//! A per-CPU array, read as one sum and written as one value.

use std::{
    path::Path,
    sync::{Mutex, MutexGuard, PoisonError},
};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{IterableMap, MapData, PerCpuArray, PerCpuValues},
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

    pub fn pin(&self, path: &Path) -> Result<()> {
        Ok(sys::pin(self.map().map().fd(), path)?)
    }
}
