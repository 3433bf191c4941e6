//! A configuration that has passed every check.

use std::{path::PathBuf, time::Duration};

use shedder_common::{
    Tier,
    rules::{Action, Protocol},
};

use super::{
    Attach, Combine, Decide, InterfaceName, Law, PortSpec, Prefix, QuotaLimit, Rate, Scrape, Shed,
    Signal, SignalKind, SocketName,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub interfaces: Vec<InterfaceName>,
    pub default_tier: Tier,
    pub trust_dscp: Vec<Prefix>,
    pub untrusted_may_lower: bool,
    pub exempt: Vec<Prefix>,
    /// The node's own addresses, which its probes of pods come from. No file gives them.
    pub node: Vec<Prefix>,
    /// The tier of each DSCP value.
    pub dscp: [Option<Tier>; 64],
    /// The budget for resets and 503 frames, per service.
    pub reply_rate: Rate,
    pub services: Vec<Service>,
    pub quotas: Vec<Quota>,
}

impl Config {
    pub fn has_service(&self, attach: Attach) -> bool {
        self.services.iter().any(|service| service.attach == attach)
    }

    /// Those of the sources that it says anything of.
    pub fn source_prefixes(&self) -> impl Iterator<Item = &Prefix> {
        let of_quotas = self.quotas.iter().flat_map(|quota| &quota.sources);
        let of_rules = self.services.iter().flat_map(Service::source_prefixes);
        self.trust_dscp
            .iter()
            .chain(&self.exempt)
            .chain(&self.node)
            .chain(of_quotas)
            .chain(of_rules)
    }
}

/// One network namespace of a service that is attached inside.
#[derive(Clone, Debug, PartialEq)]
pub struct Replica {
    pub service: String,
    pub name: String,
    pub cgroups: Vec<PathBuf>,
    /// The namespace's inode.
    pub namespace: u64,
    /// What the rules know it by, if another replica has its address.
    pub alias: Option<Prefix>,
    /// Ports that the node checks its health on.
    pub probed_ports: Vec<u16>,
    /// Why its requests are not timed.
    pub untimed: Option<String>,
    /// Its Kubernetes namespace, if it is a pod.
    pub tenant: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    /// Unique. A replica's has its own after the service's.
    pub name: String,
    pub attach: Attach,
    pub replica: Option<Replica>,
    /// Narrowest first, so that the first to cover a port is the one that applies.
    pub ports: Vec<PortSpec>,
    pub observe_ports: Vec<PortSpec>,
    pub observe_sockets: Vec<SocketName>,
    pub addresses: Vec<Prefix>,
    pub cgroup: Option<String>,
    pub actions: [Action; 4],
    pub retry_after: Duration,
    pub shed: Shed,
    /// `None` leaves it to the law, which goes by the usual response time.
    pub max_wait: Option<Duration>,
    pub max_hold: Duration,
    pub fair_share: bool,
    pub dry_run: bool,
    pub law: Law,
    pub ladder: Ladder,
    pub combine: Combine,
    pub evict: Vec<Tier>,
    pub inherit: bool,
    pub signals: Vec<Signal>,
    /// For those `app` signals that the daemon reads itself.
    pub scrapes: Vec<Scrape>,
    pub rules: Vec<SourceRule>,
    pub decide: Option<Decide>,
}

impl Service {
    /// These settings, for one replica at its addresses.
    pub fn replicated(&self, replica: &Replica, addresses: &[Prefix]) -> Self {
        let name = crate::text::replica_label(&replica.service, &replica.name);
        Self { name, replica: Some(replica.clone()), addresses: addresses.into(), ..self.clone() }
    }

    /// What its tokens and its capacity are counted in.
    pub fn unit(&self) -> Shed {
        match self.shed {
            _ if self.decide.is_some() => Shed::Requests,
            Shed::Auto => Shed::Connections,
            shed => shed,
        }
    }

    /// Whether the gate may count requests, beside connections.
    pub fn has_turns(&self) -> bool {
        self.decide.is_some() || self.shed != Shed::Connections
    }

    pub fn observes_backend(&self) -> bool {
        !self.observe_ports.is_empty() || !self.observe_sockets.is_empty()
    }

    /// The name that the operator gave it.
    pub fn family(&self) -> &str {
        self.replica.as_ref().map_or(&self.name, |replica| &replica.service)
    }

    pub fn source_prefixes(&self) -> impl Iterator<Item = &Prefix> {
        self.rules.iter().flat_map(|rule| &rule.sources)
    }

    /// Whether sockets on this port count towards the service's signals.
    pub fn observes(&self, tcp: bool, port: u16) -> bool {
        self.ports.iter().chain(&self.observe_ports).any(|spec| spec.covers(tcp, port))
    }

    pub fn speaks(&self, protocol: Protocol) -> bool {
        self.ports.iter().any(|spec| spec.protocol == protocol)
    }

    pub fn has_signal(&self, is_wanted: impl Fn(&SignalKind) -> bool) -> bool {
        self.signals.iter().any(|signal| is_wanted(&signal.kind))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ladder {
    /// One to three pressures, ascending, at which the keep-tier becomes 2, 1 and 0.
    pub thresholds: Vec<f64>,
    pub hysteresis: f64,
    pub hold: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SourceRule {
    pub sources: Vec<Prefix>,
    pub tier: Tier,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Quota {
    pub name: String,
    pub sources: Vec<Prefix>,
    /// Empty for all services.
    pub services: Vec<String>,
    pub limits: [Option<QuotaLimit>; 4],
}

impl Quota {
    /// A replica that asks names its clients itself, and could spend a quota that others share.
    pub fn applies_to(&self, service: &Service) -> bool {
        let is_trusted = service.attach == Attach::Host || service.decide.is_none();
        self.services.is_empty() && is_trusted
            || self.services.iter().any(|name| name == service.family())
    }
}
