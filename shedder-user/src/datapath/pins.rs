//! State kept in bpffs, so that a restart neither detaches the program nor loses its counters.
//!
//! ```text
//! DIR/link-INDEX     one for each interface; any release can take a link over
//! DIR/layout-N/      the counters, the names of their slots and the engines' memories, in layout N
//! ```

use std::{
    fs,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use aya::maps::{Array, IterableMap, Map, MapData};
use shedder_common::{MAX_GROUPS, MAX_SERVICES, counters::LAYOUT_VERSION};

use super::{
    Counters, Memories,
    attachment::Attachment,
    layout::{self, COUNTER_MAPS, Layout, NAMES, Name},
    link::Link,
    sys,
};
use crate::{config::Mode, rules::Ids, sockets::interface::Interface};

const LINK_PREFIX: &str = "link-";
const LAYOUT_PREFIX: &str = "layout-";
const BPF_FS_MAGIC: u32 = 0xcafe_4a11;

/// Whether the path is, or would be made, on a BPF file system.
pub fn is_on_bpffs(path: &Path) -> bool {
    let existing = path.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    rustix::fs::statfs(existing).is_ok_and(|fs| fs.f_type as u32 == BPF_FS_MAGIC)
}

/// A pin directory, locked against other daemons.
pub struct Pins {
    directory: PathBuf,
    /// The layout that the pinned maps are in, if this release knows it, and the names of their slots.
    version: u32,
    names: Option<Array<MapData, Name>>,
    _lock: fs::File,
}

impl Pins {
    pub fn open(directory: &Path) -> Result<Self> {
        let shown = directory.display();
        if !is_on_bpffs(directory) {
            bail!(
                "{shown} is not on a BPF file system; use a directory under /sys/fs/bpf, after \
                 `mount -t bpf bpf /sys/fs/bpf` if need be"
            );
        }
        let lock = fs::create_dir_all(directory)
            .and_then(|()| fs::File::open(directory))
            .with_context(|| format!("cannot use {shown}; make it and give it to this user"))?;
        if lock.try_lock().is_err() {
            bail!("a running daemon is using {shown}; stop it first");
        }
        let mut pins = Self { directory: directory.into(), version: 0, names: None, _lock: lock };
        for version in (1..=LAYOUT_VERSION).rev() {
            pins.version = version;
            if layout::is_whole(&pins.layout_directory(), version) {
                let names = MapData::from_pin(pins.layout_directory().join(NAMES.name))?;
                pins.names = Some(Map::Array(names).try_into()?);
                break;
            }
        }
        Ok(pins)
    }

    fn layout_directory(&self) -> PathBuf {
        self.directory.join(format!("{LAYOUT_PREFIX}{}", self.version))
    }

    fn entries(&self, prefix: &str) -> Result<Vec<PathBuf>> {
        let entries = fs::read_dir(&self.directory)?.flatten();
        let ours = entries.filter(|entry| {
            let name = entry.file_name();
            name.to_string_lossy()
                .strip_prefix(prefix)
                .is_some_and(|number| number.parse::<u32>().is_ok())
        });
        Ok(ours.map(|entry| entry.path()).collect())
    }

    /// The pinned counters that this release can count on in.
    pub fn reusable_maps(&self) -> Vec<(&'static str, PathBuf)> {
        let is_reusable =
            |it: &&Layout| self.names.is_some() && it.is_pinned_in(&self.layout_directory());
        let reusable = COUNTER_MAPS.iter().filter(is_reusable);
        reusable.map(|layout| (layout.name, self.layout_directory().join(layout.name))).collect()
    }

    /// Whose counters the reusable maps hold.
    pub fn ids(&self) -> Result<Ids> {
        let mut ids = Ids::default();
        let Some(names) = &self.names else { return Ok(ids) };
        for (slot, name) in names.iter().enumerate() {
            let name = String::from_utf8_lossy(&name?).trim_end_matches('\0').to_owned();
            match slot.checked_sub(names.len() as usize - MAX_GROUPS) {
                _ if name.is_empty() => None,
                None => ids.services.insert(name, slot),
                Some(slot) => ids.groups.insert(name, slot),
            };
        }
        Ok(ids)
    }

    /// What the last daemon's engines left, if anything.
    pub fn recall(&self) -> Option<Memories> {
        self.names.as_ref().and_then(|_| Memories::open(&self.layout_directory()))
    }

    /// Where this daemon's engines leave theirs. Call it once the counters are pinned.
    pub fn memories(&self) -> Result<Memories> {
        self.recall().map_or_else(|| Memories::create(&self.layout_directory()), Ok)
    }

    /// Pins the counters in place of any in another layout. Call it once the program is attached.
    pub fn keep_counters(&mut self, counters: &Counters, ids: &Ids) -> Result<()> {
        let known = self.names.is_some().then(|| self.layout_directory());
        for stale in
            self.entries(LAYOUT_PREFIX)?.into_iter().filter(|it| Some(it) != known.as_ref())
        {
            log::warn!(
                "{} is in a layout that this release does not know; counters start from zero",
                stale.display()
            );
            fs::remove_dir_all(stale)?;
        }
        if known.is_some() && self.version == LAYOUT_VERSION {
            return self.record(ids);
        }
        known.iter().try_for_each(|earlier| counters.migrate(earlier))?;
        self.version = LAYOUT_VERSION;
        let current = self.layout_directory();
        fs::create_dir(&current)?;
        counters.pin_in(&current)?;
        let names = Array::create(NAMES.entries as u32, 0)?;
        let unpinned = IterableMap::<u32, Name>::map(&names).fd().as_fd().try_clone_to_owned()?;
        self.names = Some(names);
        self.record(ids)?;
        // The layout is whole with this, so a crash before it leaves the earlier one in force.
        sys::pin(unpinned, &current.join(NAMES.name))?;
        Ok(known.iter().try_for_each(fs::remove_dir_all)?)
    }

    pub fn record(&mut self, ids: &Ids) -> Result<()> {
        let mut slots = vec![[0; size_of::<Name>()]; NAMES.entries];
        let groups = ids.groups.iter().map(|(name, slot)| (name, MAX_SERVICES + slot));
        // A replica's name may be too long. It starts afresh anyway.
        let fits = |(name, _): &(&String, usize)| name.len() <= size_of::<Name>();
        for (name, slot) in
            ids.services.iter().map(|(name, slot)| (name, *slot)).filter(fits).chain(groups)
        {
            slots[slot][..name.len()].copy_from_slice(name.as_bytes());
        }
        let names = self.names.as_mut().context("the counters are not pinned")?;
        Ok(slots.iter().zip(0..).try_for_each(|(name, slot)| names.set(slot, name, 0))?)
    }

    fn link_path(&self, interface: u32) -> PathBuf {
        self.directory.join(format!("{LINK_PREFIX}{interface}"))
    }

    /// The pinned link that is on the interface, if there is one.
    pub fn link(&self, interface: &Interface) -> Option<Link> {
        let fd = sys::open_pin(&self.link_path(interface.index)).ok()?;
        let target = sys::link_target(&fd).ok().filter(|it| it.interface == interface.index)?;
        // Another network namespace may have an interface with that index.
        let mode = if target.is_xdp {
            interface.xdp.filter(|attached| attached.program == target.program)?.mode
        } else {
            sys::tcx_programs(interface.index)
                .ok()?
                .contains(&target.program)
                .then_some(Mode::Tc)?
        };
        Some(Link::new(Attachment::Link(fd), interface, mode))
    }

    /// Makes the pinned links exactly these. A filter needs no pin to stay.
    pub fn keep_links<'a>(&self, links: impl Iterator<Item = &'a Link>) -> Result<()> {
        let mut stale = self.entries(LINK_PREFIX)?;
        for link in links {
            let Attachment::Link(fd) = &link.attachment else { continue };
            let target = sys::link_target(fd)?;
            let path = self.link_path(target.interface);
            stale.retain(|other| *other != path);
            if sys::open_pin(&path).and_then(sys::link_target).ok() != Some(target) {
                unpin_link(&path)?;
                sys::pin(fd, &path).with_context(|| format!("cannot pin {}", path.display()))?;
            }
        }
        stale.iter().try_for_each(|path| unpin_link(path))
    }
}

fn unpin_link(path: &Path) -> Result<()> {
    if path.exists() {
        // Unlinking alone would detach only some time later.
        let link =
            sys::open_pin(path).with_context(|| format!("cannot open {}", path.display()))?;
        sys::detach_link(link)?;
        fs::remove_file(path)?;
    }
    Ok(())
}

/// Detaches the programs pinned in `directory` and removes its pins. Returns how many there were.
pub fn detach(directory: &Path) -> Result<usize> {
    if !directory.try_exists()? {
        return Ok(0);
    }
    let pins = Pins::open(directory)?;
    let count = pins.entries(LINK_PREFIX)?.len();
    pins.keep_links(std::iter::empty())?;
    pins.entries(LAYOUT_PREFIX)?.iter().try_for_each(fs::remove_dir_all)?;
    // It may be a mount point, or hold someone else's pins.
    let _ = fs::remove_dir(directory);
    Ok(count)
}
