//! The shapes of the maps that are pinned.

use std::path::Path;

use aya::maps::{MapInfo, MapType};
use bytemuck::{Pod, Zeroable};
use shedder_common::{
    MAX_GROUPS, MAX_SERVICES,
    counters::{GroupCounters, ServiceCounters, TurnCounters},
};

use crate::engine::Memory;

#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub name: &'static str,
    kind: MapType,
    value_size: usize,
    pub entries: usize,
}

const fn counters<T>(name: &'static str, entries: usize) -> Layout {
    Layout { name, kind: MapType::PerCpuArray, value_size: size_of::<T>(), entries }
}

pub(super) const COUNTER_MAPS: [Layout; 4] = [
    counters::<ServiceCounters>("COUNTERS", MAX_SERVICES),
    counters::<GroupCounters>("GROUP_COUNTERS", MAX_GROUPS),
    counters::<u64>("UNPARSED", 1),
    counters::<TurnCounters>("TURN_COUNTERS", MAX_SERVICES),
];

/// A name padded with zeroes. Services come first, then groups.
pub(super) type Name = [u8; 128];
pub(super) const NAMES: Layout = Layout {
    name: "NAMES",
    kind: MapType::Array,
    value_size: size_of::<Name>(),
    entries: MAX_SERVICES + MAX_GROUPS,
};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Remembered {
    pub owner: [u8; 8],
    pub memory: Memory,
}

/// A layout is whole without it.
pub(super) const MEMORIES: Layout = Layout {
    name: "MEMORIES",
    kind: MapType::Array,
    value_size: size_of::<Remembered>(),
    entries: MAX_SERVICES,
};

/// Layout 1 had room for this many services, and may lack the counters of turns.
const FIRST_SERVICES: usize = 64;

/// Whether the directory has all of this version's maps.
pub(super) fn is_whole(directory: &Path, version: u32) -> bool {
    let [services, groups, unparsed, turns] = COUNTER_MAPS;
    let needed = match version {
        1 => vec![
            Layout { entries: FIRST_SERVICES, ..services },
            Layout { entries: FIRST_SERVICES + MAX_GROUPS, ..NAMES },
        ],
        _ => vec![services, NAMES, turns],
    };
    needed.iter().chain(&[groups, unparsed]).all(|layout| layout.is_pinned_in(directory))
}

impl Layout {
    pub fn is_pinned_in(&self, directory: &Path) -> bool {
        MapInfo::from_pin(directory.join(self.name)).is_ok_and(|info| {
            info.map_type().is_ok_and(|kind| kind == self.kind)
                && (info.value_size() as usize, info.max_entries() as usize)
                    == (self.value_size, self.entries)
        })
    }
}
