//! Which replicas get a slot. Those that have one keep it, whatever comes later.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use shedder_common::{MAX_PREFIXES, MAX_SERVICES, packet::Address};

use super::roster::Member;
use crate::config::{Attach, Config, Prefix, Service};

/// So that one Kubernetes namespace cannot take all of a node's.
const SLOTS_PER_TENANT: usize = MAX_SERVICES / 2;
const PREFIXES_PER_TENANT: usize = 256;

#[derive(Default)]
struct Share {
    slots: usize,
    prefixes: BTreeSet<Prefix>,
}

impl Share {
    fn prefixes_with(&self, service: &Service) -> usize {
        let new: BTreeSet<_> =
            service.source_prefixes().filter(|it| !self.prefixes.contains(it)).collect();
        self.prefixes.len() + new.len()
    }

    fn take(&mut self, service: &Service) {
        self.slots += 1;
        self.prefixes.extend(service.source_prefixes());
    }
}

pub struct Choice<'a> {
    all: Share,
    tenants: BTreeMap<&'a str, Share>,
    names: BTreeSet<String>,
    /// For each address that is taken: the namespace that has it, and the services there.
    owners: BTreeMap<Prefix, (u64, Vec<&'a Service>)>,
}

impl<'a> Choice<'a> {
    pub fn new(written: &Config, node: &[Prefix]) -> Self {
        let slots = written.services.iter().filter(|it| it.attach == Attach::Host).count();
        let all =
            Share { slots, prefixes: written.source_prefixes().chain(node).copied().collect() };
        let names = written.services.iter().map(|it| it.name.clone()).collect();
        Self { all, tenants: BTreeMap::new(), names, owners: BTreeMap::new() }
    }

    /// Takes a member with these settings, or says why not. `tenant` is a pod's namespace.
    /// Returns the alias of a container whose address another has.
    pub fn admit(
        &mut self,
        member: &Member,
        service: &'a Service,
        tenant: Option<&'a str>,
    ) -> Result<Option<Prefix>, String> {
        let Member { replica, addresses, .. } = member;
        let is_anothers =
            |address| self.owners.get(address).is_some_and(|it| it.0 != replica.namespace);
        // Two pods have one address only while one of them is going.
        let alias = (tenant.is_none() && addresses.iter().any(is_anothers))
            .then(|| IpAddr::from(Address::alias(replica.namespace)).into());
        let addresses = if alias.is_some() { alias.as_slice() } else { addresses };
        let label = crate::text::replica_label(&replica.service, &replica.name);
        let share = tenant.and_then(|tenant| self.tenants.get(tenant));
        let shares_port = |other: &&Service| {
            other.ports.iter().any(|it| service.ports.iter().any(|own| own.overlap(it).is_some()))
        };
        let is_taken = |address: &&Prefix| {
            self.owners.get(address).is_some_and(|(owner, there)| {
                *owner != replica.namespace || there.iter().any(shares_port)
            })
        };
        if self.all.slots >= MAX_SERVICES {
            return Err(format!("past the limit of {MAX_SERVICES} services and replicas"));
        } else if share.is_some_and(|it| it.slots >= SLOTS_PER_TENANT) {
            return Err(format!(
                "past the limit of {SLOTS_PER_TENANT} pods of one namespace on a node"
            ));
        } else if share.is_some_and(|it| it.prefixes_with(service) > PREFIXES_PER_TENANT) {
            return Err(format!(
                "past the limit of {PREFIXES_PER_TENANT} prefixes of one namespace on a node"
            ));
        } else if self.all.prefixes_with(service) > MAX_PREFIXES {
            return Err(format!("past the limit of {MAX_PREFIXES} prefixes"));
        } else if let Some(address) = addresses.iter().find(is_taken) {
            return Err(format!(
                "another replica has {address} too, and they are told apart by address and port"
            ));
        } else if self.names.contains(&label)
            || tenant.is_some() && self.names.contains(&replica.service)
        {
            return Err("another service has that name".into());
        }
        self.names.insert(label);
        self.all.take(service);
        tenant.into_iter().for_each(|tenant| self.tenants.entry(tenant).or_default().take(service));
        for address in addresses {
            self.owners.entry(*address).or_insert((replica.namespace, Vec::new())).1.push(service);
        }
        Ok(alias)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Replica, Source, annotations};

    fn member(number: u16, address: u16) -> Member {
        let (cgroups, probed_ports) = Default::default();
        let name = number.to_string();
        let replica = Replica {
            service: "a/b".into(),
            name,
            cgroups,
            namespace: number.into(),
            probed_ports,
            alias: None,
            untimed: None,
            tenant: None,
        };
        Member {
            replica,
            addresses: vec![IpAddr::from((10 << 24 | u32::from(address)).to_be_bytes()).into()],
            namespace: Default::default(),
            annotated: None,
        }
    }

    #[test]
    fn no_namespace_takes_all_slots_or_prefixes_and_no_address_is_taken_twice() {
        let flags = Source { kubernetes: true, ..Source::default() };
        let pod = |config: &str| annotations::service("a/b".into(), "80", config, &flags).unwrap();
        let with_prefixes = |number| {
            let sources: Vec<_> = (0..32).map(|host| format!("10.1.{number}.{host}")).collect();
            pod(&format!("[[rule]]\ntier = 'P3'\nsources = {sources:?}"))
        };
        let (plain, greedy): (_, Vec<_>) = (pod(""), (0..10).map(with_prefixes).collect());
        let mut choice = Choice::new(&flags.parse("").unwrap(), &[]);
        let mut numbers = 0..;
        let mut admits = |service, tenant| {
            numbers
                .next()
                .is_some_and(|it| choice.admit(&member(it, it), service, Some(tenant)).is_ok())
        };
        assert_eq!(greedy.iter().filter(|it| admits(it, "greedy")).count(), 8);
        assert_eq!(
            ["a", "b", "c"].map(|tenant| (0..200).filter(|_| admits(&plain, tenant)).count()),
            [128, 120, 0]
        );

        let mut choice = Choice::new(&flags.parse("").unwrap(), &[]);
        assert_eq!(choice.admit(&member(1, 1), &plain, None), Ok(None));
        assert!(
            choice.admit(&member(2, 1), &plain, Some("a")).unwrap_err().contains("10.0.0.1/32")
        );
        assert!(choice.admit(&member(3, 1), &plain, None).unwrap().is_some());
    }
}
