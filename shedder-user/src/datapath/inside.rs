//! The programs that go on containers' own interfaces.

use anyhow::{Context, Result, anyhow, bail};
use aya::{Ebpf, EbpfLoader, programs::ProgramFd};
use shedder_common::{Tier, packet::Address};

use super::{
    attachment::{Attachment, Seat},
    clsact::Role,
    marking,
    object::{HOME, INSIDE_PROGRAM, load_classifier, load_tracking},
    rivals,
    sys::Direction,
};
use crate::sockets::interface::Interface;

/// Attaches them to interfaces of the calling thread's network namespace.
pub struct InsideHooks {
    admission: ProgramFd,
    /// For egress, ingress and the loopback, or why they did not load.
    timing: Result<[ProgramFd; 3], String>,
    /// For each tier.
    marks: Vec<ProgramFd>,
}

/// What is done in one namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Treatment {
    pub is_protected: bool,
    /// The highest tier that what it sends may carry.
    pub ceiling: Option<Tier>,
    /// One of its addresses, if requests are timed on its loopback.
    pub home: Option<Address>,
    pub alias: Option<Address>,
}

/// Dropping it, on any thread, detaches the programs.
pub struct InsideLink {
    /// The one that must run first is the last.
    attachments: Vec<Attachment>,
    is_protected: bool,
    pub untimed: Option<String>,
}

impl InsideHooks {
    pub(super) fn load(ebpf: &mut Ebpf) -> Result<Self> {
        let admission = load_classifier(ebpf, INSIDE_PROGRAM)?;
        let timing = load_tracking(ebpf, ["shedder_ct_out", "shedder_ct_in", "shedder_ct_lo"])
            .map_err(|error| format!("the kernel refused the program: {error}"));
        let marks =
            Tier::ALL.into_iter().map(|tier| marking::load(0, tier)).collect::<Result<_>>()?;
        Ok(Self { admission, timing, marks })
    }

    pub fn attach(&self, interface: &Interface, treatment: Treatment) -> Result<InsideLink> {
        let (Treatment { is_protected, ceiling, home, alias }, name) = (treatment, &interface.name);
        if let Some(home) = home.filter(|_| interface.is_loopback) {
            let attachments = self.time_loopback(interface, home);
            let untimed = attachments.as_ref().err().map(|error| format!("{error:#}"));
            let attachments = attachments.unwrap_or_default();
            return Ok(InsideLink { attachments, is_protected: false, untimed });
        }
        let first = |program, direction, role| {
            Attachment::at_tc(program, interface, Seat::first(direction, role))
                .with_context(|| format!("cannot attach to its {name}"))
        };
        let mut link = InsideLink { attachments: Vec::new(), is_protected, untimed: None };
        if let Some(tier) = ceiling {
            link.attachments.push(first(
                &self.marks[tier.index()],
                Direction::Egress,
                Role::PodMarking,
            )?);
        }
        if !is_protected {
            return Ok(link);
        }
        if let Some(own) = rivals::own_program(interface) {
            bail!("its {name} already has {own}; stop the other daemon");
        }
        let timing = self.timing.as_ref().map_err(Clone::clone).and_then(|programs| {
            let both = programs.iter().zip([Direction::Egress, Direction::Ingress]);
            let both: Result<Vec<_>> =
                both.map(|(it, direction)| first(it, direction, Role::Timing)).collect();
            both.map_err(|error| format!("{error:#}"))
        });
        link.untimed = timing.map(|both| link.attachments.extend(both)).err();
        // Each goes ahead of the one before.
        link.attachments.push(first(&self.admission, Direction::Ingress, Role::Admission)?);
        if let Some(alias) = alias {
            let naming = load_home(alias)?;
            let attach = |direction, role| {
                Attachment::at_tc(&naming, interface, Seat::first(direction, role))
            };
            // Only the program that times requests wipes the alias from what leaves.
            let timed = link.untimed.is_none().then(|| attach(Direction::Egress, Role::Timing));
            link.attachments.extend(timed.transpose()?);
            link.attachments.push(attach(Direction::Ingress, Role::Admission)?);
        }
        Ok(link)
    }

    fn time_loopback(&self, loopback: &Interface, home: Address) -> Result<Vec<Attachment>> {
        let [.., timing] = self.timing.as_ref().map_err(|why| anyhow!("{why}"))?;
        let naming = load_home(home)?;
        let attach =
            |it| Attachment::at_tc(it, loopback, Seat::first(Direction::Ingress, Role::Timing));
        // The second goes ahead of the first.
        [timing, &naming].into_iter().map(attach).collect()
    }
}

fn load_home(home: Address) -> Result<ProgramFd> {
    let home: [u32; 4] = bytemuck::cast(home);
    let mut ebpf = EbpfLoader::new().btf(None).override_global("HOME", &home, true).load(HOME)?;
    load_classifier(&mut ebpf, "shedder_home")
}

impl InsideLink {
    /// Whether every program is attached, and that for admission is first. It must be asked from inside.
    pub fn is_whole(&self) -> bool {
        self.attachments.iter().all(|it| it.interface().is_some())
            && !(self.is_protected && self.attachments.last().is_some_and(Attachment::is_overtaken))
    }
}
