//! The pinned map in which each service's engine leaves its memory. No program reads it.

use std::{fs, path::Path};

use anyhow::Result;
use aya::maps::{Array, IterableMap, Map, MapData};
use shedder_common::rules::ServiceId;

use super::{
    layout::{MEMORIES, Remembered},
    object::Plain,
    sys,
};
use crate::engine::Memory;

pub struct Memories(Array<MapData, Plain<Remembered>>);

impl Memories {
    /// `None` if there is none that this release can read.
    pub(super) fn open(directory: &Path) -> Option<Self> {
        let path = MEMORIES.is_pinned_in(directory).then(|| directory.join(MEMORIES.name))?;
        Map::Array(MapData::from_pin(path).ok()?).try_into().ok().map(Self)
    }

    /// Pins an empty one in place of any other.
    pub(super) fn create(directory: &Path) -> Result<Self> {
        let (map, path) =
            (Array::create(MEMORIES.entries as u32, 0)?, directory.join(MEMORIES.name));
        // If one is in the way, pinning says so.
        let _ = fs::remove_file(&path);
        sys::pin(IterableMap::<u32, Plain<Remembered>>::map(&map).fd(), &path)?;
        Ok(Self(map))
    }

    /// What is in a slot, if it was left for this `owner`.
    pub fn get(&self, service: ServiceId, owner: u64) -> Option<Memory> {
        let Plain(found) = self.0.get(&(service.index() as u32), 0).ok()?;
        (found.owner == owner.to_ne_bytes()).then_some(found.memory)
    }

    pub fn set(&mut self, service: ServiceId, owner: u64, memory: Memory) -> Result<()> {
        let remembered = Remembered { owner: owner.to_ne_bytes(), memory };
        Ok(self.0.set(service.index() as u32, Plain(remembered), 0)?)
    }
}
