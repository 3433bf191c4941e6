//! Compiling a configuration for the verdict logic, and running that logic without a kernel.

mod ids;
pub mod native;
pub mod native_ledger;
pub mod native_timing;
mod tree;

use std::collections::HashMap;

pub use ids::Ids;
use shedder_common::{
    MAX_SERVICES,
    maps::Settings,
    quota::Quota,
    rules::{self, Action, GroupId, Link, MaybeTier, Port, Protocol, Rules, Source},
};
use tree::Forest;

use crate::config::{Config, ConfigError, LIFELINES, Prefix, QuotaLimit, Service, Shed};

/// A configuration in the form that the XDP program reads.
pub struct Compiled {
    pub rules: Box<Rules>,
    /// The [`Settings`] features that these rules need.
    pub features: u64,
}

pub fn compile(config: &Config, ids: &Ids) -> Result<Compiled, ConfigError> {
    let mut rules: Box<Rules> = bytemuck::zeroed_box();
    rules.dscp = config.dscp.map(MaybeTier::new);
    rules.untrusted_may_lower = config.untrusted_may_lower.into();
    rules.reply_cost_ns = (1e9 / config.reply_rate.0).min(1e17) as u64;

    let mut features = u64::from(config.interfaces.len() > 1) * Settings::STACKED;
    for service in &config.services {
        let sheds_requests = service.shed == Shed::Requests;
        *rules.services.get_mut(ids.service(&service.name).index()).expect("ids are in range") =
            rules::Service {
                actions: rules::Service::pack_actions(service.actions),
                dry_run: service.dry_run.into(),
                inherit: service.inherit.into(),
                evicts: (!service.evict.is_empty()).into(),
                retry_after_secs: service.retry_after.as_secs_f64().ceil() as u32,
                max_hold_millis: u32::from(sheds_requests) * service.max_hold.as_millis() as u32,
            };
        let needs = [
            (service.ports.iter().any(|spec| !spec.is_tcp()), Settings::DATAGRAMS),
            (service.actions.contains(&Action::Http503), Settings::RESPONDER),
            (service.inherit, Settings::INHERIT),
            (sheds_requests, Settings::TURNS),
        ];
        let needed: u64 = needs.iter().filter(|(needed, _)| *needed).map(|(_, bit)| bit).sum();
        features |= needed;
        for port in service.ports.iter().filter(|spec| spec.is_tcp()).flat_map(|spec| spec.bounds())
        {
            rules.features[usize::from(port)] |= needed as u8;
        }
    }
    for quota in &config.quotas {
        rules.quotas[ids.group(&quota.name).index()] = quota.limits.map(|limit| match limit {
            Some(QuotaLimit::Rate(rate)) => Quota::rate(rate.0),
            Some(QuotaLimit::Share(share)) => Quota::share(share),
            None => Quota::default(),
        });
    }
    let mut forest = Forest::new(&mut rules.nodes);
    let root = sources(config, ids, &mut forest, &mut rules.sources)?;
    rules.source_tree = forest.entrances(root);
    for (table, tcp) in rules.ports.iter_mut().zip([false, true]) {
        ports(config, ids, tcp, &mut forest, table)?;
    }
    observed_ports(config, ids, &mut rules.observed);
    Ok(Compiled { rules, features })
}

/// A port that several services observe is timed for the first.
fn observed_ports(config: &Config, ids: &Ids, table: &mut [u16; 1 << 16]) {
    for service in config.services.iter().rev() {
        let port = Port::new(ids.service(&service.name), Protocol::Tcp, config.default_tier);
        for spec in &service.observe_ports {
            for number in spec.bounds().filter(|number| spec.covers(true, *number)) {
                table[usize::from(number)] = port.answer();
            }
        }
    }
}

/// What a prefix says of the sources in it.
#[derive(Clone, Copy)]
enum Claim {
    Exempt,
    Trusted,
    Rule {
        service: usize,
        tier: shedder_common::Tier,
    },
    /// `services` has a bit for each service that the group applies to.
    Group {
        id: GroupId,
        services: u64,
    },
}

fn sources(
    config: &Config,
    ids: &Ids,
    forest: &mut Forest,
    classes: &mut [[Source; MAX_SERVICES]],
) -> Result<Link, ConfigError> {
    let mut claims: Vec<(Prefix, Claim)> = Vec::new();
    let mut add = |prefixes: &[Prefix], claim| claims.extend(prefixes.iter().map(|&p| (p, claim)));
    add(&config.exempt, Claim::Exempt);
    add(&config.trust_dscp, Claim::Trusted);
    for service in &config.services {
        let id = ids.service(&service.name).index();
        for rule in &service.rules {
            add(&rule.sources, Claim::Rule { service: id, tier: rule.tier });
        }
    }
    for quota in &config.quotas {
        let covered = config.services.iter().filter(|service| quota.applies_to(service));
        let services = covered.map(|service| 1 << ids.service(&service.name).index()).sum();
        add(&quota.sources, Claim::Group { id: ids.group(&quota.name), services });
    }

    let mut known = HashMap::new();
    forest.plant(&claims, |matching| {
        let (mut exempt, mut trusted) = (false, false);
        let (mut tiers, mut groups, mut grouped) = ([None; MAX_SERVICES], [None; MAX_SERVICES], 0);
        for claim in matching {
            match *claim {
                Claim::Exempt => exempt = true,
                Claim::Trusted => trusted = true,
                Claim::Rule { service, tier } => _ = tiers[service].get_or_insert(tier),
                Claim::Group { id, services } if services & !grouped != 0 => {
                    let is_covered = |index: &usize| services >> index & 1 != 0;
                    for index in (0..MAX_SERVICES).filter(is_covered) {
                        groups[index].get_or_insert(id);
                    }
                    grouped |= services;
                }
                Claim::Group { .. } => {}
            }
        }
        let class: [Source; MAX_SERVICES] =
            std::array::from_fn(|index| Source::new(exempt, trusted, tiers[index], groups[index]));
        // Prefixes nest or are disjoint, so each adds at most one class.
        let next = known.len();
        let index = *known.entry(class).or_insert(next);
        classes[index] = class;
        index as u16
    })
}

fn ports(
    config: &Config,
    ids: &Ids,
    tcp: bool,
    forest: &mut Forest,
    table: &mut [Link; 1 << 16],
) -> Result<(), ConfigError> {
    // Between two edges every port is alike. SSH and BGP differ from their neighbours.
    let specs = config.services.iter().flat_map(|service| &service.ports);
    let bounds = specs.map(|spec| spec.bounds()).chain(LIFELINES.map(|port| port..=port));
    let mut edges: Vec<usize> = bounds
        .flat_map(|bounds| [usize::from(*bounds.start()), usize::from(*bounds.end()) + 1])
        .collect();
    edges.sort_unstable();
    edges.dedup();

    let mut planted: std::collections::BTreeMap<Vec<Port>, Link> = Default::default();
    for &[from, to] in edges.array_windows() {
        let owner = |service: &'_ Service| {
            let spec = service.ports.iter().find(|spec| spec.covers(tcp, from as u16))?;
            let tier = spec.tier.unwrap_or(config.default_tier);
            Some(Port::new(ids.service(&service.name), spec.protocol, tier))
        };
        let (services, owners): (Vec<_>, Vec<_>) =
            config.services.iter().filter_map(|service| Some((service, owner(service)?))).unzip();
        let link = match (services.first(), planted.get(&owners)) {
            (None, _) => continue,
            (Some(only), _) if only.addresses.is_empty() => Link::to_answer(owners[0].answer()),
            (_, Some(link)) => *link,
            (_, None) => {
                let claims: Vec<_> = services
                    .iter()
                    .zip(&owners)
                    .flat_map(|(service, port)| service.addresses.iter().map(|&p| (p, *port)))
                    .collect();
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
