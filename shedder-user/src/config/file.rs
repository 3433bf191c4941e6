//! The shape of the TOML file.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::Spanned;

use super::{
    ActionName, Attach, Combine, InterfaceName, Law, NamedDscp, PortSpec, Prefix, QuotaLimit, Rate,
    Shed, SocketName,
    decide::DecideFile,
    decode::OrTable,
    route::RouteFile,
    signal::SignalsFile,
    value::{Count, Name, Span, TierName, Untrusted},
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct File {
    pub interfaces: Vec<InterfaceName>,
    pub default_tier: Option<Spanned<TierName>>,
    pub trust_dscp: Vec<Prefix>,
    pub untrusted_dscp: Option<Untrusted>,
    pub exempt: Vec<Prefix>,
    pub reply_rate: Option<Rate>,
    /// Keyed by a tier or `ignore`.
    pub dscp: BTreeMap<Spanned<String>, Vec<Spanned<NamedDscp>>>,
    pub service: Vec<Service>,
    pub quota: Vec<Quota>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct Service {
    pub name: Spanned<Name>,
    pub ports: Vec<Spanned<PortSpec>>,
    #[serde(default)]
    pub observe_ports: Vec<Spanned<PortSpec>>,
    #[serde(default)]
    pub observe_sockets: Vec<SocketName>,
    #[serde(default)]
    pub addresses: Vec<Prefix>,
    pub attach: Option<Spanned<Attach>>,
    pub cgroup: Option<Spanned<String>>,
    pub action: Option<OrTable<ActionName, BTreeMap<TierName, ActionName>>>,
    pub retry_after: Option<Spanned<Span>>,
    pub shed: Option<Spanned<Shed>>,
    pub max_wait: Option<Spanned<Span>>,
    pub max_hold: Option<Spanned<Span>>,
    #[serde(default)]
    pub fair_share: bool,
    #[serde(default)]
    pub dry_run: bool,
    pub law: Option<Law>,
    #[serde(default)]
    pub ladder: Ladder,
    pub combine: Option<Combine>,
    #[serde(default)]
    pub evict: Vec<Spanned<TierName>>,
    #[serde(default)]
    pub inherit: bool,
    #[serde(default)]
    pub signals: SignalsFile,
    #[serde(default)]
    pub rule: Vec<Rule>,
    pub decide: Option<DecideFile>,
    #[serde(default)]
    pub route: Vec<RouteFile>,
}

impl Service {
    pub fn is_inside(&self) -> bool {
        self.attach.as_ref().is_some_and(|attach| *attach.get_ref() == Attach::Inside)
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Ladder {
    pub thresholds: Option<Spanned<Vec<Count>>>,
    pub hysteresis: Option<Spanned<Count>>,
    pub hold: Option<Span>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Rule {
    pub sources: Spanned<Vec<Prefix>>,
    pub tier: TierName,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Quota {
    pub name: Spanned<Name>,
    pub sources: Spanned<Vec<Prefix>>,
    #[serde(default)]
    pub services: Vec<Spanned<Name>>,
    #[serde(rename = "P0", alias = "p0", alias = "0", alias = "critical-plus")]
    pub p0: Option<QuotaLimit>,
    #[serde(rename = "P1", alias = "p1", alias = "1", alias = "critical")]
    pub p1: Option<QuotaLimit>,
    #[serde(rename = "P2", alias = "p2", alias = "2", alias = "sheddable-plus")]
    pub p2: Option<QuotaLimit>,
    #[serde(rename = "P3", alias = "p3", alias = "3", alias = "sheddable")]
    pub p3: Option<Spanned<QuotaLimit>>,
}
