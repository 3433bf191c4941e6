//! Other programs on an interface: whose they are, and what to do about them.

use super::{
    clsact,
    object::{INSIDE_PROGRAM, PROGRAM, TC_PROGRAM},
    presence::Presence,
    sys,
};
use crate::sockets::interface::Interface;

/// The kind of [`Presence`] that a daemon announces its programs by.
pub(super) const DAEMON: &str = "program";

/// Reading it takes CAP_SYS_ADMIN.
fn name_of(id: u32) -> Option<String> {
    let mut programs = aya::programs::loaded_programs().take(10_000).flatten();
    Some(programs.find(|info| info.id() == id)?.name_as_str()?.into())
}

fn is_ours(id: u32) -> bool {
    match name_of(id) {
        Some(name) => [PROGRAM, TC_PROGRAM, INSIDE_PROGRAM].contains(&name.as_str()),
        None => Presence::is_announced(DAEMON, id),
    }
}

pub fn has_own_xdp(interface: &Interface) -> bool {
    interface.xdp.is_some_and(|xdp| is_ours(xdp.program))
}

/// Names the program of shedder's that already judges an interface's packets, if there is one.
pub fn own_program(interface: &Interface) -> Option<String> {
    if let Some(xdp) = interface.xdp.filter(|xdp| is_ours(xdp.program)) {
        return Some(format!("the XDP program {PROGRAM} (id {})", xdp.program));
    }
    let by_tcx = sys::tcx_programs(interface.index).unwrap_or_default().into_iter().any(is_ours);
    (by_tcx || clsact::has_live_admission(interface).unwrap_or(false))
        .then(|| format!("the tc program {TC_PROGRAM}"))
}

/// Names the program that holds an interface's XDP slot, if there is one.
pub fn xdp_program(interface: &Interface) -> Option<String> {
    let id = interface.xdp?.program;
    Some(format!(
        "the XDP program {}(id {id})",
        name_of(id).map(|name| name + " ").unwrap_or_default()
    ))
}
