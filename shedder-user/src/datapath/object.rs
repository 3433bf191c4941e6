//! The embedded BPF objects, and taking maps out of them.

use anyhow::{Context, Result};
use aya::{
    Ebpf, Pod,
    maps::{Map, ProgramArray},
    programs::{ProgramFd, SchedClassifier},
};

pub(super) const ADMISSION: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/admission"));
pub(super) const HOME: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/home"));
/// The programs that the packet benchmark measures others against.
pub const FLOOR: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/floor"));
pub(super) const PROGRAM: &str = "shedder";
pub(super) const TC_PROGRAM: &str = "shedder_tc";
pub(super) const INSIDE_PROGRAM: &str = "shedder_ct";
/// For ingress, egress and the loopback.
pub(super) const TIMING_PROGRAMS: [&str; 3] = ["shedder_in", "shedder_out", "shedder_local"];
/// What those end in, as do the ones for containers.
pub(super) const TRACKER_PROGRAM: &str = "shedder_track";
pub(super) const ASKING_PROGRAM: &str = "shedder_ask";
pub(super) const CLOCK_PROGRAM: &str = "read_clock";

/// Lets aya copy a type that bytemuck has shown to be plain data.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Plain<T>(pub T);

// SAFETY: `bytemuck::Pod` promises all that `aya::Pod` asks.
unsafe impl<T: bytemuck::Pod> Pod for Plain<T> {}
// SAFETY: `Plain` is `repr(transparent)` over `T` and adds no invariant.
unsafe impl<T> bytemuck::TransparentWrapper<T> for Plain<T> {}

pub(super) fn take_map<M: TryFrom<Map, Error = aya::maps::MapError>>(
    ebpf: &mut Ebpf,
    name: &str,
) -> Result<M> {
    let map = ebpf.take_map(name).with_context(|| format!("the BPF object has no map {name}"))?;
    Ok(M::try_from(map)?)
}

pub(super) fn load_classifier(ebpf: &mut Ebpf, name: &str) -> Result<ProgramFd> {
    let program: &mut SchedClassifier = ebpf
        .program_mut(name)
        .with_context(|| format!("the BPF object has no program {name}"))?
        .try_into()?;
    if program.fd().is_err() {
        program.load()?;
    }
    Ok(program.fd()?.try_clone()?)
}

/// Loads programs that end in the tracker, which works for as long as `ebpf` is kept.
pub(super) fn load_tracking(ebpf: &mut Ebpf, names: [&str; 3]) -> Result<[ProgramFd; 3]> {
    let tracker = load_classifier(ebpf, TRACKER_PROGRAM)?;
    let calls = ebpf.map_mut("TRACKER").context("the BPF object has no map TRACKER")?;
    ProgramArray::try_from(calls)?.set(0, &tracker, 0)?;
    let [first, second, third] = names.map(|name| load_classifier(ebpf, name));
    Ok([first?, second?, third?])
}
