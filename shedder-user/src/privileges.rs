//! Checking for capabilities, and giving up those that are not needed.

use anyhow::{Context, Result, bail};
pub use rustix::thread::CapabilitySet as Capability;
use rustix::thread::{CapabilitySets, capabilities, set_capabilities, set_no_new_privs};

/// CAP_PERFMON lifts the verifier's ban on arithmetic with packet pointers.
pub const TO_LOAD: [Capability; 3] = [Capability::BPF, Capability::NET_ADMIN, Capability::PERFMON];

/// The capabilities by name, such as `CAP_BPF, CAP_NET_ADMIN`.
pub fn names(set: Capability) -> String {
    crate::text::list(set.iter_names().map(|(name, _)| format!("CAP_{name}")))
}

/// Those of `needed` that the calling thread lacks.
pub fn missing(needed: &[Capability]) -> Capability {
    let mut held = capabilities(None).map_or(Capability::empty(), |sets| sets.effective);
    // The kernel takes CAP_SYS_ADMIN for either of the two that were split from it.
    if held.contains(Capability::SYS_ADMIN) {
        held |= Capability::BPF | Capability::PERFMON;
    }
    needed.iter().copied().collect::<Capability>().difference(held)
}

pub fn require(needed: &[Capability], purpose: &str) -> Result<()> {
    let missing = missing(needed);
    if !missing.is_empty() {
        bail!(
            "{purpose} needs {}, which this process lacks; start it with sudo, or grant that",
            names(missing)
        );
    }
    Ok(())
}

/// Gives up for good every capability but `kept`, in this thread and those that it starts.
pub fn keep_only(mut kept: Capability) -> Result<()> {
    let held = capabilities(None)?.permitted;
    if kept.contains(Capability::BPF) && !held.contains(Capability::BPF) {
        kept |= Capability::SYS_ADMIN;
    }
    let kept = kept & held;
    set_no_new_privs(true)?;
    set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: Capability::empty() },
    )
    .context("cannot drop capabilities")
}
