//! Carrying on from the last daemon, across a pinned restart.

use anyhow::Result;
use shedder_common::rules::ServiceId;

use super::plan::{Plan, Slot};
use crate::{
    clock,
    datapath::{Gates, Pins},
    engine::{Lease, Memory},
};

/// The memories that were left for the plan's services.
pub fn recall(pins: Option<&Pins>, plan: &Plan) -> Vec<(ServiceId, Memory)> {
    let Some(memories) = pins.and_then(Pins::recall) else { return Vec::new() };
    let recalled = |slot: &Slot| Some((slot.id, memories.get(slot.id, slot.identity)?));
    plan.slots.iter().filter_map(recalled).collect()
}

/// Gives a program that is not attached yet the gates that still stand, for the rest of their leases.
pub fn carry_gates(recalled: &[(ServiceId, Memory)], plan: &Plan, gates: &mut Gates) -> Result<()> {
    gates.pulse()?;
    for (id, memory) in recalled {
        let now = clock::now();
        if let Some(Lease { gate, since }) = memory.lease(now) {
            gates.set_aged(*id, gate.keep, gate.meter, now - since)?;
            let (name, keep) = (plan.ids.service_name(*id).unwrap_or_default(), gate.keep.index());
            log::info!("service {name}: carrying on from the last daemon's keep-tier {keep}");
        }
    }
    Ok(())
}
