//! Attaching the program to an interface, and saying why when that fails.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use anyhow::{Context, Result, anyhow, bail};

use super::{object::PROGRAM, sys};
use crate::{
    config::Mode,
    sockets::interface::{AttachedXdp, Interface},
};

const GENERIC: u32 = 1 << 1;
const NATIVE: u32 = 1 << 2;

/// An attachment. Dropping it detaches the program, unless it is pinned.
pub struct Link {
    pub(super) fd: OwnedFd,
    pub mode: Mode,
    /// Why `auto` did not get native mode.
    pub fallback: Option<String>,
}

impl Link {
    /// Attaches to an interface that has no XDP program.
    pub fn attach(program: &impl AsFd, interface: &Interface, mode: Mode) -> Result<Self> {
        let name = &interface.name;
        if !interface.is_ethernet {
            bail!(
                "{name} carries packets with no Ethernet header, which shedder does not read; \
                 attach to the Ethernet interface that the traffic arrives on"
            );
        }
        if let Some(other) = interface.xdp {
            bail!(explain_conflict(name, other));
        }
        let create = |flags| sys::create_link(program, interface.index, flags);
        let mut fallback = None;
        if mode != Mode::Generic {
            match create(NATIVE) {
                Ok(fd) => return Ok(Self { fd, mode: Mode::Native, fallback }),
                Err(error) if is_taken(&error) => return Err(taken(name)),
                Err(error) => fallback = Some(native_refusal(interface, &error)),
            }
        }
        if let (Mode::Native, Some(why)) = (mode, &fallback) {
            bail!("cannot attach to {name} in native mode: {why}; or use --mode auto");
        }
        match create(GENERIC) {
            Ok(fd) => Ok(Self { fd, mode: Mode::Generic, fallback }),
            Err(error) if is_taken(&error) => Err(taken(name)),
            Err(error) => {
                Err(error).with_context(|| format!("cannot attach to {name} in generic mode"))
            }
        }
    }

    /// Puts `program` in place of the link's, with no moment in which neither runs.
    pub fn switch_to(&self, program: &impl AsFd) -> Result<()> {
        sys::update_link(&self.fd, program)
            .context("cannot replace the pinned program, which stays attached")
    }

    /// The index of the interface that the link is on, unless that has gone.
    pub fn interface(&self) -> Option<u32> {
        sys::link_target(&self.fd).ok().map(|(index, _)| index).filter(|index| *index != 0)
    }
}

fn is_taken(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EEXIST))
}

fn taken(name: &str) -> anyhow::Error {
    anyhow!("{name}, or the bond that it is part of, already has an XDP program; remove that first")
}

fn native_refusal(interface: &Interface, error: &io::Error) -> String {
    let Interface { name, mtu, .. } = interface;
    if error.raw_os_error() == Some(libc::EOPNOTSUPP) && interface.kind.is_some() {
        return format!(
            "a {} device has no native XDP",
            interface.kind.as_deref().unwrap_or_default()
        );
    }
    let jumbo = if *mtu > 1500 {
        format!("the MTU of {mtu} may be too large (`ip link set {name} mtu 1500`), or ")
    } else {
        String::new()
    };
    format!(
        "the driver refused ({error}); {jumbo}it may need LRO off (`ethtool -K {name} lro off`) or \
         spare queues (halve them with `ethtool -L {name} combined N`)"
    )
}

/// Listing programs takes CAP_SYS_ADMIN; without it there is only the id.
fn program_name(attached: AttachedXdp) -> Option<String> {
    let mut programs = aya::programs::loaded_programs().take(10_000).flatten();
    Some(programs.find(|info| info.id() == attached.program)?.name_as_str()?.into())
}

pub fn is_ours(attached: AttachedXdp) -> bool {
    program_name(attached).as_deref() == Some(PROGRAM)
}

/// Names the program that is in the way, and says what to do.
pub fn explain_conflict(interface: &str, other: AttachedXdp) -> String {
    let id = other.program;
    match program_name(other).as_deref() {
        Some(PROGRAM) => format!(
            "{interface} already has the XDP program {PROGRAM} (id {id}); stop the other daemon, or if it \
             was pinned give the same --pin DIR or run `shedder detach --pin DIR`"
        ),
        name => format!(
            "{interface} already has the XDP program {}(id {id}), which shedder never replaces; remove it \
             with the tool that loaded it (see `bpftool prog show id {id}`)",
            name.map(|name| format!("{name} ")).unwrap_or_default()
        ),
    }
}
