//! One snapshot of the daemon, which every view renders. Its JSON form is a public interface.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use shedder_common::Tier;

use crate::{
    config::{Shed, Unit},
    histogram::Histogram,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub version: String,
    /// Times are RFC 3339, in UTC.
    pub started: String,
    pub interfaces: Vec<InterfaceStatus>,
    /// Whether the kernel refused the programs, so that nothing is protected.
    pub unfit: bool,
    pub paused: bool,
    pub paused_until: Option<String>,
    pub services: Vec<ServiceStatus>,
    pub groups: Vec<GroupStatus>,
    /// Frames passed because their headers could not be read.
    pub unparsed: u64,
    /// Their share of the frames of late, or zero if they are few.
    pub unparsed_share: f64,
    pub reloads: u64,
    pub failed_reloads: u64,
    pub dropped_log_lines: u64,
    pub ticks: u64,
    /// Ticks that came a whole tick late, or were missed.
    pub late_ticks: u64,
    /// The CPU time that the control thread has used.
    pub tick_cpu_seconds: f64,
    /// Those of every service too, each with its service's name.
    pub warnings: Vec<String>,
    /// Why an interface is in its mode, and what that costs.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct InterfaceStatus {
    pub name: String,
    pub attached: bool,
    /// `native`, `tc` or `generic`, while attached.
    pub mode: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceStatus {
    pub name: String,
    /// What is happening, why, and what to do, in a sentence or two.
    pub summary: String,
    pub ports: Vec<String>,
    pub law: String,
    /// `auto`, `connections` or `requests`.
    pub shed: String,
    pub fair_share: bool,
    /// In dry-run, whether it would be.
    pub shedding: bool,
    pub keep_tier: u8,
    /// When either of those two last changed.
    pub since: String,
    pub dry_run: bool,
    #[serde(rename = "override")]
    pub overridden: Option<OverrideStatus>,
    pub pressure: Option<f64>,
    pub deciding_signal: Option<String>,
    /// `law`, `override` or `pause`.
    pub decided_by: String,
    /// The rule that engaged the law, while it sheds.
    pub rule: Option<String>,
    /// Why the keep-tier is what it is, as the log would put it.
    pub cause: String,
    /// While the adaptive law is engaged, in `capacity_unit` a second.
    pub admit_rate: Option<f64>,
    pub capacity: Option<f64>,
    /// `connections` or `requests`.
    pub capacity_unit: String,
    /// The share of the last measured capacity that is unused, that capacity, and its age.
    pub headroom: Option<f64>,
    pub measured_capacity: Option<f64>,
    pub headroom_age_seconds: Option<f64>,
    /// The work asked for, refused or not, over capacity, and whether it may be higher than that.
    pub load: Option<f64>,
    pub load_is_bound: bool,
    /// Whether shedding is not lowering the pressure, or was stopped for that.
    pub unhelpful: bool,
    pub p0_overload: bool,
    /// Why no signal could show an overload of the traffic that is arriving.
    pub blind: Option<String>,
    /// For a replica that is a pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<Pod>,
    /// Where the signals are read.
    pub scope: Option<String>,
    pub signals: Vec<SignalStatus>,
    pub tiers: Vec<TierStatus>,
    pub exempt: u64,
    /// Segments that passed unjudged, since their connection is not in the table.
    pub untracked: u64,
    /// An estimate, from the sample.
    #[serde(default)]
    pub untimed_requests: u64,
    /// Likewise, the requests whose client left, or whose server closed, before any answer.
    pub unanswered: u64,
    pub marks: Marks,
    pub replies: Replies,
    pub most_shed: Vec<ShedSource>,
    /// The newest is last.
    pub decisions: Vec<Event>,
    pub warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decide: Option<DecideStatus>,
    /// For a service that is attached inside, each under its own name. The fields above then have
    /// their sums, and the state of the one that is worst off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<Vec<ServiceStatus>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
}

/// Where a proxy asks about each request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DecideStatus {
    pub listen: String,
    pub routes: Vec<RouteStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RouteStatus {
    pub route: String,
    pub tier: Tier,
    pub admitted: u64,
    pub shed: u64,
    pub would_shed: u64,
}

/// What has a keep-tier of its own: a service on the host, or one replica.
#[derive(Clone, Copy)]
pub struct Leaf<'a> {
    pub service: &'a str,
    pub replica: Option<&'a str>,
    pub status: &'a ServiceStatus,
}

impl Leaf<'_> {
    pub fn label(&self) -> String {
        self.replica
            .map_or_else(|| self.service.into(), |it| crate::text::replica_label(self.service, it))
    }
}

impl Status {
    pub fn leaves(&self) -> impl Iterator<Item = Leaf<'_>> {
        self.services.iter().flat_map(|entry| {
            let (service, is_nested) = (entry.name.as_str(), entry.replicas.is_some());
            let all = entry.replicas.as_deref().unwrap_or(std::slice::from_ref(entry));
            all.iter().map(move |status| Leaf {
                service,
                replica: is_nested.then_some(&status.name),
                status,
            })
        })
    }

    /// With each leaf as a service, under its label.
    pub fn flattened(self) -> Self {
        let services =
            self.leaves().map(|leaf| ServiceStatus { name: leaf.label(), ..leaf.status.clone() });
        Self { services: services.collect(), ..self }
    }
}

impl ServiceStatus {
    pub fn sheds_requests(&self) -> bool {
        self.shed == Shed::Requests.to_string()
    }

    pub fn may_shed_requests(&self) -> bool {
        self.shed != Shed::Connections.to_string()
    }

    /// Each tier's response times, and its unanswered requests.
    pub fn responses(&self) -> [(Histogram, f64); 4] {
        let of = |tier: &TierStatus| (tier.responses, tier.unanswered as f64);
        std::array::from_fn(|tier| self.tiers.get(tier).map(of).unwrap_or_default())
    }

    pub fn state(&self) -> String {
        let is_metered = self.admit_rate.is_some() && self.decided_by == "law";
        crate::text::stance(self.shedding, self.dry_run, self.keep_tier, is_metered)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OverrideStatus {
    pub keep_tier: u8,
    pub until: String,
    pub remaining_seconds: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SignalStatus {
    pub name: String,
    pub value: Option<f64>,
    pub limit: f64,
    pub unit: Unit,
    pub state: Health,
    /// Why it is unknown.
    pub reason: Option<String>,
}

impl SignalStatus {
    pub fn pressure(&self) -> Option<f64> {
        self.value.map(|value| value / self.limit)
    }

    pub fn shown_value(&self) -> String {
        self.value.map_or_else(|| "unknown".into(), |value| self.unit.show(value))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Ok,
    Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TierStatus {
    pub tier: Tier,
    pub admitted: u64,
    pub shed: u64,
    pub would_shed: u64,
    pub retries: u64,
    pub retries_admitted: u64,
    pub evicted: u64,
    pub would_evict: u64,
    /// Each is counted once, when first refused. A held one may be admitted later.
    #[serde(default)]
    pub requests_shed: u64,
    #[serde(default)]
    pub requests_admitted: u64,
    #[serde(default)]
    pub requests_would_shed: u64,
    /// From request to first response byte.
    #[serde(default)]
    pub responses: Histogram,
    #[serde(default)]
    pub unanswered: u64,
}

impl TierStatus {
    pub fn none(tier: Tier) -> Self {
        Self {
            tier,
            admitted: 0,
            shed: 0,
            would_shed: 0,
            retries: 0,
            retries_admitted: 0,
            evicted: 0,
            would_evict: 0,
            requests_shed: 0,
            requests_admitted: 0,
            requests_would_shed: 0,
            responses: Histogram::default(),
            unanswered: 0,
        }
    }

    pub fn attempts(&self) -> u64 {
        self.admitted + self.shed + self.would_shed
    }

    pub fn requests(&self) -> u64 {
        self.requests_admitted + self.requests_shed + self.requests_would_shed
    }
}

/// First attempts, by what became of their DSCP.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Marks {
    pub trusted: u64,
    /// From a trusted source, with no mapped DSCP.
    pub missing: u64,
    /// From an untrusted source, to no effect.
    pub ignored: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Replies {
    pub reset: u64,
    pub http_503: u64,
    /// Past the budget, or to an address that must not be answered.
    pub dropped: u64,
    /// The driver had no room for them.
    pub failed: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShedSource {
    pub source: IpAddr,
    /// Estimated from samples.
    pub shed: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub at: String,
    pub message: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GroupStatus {
    pub name: String,
    pub tiers: Vec<GroupTierStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupTierStatus {
    pub tier: Tier,
    /// First attempts that the rules or a trusted mark put in this tier.
    pub claimed: u64,
    /// Those that were in this tier after the quota.
    pub effective: u64,
    /// Of the claimed, those moved to a lower tier.
    pub demoted: u64,
    pub quota: Option<String>,
    /// What the group claimed of late over its quota: above 1, it is being demoted.
    pub quota_use: Option<f64>,
}

pub fn timestamp(time: std::time::SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}
