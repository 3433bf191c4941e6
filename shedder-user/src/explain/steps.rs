//! The steps that connections and requests have in common.

use std::net::IpAddr;

use shedder_common::Tier;

use crate::config::{Config, Prefix, Quota, Service};

pub fn matching(prefixes: &[Prefix], address: IpAddr) -> Option<&Prefix> {
    prefixes.iter().find(|prefix| prefix.contains(address))
}

pub fn unmarked_step(
    config: &Config,
    service: &Service,
    port_tier: Option<Tier>,
    from: IpAddr,
) -> String {
    let rule = service
        .rules
        .iter()
        .zip(1..)
        .find_map(|(rule, number)| Some((number, matching(&rule.sources, from)?, rule.tier)));
    match (rule, port_tier) {
        (Some((number, prefix, tier)), _) => {
            format!("rule {number} makes it {tier}: its sources have {prefix}")
        }
        (None, Some(tier)) => format!("the port makes it {tier}"),
        (None, None) => format!("default-tier makes it {}", config.default_tier),
    }
}

pub fn quota_step(quota: Option<&Quota>, tier: Tier) -> Option<String> {
    let (name, limit) = (&quota?.name, quota?.limits[tier.index()]?);
    Some(format!(
        "quota {name:?} allows {limit} in {tier}; the excess counts as {} or lower",
        tier.for_retry()
    ))
}
