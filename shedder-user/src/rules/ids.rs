//! Which map slot each service and quota group has, so that counters follow names.

use std::collections::BTreeMap;

use shedder_common::{
    MAX_GROUPS, MAX_SERVICES,
    rules::{GroupId, ServiceId},
};

use crate::config::Config;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ids {
    pub services: BTreeMap<String, usize>,
    pub groups: BTreeMap<String, usize>,
}

impl Ids {
    /// Slots for `config`, keeping those of the names that stay.
    pub fn carried_to(&self, config: &Config) -> Self {
        let services =
            config.services.iter().map(|service| (&service.name, service.replica.is_some()));
        let groups = config.quotas.iter().map(|quota| (&quota.name, false));
        Self {
            services: assign(&self.services, services.collect(), MAX_SERVICES),
            groups: assign(&self.groups, groups.collect(), MAX_GROUPS),
        }
    }

    /// The id of a service in the configuration that these ids are for.
    pub fn service(&self, name: &str) -> ServiceId {
        ServiceId::from_bits(self.services[name] as u64)
    }

    /// The id of a group in the configuration that these ids are for.
    pub fn group(&self, name: &str) -> GroupId {
        GroupId(self.groups[name] as u8)
    }

    pub fn service_name(&self, id: ServiceId) -> Option<&str> {
        self.services.iter().find(|(_, slot)| **slot == id.index()).map(|(name, _)| name.as_str())
    }
}

/// A name that is flagged takes the last free slot, since the first are those that are pinned.
fn assign(
    old: &BTreeMap<String, usize>,
    names: Vec<(&String, bool)>,
    slots: usize,
) -> BTreeMap<String, usize> {
    let mut unused = (0..slots).filter(|slot| !old.values().any(|used| used == slot));
    // Slots that the old rules still count into are taken last.
    let mut vacated =
        old.iter().filter(|(name, _)| names.iter().all(|it| it.0 != *name)).map(|(_, slot)| *slot);
    let slot_of = |&(name, is_last): &(&String, bool)| {
        let mut fresh = || if is_last { unused.next_back() } else { unused.next() };
        let slot = old.get(name).copied().or_else(|| fresh().or_else(|| vacated.next()));
        (name.clone(), slot.expect("the configuration is within its limits"))
    };
    names.iter().map(slot_of).collect()
}
