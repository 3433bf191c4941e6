//! The table from a port, and where need be a destination address, to a service and a tier.

use std::collections::BTreeMap;

use shedder_common::{
    Tier,
    rules::{Link, Port},
};

use super::{ids::Ids, tree::Forest};
use crate::config::{ConfigError, LIFELINES, PortSpec, Prefix, Service};

fn probed_ports(service: &Service) -> &[u16] {
    service.replica.as_ref().map_or(&[], |replica| &replica.probed_ports)
}

/// Where several services have a destination, the first gets it.
pub(super) fn fill(
    table: &mut [Link; 1 << 16],
    services: &[&Service],
    specs_of: fn(&Service) -> &[PortSpec],
    tcp: bool,
    (default_tier, ids): (Tier, &Ids),
    forest: &mut Forest,
) -> Result<(), ConfigError> {
    // Between two edges every port is alike. SSH, BGP and probed ones differ from their neighbours.
    let specs = services.iter().flat_map(|service| specs_of(service));
    let singles = services.iter().flat_map(|service| probed_ports(service)).chain(&LIFELINES);
    let bounds = specs.map(|spec| spec.bounds()).chain(singles.map(|port| *port..=*port));
    let mut edges: Vec<usize> = bounds
        .flat_map(|bounds| [usize::from(*bounds.start()), usize::from(*bounds.end()) + 1])
        .collect();
    edges.sort_unstable();
    edges.dedup();

    let mut planted: BTreeMap<Vec<Port>, Link> = BTreeMap::new();
    for &[from, to] in edges.array_windows() {
        let owner = |service: &Service| {
            let spec = specs_of(service).iter().find(|spec| spec.covers(tcp, from as u16))?;
            let port = Port::new(
                ids.service(&service.name),
                spec.protocol,
                spec.tier.unwrap_or(default_tier),
            );
            Some(if tcp && probed_ports(service).contains(&(from as u16)) {
                port.probed()
            } else {
                port
            })
        };
        let (services, owners): (Vec<&Service>, Vec<_>) =
            services.iter().filter_map(|service| Some((*service, owner(service)?))).unzip();
        let link = match (services.first(), planted.get(&owners)) {
            (None, _) => continue,
            (Some(first), _) if first.addresses.is_empty() => Link::to_answer(owners[0].answer()),
            (_, Some(link)) => *link,
            (_, None) => {
                let claims_of = |(service, port): (&&Service, &Port)| {
                    let addresses = match service.replica.as_ref().map(|it| it.alias.as_slice()) {
                        Some(alias @ [_]) => alias,
                        _ if service.addresses.is_empty() => &Prefix::ALL[..],
                        _ => &service.addresses,
                    };
                    addresses.iter().map(|prefix| (*prefix, *port)).collect::<Vec<_>>()
                };
                let claims: Vec<_> = services.iter().zip(&owners).flat_map(claims_of).collect();
                let link =
                    forest.plant(&claims, |ports| ports.next().map_or(0, |port| port.answer()))?;
                planted.insert(owners, link);
                link
            }
        };
        table[from..to].fill(link);
    }
    Ok(())
}
