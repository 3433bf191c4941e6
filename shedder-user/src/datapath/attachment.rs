//! One program on one hook of an interface.

use std::{
    fmt,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use anyhow::Result;

use super::{
    clsact::{Filter, Role},
    sys::{self, Direction},
};
use crate::sockets::interface::Interface;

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

/// Dropping it, on any thread, detaches the program, unless it is a link that is pinned.
pub(super) enum Attachment {
    Link(OwnedFd),
    Filter(Filter),
}

/// Where at tc a program goes.
#[derive(Clone, Copy)]
pub(super) struct Seat<'a> {
    pub direction: Direction,
    pub role: Role,
    /// It is first in line, but for this program if both are on tcx.
    pub leader: Option<BorrowedFd<'a>>,
    /// By default, the best that the kernel has.
    pub hook: Option<Hook>,
}

impl Seat<'_> {
    pub fn first(direction: Direction, role: Role) -> Self {
        Self { direction, role, leader: None, hook: None }
    }
}

impl Attachment {
    pub fn at_tc(program: impl AsFd, interface: &Interface, seat: Seat) -> Result<Self> {
        let Seat { direction, role, leader, hook } = seat;
        if hook != Some(Hook::Clsact) {
            match sys::create_tcx_link(&program, interface.index, direction, leader) {
                // The kernel does not know tcx.
                Err(error) if hook.is_none() && error.raw_os_error() == Some(libc::EINVAL) => {}
                link => return Ok(Self::Link(link?)),
            }
        }
        Filter::add(program, interface, direction, role).map(Self::Filter)
    }

    /// For one at tc.
    pub fn hook(&self) -> Hook {
        if matches!(self, Self::Link(_)) { Hook::Tcx } else { Hook::Clsact }
    }

    /// The index of its interface, unless that has gone or someone has detached the program.
    pub fn interface(&self) -> Option<u32> {
        match self {
            Self::Link(link) => Some(sys::link_target(link).ok()?.interface).filter(|it| *it != 0),
            Self::Filter(filter) => filter.interface(),
        }
    }

    /// Whether another program has since been put ahead of it at tc ingress.
    pub fn is_overtaken(&self) -> bool {
        match self {
            Self::Link(link) => sys::link_target(link).is_ok_and(|own| {
                let line = || sys::tcx_programs(own.interface).unwrap_or_default();
                !own.is_xdp && line().first().is_some_and(|first| *first != own.program)
            }),
            Self::Filter(filter) => filter.is_overtaken(),
        }
    }
}
