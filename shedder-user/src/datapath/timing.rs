//! The tc programs that time requests: attaching them, and their maps.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Array, MapData, RingBuf},
    programs::ProgramFd,
};
use shedder_common::{
    connection::{Event, Sampling},
    maps::Nanos,
    protocol::Side,
    rules::ServiceId,
};

use super::{
    attachment::{Attachment, Hook, Seat},
    clsact::Role,
    object::{Plain, TC_PROGRAM, TIMING_PROGRAMS, load_tracking, take_map},
    sys::Direction,
};
use crate::{config::Mode, sockets::interface::Interface};

/// The loaded timing programs, in the parts that different threads use.
pub struct Timing {
    pub hooks: TimingHooks,
    pub feed: TimingFeed,
}

impl Timing {
    pub(super) fn load(ebpf: &mut Ebpf) -> Result<Self> {
        let admission = ebpf.program(TC_PROGRAM).and_then(|program| program.fd().ok());
        let admission = admission.map(|fd| fd.as_fd().try_clone_to_owned()).transpose()?;
        let [ingress, egress, loopback] = load_tracking(ebpf, TIMING_PROGRAMS)
            .context("the kernel refused the program that times requests")?;
        let hooks = TimingHooks { admission, ingress, egress, loopback };
        let feed = TimingFeed {
            ring: take_map(ebpf, "TIMINGS")?,
            lost: take_map(ebpf, "TIMINGS_LOST")?,
            sampling: take_map(ebpf, "SAMPLING")?,
            alarm_gaps: take_map(ebpf, "ALARM_GAPS")?,
            lost_so_far: 0,
            drained: Vec::new(),
            too_recent: None,
        };
        Ok(Self { hooks, feed })
    }
}

/// Attaches the programs to interfaces of the calling thread's network namespace.
pub struct TimingHooks {
    /// The admission program for tc, which must run first where it is attached.
    admission: Option<OwnedFd>,
    ingress: ProgramFd,
    egress: ProgramFd,
    loopback: ProgramFd,
}

/// Dropping it, on any thread, detaches the programs.
pub struct TimingLink {
    pub hook: Hook,
    attachments: Vec<Attachment>,
}

impl TimingLink {
    /// False once the interface has gone, or someone else has detached a program.
    pub fn is_whole(&self) -> bool {
        self.attachments.iter().all(|it| it.interface().is_some())
    }
}

impl TimingHooks {
    /// The program that sees what this side sends.
    pub fn program(&self, side: Side) -> &ProgramFd {
        if side == Side::Client { &self.ingress } else { &self.egress }
    }

    /// Times the protected and the observed ports on an interface that is protected in `mode`. A filter
    /// goes ahead of one that admits, which must then be moved to the front again.
    pub fn attach(&self, interface: &Interface, mode: Mode) -> Result<TimingLink> {
        self.attach_by(interface, mode, None)
    }

    /// The same, by `hook` or else the best that the kernel has.
    pub fn attach_by(
        &self,
        interface: &Interface,
        mode: Mode,
        hook: Option<Hook>,
    ) -> Result<TimingLink> {
        let leader = self.admission.as_ref().filter(|_| mode == Mode::Tc).map(AsFd::as_fd);
        let seat = |direction, leader| Seat { direction, role: Role::Timing, leader, hook };
        // Egress comes first, so that no request is seen whose answer could not be.
        attach(
            interface,
            &[
                (&self.egress, seat(Direction::Egress, None)),
                (&self.ingress, seat(Direction::Ingress, leader)),
            ],
        )
    }

    /// Times the observed ports on the loopback.
    pub fn attach_loopback(&self, loopback: &Interface) -> Result<TimingLink> {
        attach(loopback, &[(&self.loopback, Seat::first(Direction::Ingress, Role::Timing))])
    }
}

fn attach(interface: &Interface, programs: &[(&ProgramFd, Seat)]) -> Result<TimingLink> {
    let all = programs.iter().map(|(program, seat)| Attachment::at_tc(program, interface, *seat));
    let attachments: Vec<_> = all.collect::<Result<_>>().with_context(|| {
        format!("cannot attach the program that times requests to {}", interface.name)
    })?;
    Ok(TimingLink { hook: attachments[0].hook(), attachments })
}

/// The ring of events, and the means to thin them.
pub struct TimingFeed {
    ring: RingBuf<MapData>,
    lost: Array<MapData, u64>,
    sampling: Array<MapData, Plain<Sampling>>,
    alarm_gaps: Array<MapData, Nanos>,
    lost_so_far: u64,
    drained: Vec<Event>,
    too_recent: Option<Event>,
}

pub struct Drained<'a> {
    pub events: &'a [Event],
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

    pub fn set_alarm(&mut self, service: ServiceId, gap: Nanos) -> Result<()> {
        Ok(self.alarm_gaps.set(service.index() as u32, gap, 0)?)
    }

    /// A wait for this ends at an alarm, or as the ring fills.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}
