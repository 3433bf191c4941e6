//! The tc programs that time requests: attaching them, and their maps.

use std::{fmt, os::fd::OwnedFd, time::Duration};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Array, MapData, RingBuf},
    programs::{ProgramFd, SchedClassifier},
};
use shedder_common::{
    rules::ServiceId,
    timing::{Sampling, TimingEvent},
};

use super::{
    clsact::Filter,
    object::{Plain, take_map},
    sys::{self, Direction},
};
use crate::sockets::interface::Interface;

/// The loaded timing programs, in the parts that different threads use.
pub struct Timing {
    pub hooks: TimingHooks,
    pub feed: TimingFeed,
}

impl Timing {
    pub(super) fn load(ebpf: &mut Ebpf) -> Result<Self> {
        let mut load = |name| -> Result<ProgramFd> {
            let program: &mut SchedClassifier = ebpf
                .program_mut(name)
                .context("no timing program in the BPF object")?
                .try_into()?;
            program.load().context("the kernel refused the program that times requests")?;
            Ok(program.fd()?.try_clone()?)
        };
        let hooks = TimingHooks {
            ingress: load("shedder_in")?,
            egress: load("shedder_out")?,
            loopback: load("shedder_local")?,
        };
        let feed = TimingFeed {
            ring: take_map(ebpf, "TIMINGS")?,
            lost: take_map(ebpf, "TIMINGS_LOST")?,
            sampling: take_map(ebpf, "SAMPLING")?,
            lost_so_far: 0,
            drained: Vec::new(),
            too_recent: None,
        };
        Ok(Self { hooks, feed })
    }
}

/// How a tc program is attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    /// A link, from Linux 6.6 on.
    Tcx,
    /// A filter, which outlives a daemon that is killed.
    Clsact,
}

impl fmt::Display for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Tcx { "tcx" } else { "clsact" })
    }
}

/// Attaches the programs to interfaces of the calling thread's network namespace.
pub struct TimingHooks {
    ingress: ProgramFd,
    egress: ProgramFd,
    loopback: ProgramFd,
}

/// An attachment. Dropping it, on any thread, detaches the programs.
pub struct TimingLink {
    pub hook: Hook,
    links: Vec<OwnedFd>,
    filters: Vec<Filter>,
}

impl TimingLink {
    /// False once the interface has gone, or someone else has detached a program.
    pub fn is_whole(&self) -> bool {
        self.links.iter().all(|link| sys::tcx_interface(link).is_ok_and(|index| index != 0))
            && self.filters.iter().all(Filter::exists)
    }
}

impl TimingHooks {
    /// Times the protected and the observed ports on a protected interface.
    pub fn attach(&self, interface: &Interface) -> Result<TimingLink> {
        attach(interface, &self.both_ways(), None)
    }

    /// The same, by one hook only.
    pub fn attach_by(&self, interface: &Interface, hook: Hook) -> Result<TimingLink> {
        attach(interface, &self.both_ways(), Some(hook))
    }

    /// Times the observed ports on the loopback.
    pub fn attach_loopback(&self, loopback: &Interface) -> Result<TimingLink> {
        attach(loopback, &[(&self.loopback, Direction::Ingress)], None)
    }

    /// Egress comes first, so that no request is seen whose answer could not be.
    fn both_ways(&self) -> [(&ProgramFd, Direction); 2] {
        [(&self.egress, Direction::Egress), (&self.ingress, Direction::Ingress)]
    }
}

fn attach(
    interface: &Interface,
    programs: &[(&ProgramFd, Direction)],
    only: Option<Hook>,
) -> Result<TimingLink> {
    let Interface { name, index, .. } = interface;
    let failure = || format!("cannot attach the program that times requests to {name}");
    if only != Some(Hook::Clsact) {
        let link = |&(program, direction)| sys::create_tcx_link(program, *index, direction);
        match programs.iter().map(link).collect() {
            Ok(links) => {
                return Ok(TimingLink { hook: Hook::Tcx, links, filters: vec![] });
            }
            // The kernel does not know tcx.
            Err(error) if only.is_none() && error.raw_os_error() == Some(libc::EINVAL) => {}
            Err(error) => return Err(error).with_context(failure),
        }
    }
    let filter = |&(program, direction)| Filter::add(program, interface, direction);
    let filters = programs.iter().map(filter).collect::<Result<_>>().with_context(failure)?;
    Ok(TimingLink { hook: Hook::Clsact, links: vec![], filters })
}

/// The ring of events, whose reader nothing wakes, and the means to thin them.
pub struct TimingFeed {
    ring: RingBuf<MapData>,
    lost: Array<MapData, u64>,
    sampling: Array<MapData, Plain<Sampling>>,
    lost_so_far: u64,
    drained: Vec<TimingEvent>,
    too_recent: Option<TimingEvent>,
}

pub struct Drained<'a> {
    pub events: &'a [TimingEvent],
    /// Some found the ring full: before these, among them, or since.
    pub has_gaps: bool,
}

impl TimingFeed {
    /// The events up to `now`.
    pub fn drain(&mut self, now: Duration) -> Drained<'_> {
        self.drained.clear();
        let mut next = || bytemuck::try_pod_read_unaligned(&self.ring.next()?).ok();
        while let Some(event) = self.too_recent.take().or_else(&mut next) {
            if Duration::from_nanos(event.at) > now {
                self.too_recent = Some(event);
                break;
            }
            self.drained.push(event);
        }
        let lost = self.lost.get(&0, 0).unwrap_or(self.lost_so_far + 1);
        let has_gaps = std::mem::replace(&mut self.lost_so_far, lost) != lost;
        Drained { events: &self.drained, has_gaps }
    }

    /// Turns that have been reported are followed to their end, whatever the new sampling.
    pub fn set_sampling(&mut self, service: ServiceId, sampling: Sampling) -> Result<()> {
        Ok(self.sampling.set(service.index() as u32, Plain(sampling), 0)?)
    }
}
