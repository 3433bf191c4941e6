//! A configuration with the slots that it has in the maps.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Result;
use shedder_common::rules::ServiceId;

use crate::{
    config::{Config, Service},
    rules::{Compiled, Ids, compile},
    text,
};

/// A service and its place in the maps.
#[derive(Clone)]
pub struct Slot {
    pub id: ServiceId,
    pub service: Arc<Service>,
    /// The same for the same name and ports, in any release.
    pub identity: u64,
}

/// FNV-1a, since the standard library's hash may change.
fn identity(service: &Service) -> u64 {
    let ports: BTreeSet<_> = service.ports.iter().map(ToString::to_string).collect();
    let text = format!("{}\n{}", service.name, text::list(ports));
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    })
}

impl Slot {
    /// Whether both are the same service, perhaps from before and after a reload.
    pub fn is(&self, other: &Self) -> bool {
        self.id == other.id && self.service.name == other.service.name
    }
}

#[derive(Clone)]
pub struct Plan {
    pub config: Arc<Config>,
    pub ids: Arc<Ids>,
    pub slots: Arc<[Slot]>,
}

impl Plan {
    pub fn compile(config: Config, earlier: &Ids) -> Result<(Self, Compiled)> {
        let ids = earlier.carried_to(&config);
        let compiled = compile(&config, &ids)?;
        let slot = |service: &Service| Slot {
            id: ids.service(&service.name),
            service: Arc::new(service.clone()),
            identity: identity(service),
        };
        let slots = config.services.iter().map(slot).collect();
        Ok((Self { config: Arc::new(config), ids: Arc::new(ids), slots }, compiled))
    }

    /// The slots of the services that `earlier` does not have.
    pub fn newcomers(&self, earlier: &Ids) -> impl Iterator<Item = ServiceId> {
        let new =
            self.slots.iter().filter(|slot| !earlier.services.contains_key(&slot.service.name));
        new.map(|slot| slot.id)
    }
}
