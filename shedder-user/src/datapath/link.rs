//! Attaching the admission program to an interface in the mode that suits it.

use std::{io, os::fd::AsFd};

use anyhow::{Context, Result, anyhow, bail};

use super::{
    attachment::{Attachment, Hook, Seat},
    clsact::Role,
    program::Program,
    rivals,
    sys::{self, Direction},
};
use crate::{
    config::Mode,
    sockets::{
        drivers,
        interface::{Framing, Interface},
    },
};

const GENERIC: u32 = 1 << 1;
const NATIVE: u32 = 1 << 2;

/// An attachment. Dropping it detaches the program, unless it is pinned.
pub struct Link {
    pub(super) attachment: Attachment,
    pub mode: Mode,
    /// Why `auto` is in this mode, unless it found native XDP best.
    pub reason: Option<String>,
    /// How it slows the traffic that it admits, if it is native XDP on a software device.
    pub slowdown: Option<String>,
}

impl Link {
    pub(super) fn new(attachment: Attachment, interface: &Interface, mode: Mode) -> Self {
        let slowdown = (mode == Mode::Native).then(|| drivers::slowdown(interface)).flatten();
        Self { attachment, mode, reason: None, slowdown }
    }

    /// Attaches to an interface that no other shedder is on.
    pub fn attach(program: &Program, interface: &Interface, mode: Mode) -> Result<Self> {
        let name = &interface.name;
        if interface.framing == Framing::Other {
            bail!(
                "{name} has a link header that shedder does not read; attach to an Ethernet \
                 interface, or to one that carries bare IP"
            );
        }
        if let Some(own) = rivals::own_program(interface) {
            bail!(
                "{name} already has {own}; stop the other daemon, or if it was pinned give the same \
                 --pin DIR or run `shedder detach --pin DIR`"
            );
        }
        match mode {
            Mode::Tc => Self::at_tc(program, interface, None),
            Mode::Auto => Self::at_best_hook(program, interface),
            _ => Self::at_xdp(program.xdp()?, interface, mode).map_err(|why| {
                anyhow!("cannot attach to {name} in {mode} mode: {why}; or use --mode auto")
            }),
        }
    }

    fn at_best_hook(program: &Program, interface: &Interface) -> Result<Self> {
        let native = match Self::why_not_native(interface) {
            Some(why) => Err(why),
            None => Self::at_xdp(program.xdp()?, interface, Mode::Native),
        };
        native
            .or_else(|why| Ok(Self { reason: Some(why), ..Self::at_tc(program, interface, None)? }))
    }

    /// Why `auto` would not even try native XDP.
    pub fn why_not_native(interface: &Interface) -> Option<String> {
        why_no_xdp(interface).or_else(|| drivers::slowdown(interface))
    }

    fn at_xdp(program: impl AsFd, interface: &Interface, mode: Mode) -> Result<Self, String> {
        why_no_xdp(interface).map_or(Ok(()), Err)?;
        let flags = if mode == Mode::Native { NATIVE } else { GENERIC };
        let link = sys::create_link(program, interface.index, flags);
        let link = link.map_err(|error| refusal(interface, mode, &error))?;
        Ok(Self::new(Attachment::Link(link), interface, mode))
    }

    /// Attaches first in line at tc ingress, by `hook` or else the best that the kernel has.
    pub fn at_tc(program: &Program, interface: &Interface, hook: Option<Hook>) -> Result<Self> {
        let seat = Seat { hook, ..Seat::first(Direction::Ingress, Role::Admission) };
        let attachment = Attachment::at_tc(program.tc()?, interface, seat)
            .with_context(|| format!("cannot attach to {} in tc mode", interface.name))?;
        Ok(Self::new(attachment, interface, Mode::Tc))
    }

    /// Puts `program` in place of a pinned link's, with no moment in which neither runs.
    pub fn switch_to(&self, program: &Program) -> Result<()> {
        let Attachment::Link(link) = &self.attachment else { bail!("a filter cannot be pinned") };
        sys::update_link(link, if self.mode == Mode::Tc { program.tc()? } else { program.xdp()? })
            .context("cannot replace the pinned program, which stays attached")
    }

    /// The index of the interface that the link is on, unless that has gone.
    pub fn interface(&self) -> Option<u32> {
        self.attachment.interface()
    }

    pub fn hook(&self) -> Option<Hook> {
        (self.mode == Mode::Tc).then(|| self.attachment.hook())
    }

    /// Whether a newer program runs before it, and may end the line.
    pub fn is_overtaken(&self) -> bool {
        self.mode == Mode::Tc && self.attachment.is_overtaken()
    }

    /// Whether filters run before it that it cannot pass.
    pub fn is_outranked(&self) -> bool {
        matches!(&self.attachment, Attachment::Filter(filter) if filter.is_outranked())
    }

    pub fn move_to_front(&mut self, program: &Program, interface: &Interface) -> Result<()> {
        // tcx takes a program only once.
        if let Attachment::Link(link) = &self.attachment {
            sys::detach_link(link)?;
        }
        self.attachment = Self::at_tc(program, interface, self.hook())?.attachment;
        Ok(())
    }

    /// Leaves the program attached when the process ends, if it is pinned or a filter.
    pub fn leave(self) {
        std::mem::forget(self.attachment);
    }
}

fn why_no_xdp(interface: &Interface) -> Option<String> {
    if interface.framing != Framing::Ethernet {
        return Some("its packets have no Ethernet header, which XDP needs".into());
    }
    let other = rivals::xdp_program(interface)?;
    Some(format!("it already has {other}, which shedder never replaces"))
}

fn refusal(interface: &Interface, mode: Mode, error: &io::Error) -> String {
    match (error.raw_os_error(), &interface.kind) {
        (Some(libc::EBUSY | libc::EEXIST), _) => {
            "it, or a device above or below it, already has an XDP program".into()
        }
        _ if mode != Mode::Native => format!("the kernel refused ({error})"),
        _ if interface.is_loopback => "the loopback has no native XDP".into(),
        (Some(libc::EOPNOTSUPP), Some(kind)) => format!("a {kind} device has no native XDP"),
        _ => {
            let obstacles = drivers::obstacles(interface).into_iter();
            let hints = obstacles.map(|it| format!("; {} (`{}`)", it.found, it.fix));
            format!("the driver refused ({error}){}", hints.collect::<String>())
        }
    }
}
