//! Compiling a configuration for the verdict logic, and running that logic without a kernel.

mod ids;
pub mod native;
pub mod native_tracker;
mod ports;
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

use crate::config::{self, Config, ConfigError, Prefix, QuotaLimit, Shed};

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
        let is_gated = !service.dry_run && service.decide.is_none();
        let drops = service.actions.map(|action| is_gated && action == Action::Drop);
        *rules.services.get_mut(ids.service(&service.name).index()).expect("ids are in range") =
            rules::Service {
                actions: rules::Service::pack_actions(service.actions),
                dry_run: service.dry_run.into(),
                inherit: service.inherit.into(),
                evicts: (!service.evict.is_empty()).into(),
                decides: service.decide.is_some().into(),
                dropped: drops.iter().rev().fold(0, |bits, &drops| bits << 1 | u8::from(drops)),
                retry_after_secs: service.retry_after.as_secs_f64().ceil() as u16,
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
        let needed = needed | (u64::from(service.shed == Shed::Auto) * Settings::AUTO_TURNS);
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
    for (tables, is_inside) in rules.ports.iter_mut().zip([false, true]) {
        let in_zone: Vec<_> =
            config.services.iter().filter(|it| it.replica.is_some() == is_inside).collect();
        for (table, tcp) in tables.iter_mut().zip([false, true]) {
            ports::fill(
                table,
                &in_zone,
                |it| &it.ports,
                tcp,
                (config.default_tier, ids),
                &mut forest,
            )?;
        }
    }
    let replicas: Vec<_> = config.services.iter().filter(|it| it.replica.is_some()).collect();
    let table = &mut rules.observed_inside;
    ports::fill(
        table,
        &replicas,
        |it| &it.observe_ports,
        true,
        (config.default_tier, ids),
        &mut forest,
    )?;
    observed_ports(config, ids, &mut rules.observed);
    Ok(Compiled { rules, features })
}

/// A port that several services observe is timed for the first.
fn observed_ports(config: &Config, ids: &Ids, table: &mut [u16; 1 << 16]) {
    for service in config.services.iter().rev().filter(|service| service.replica.is_none()) {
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
enum Claim<'a> {
    Exempt,
    Trusted,
    Node,
    Rule {
        service: usize,
        tier: shedder_common::Tier,
    },
    /// `services` are the slots of those that the group applies to.
    Group {
        id: GroupId,
        services: &'a [usize],
    },
}

fn sources(
    config: &Config,
    ids: &Ids,
    forest: &mut Forest,
    classes: &mut [[Source; MAX_SERVICES]],
) -> Result<Link, ConfigError> {
    let covered = |quota: &config::Quota| {
        let services = config.services.iter().filter(|service| quota.applies_to(service));
        services.map(|service| ids.service(&service.name).index()).collect()
    };
    let covered: Vec<Vec<usize>> = config.quotas.iter().map(covered).collect();
    let mut claims: Vec<(Prefix, Claim)> = Vec::new();
    let mut add = |prefixes: &[Prefix], claim| claims.extend(prefixes.iter().map(|&p| (p, claim)));
    add(&config.exempt, Claim::Exempt);
    add(&config.trust_dscp, Claim::Trusted);
    add(&config.node, Claim::Node);
    for service in &config.services {
        let id = ids.service(&service.name).index();
        for rule in &service.rules {
            add(&rule.sources, Claim::Rule { service: id, tier: rule.tier });
        }
    }
    for (quota, services) in config.quotas.iter().zip(&covered) {
        add(&quota.sources, Claim::Group { id: ids.group(&quota.name), services });
    }

    let mut known = HashMap::new();
    forest.plant(&claims, |matching| {
        let (mut exempt, mut trusted, mut node, mut grouped) = (false, false, false, 0);
        let (mut tiers, mut groups) = ([None; MAX_SERVICES], [None; MAX_SERVICES]);
        for claim in matching {
            match *claim {
                Claim::Exempt => exempt = true,
                Claim::Trusted => trusted = true,
                Claim::Node => node = true,
                Claim::Rule { service, tier } => _ = tiers[service].get_or_insert(tier),
                Claim::Group { id, services } if grouped < config.services.len() => {
                    for index in services {
                        grouped += usize::from(groups[*index].is_none());
                        groups[*index].get_or_insert(id);
                    }
                }
                Claim::Group { .. } => {}
            }
        }
        let mut class = [Source::default(); MAX_SERVICES];
        for index in ids.services.values().copied() {
            let source = Source::new(exempt, trusted, tiers[index], groups[index]);
            class[index] = if node { source.at_node() } else { source };
        }
        // Prefixes nest or are disjoint, so each adds at most one class.
        let next = known.len();
        let index = *known.entry(class).or_insert(next);
        classes[index] = class;
        index as u16
    })
}
