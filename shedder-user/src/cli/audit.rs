//! `shedder audit`.

use std::fmt::Write;

use anyhow::Result;
use serde::Serialize;
use shedder_common::Tier;

use super::{
    client::Daemon,
    output::{print, print_json},
    status::warnings,
};
use crate::{
    config::Unit,
    status::{GroupStatus, Marks, RouteStatus, ServiceStatus, ShedSource, Status, TierStatus},
    text,
};

/// Attempts below which shares say little.
const ENOUGH: u64 = 10;

/// Show who claims which tier, who is over quota, and who is shed most
#[derive(clap::Args)]
pub struct Audit {
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Daemon,
}

#[derive(Serialize)]
struct Report {
    services: Vec<ServiceReport>,
    groups: Vec<GroupStatus>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct ServiceReport {
    name: String,
    attempts: u64,
    tiers: Vec<TierShare>,
    exempt: u64,
    exempt_share: f64,
    marks: Marks,
    most_shed: Vec<ShedSource>,
    /// With `decide`, whose attempts are its requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    routes: Option<Vec<RouteStatus>>,
}

#[derive(Serialize)]
struct TierShare {
    tier: Tier,
    attempts: u64,
    share: f64,
}

impl ServiceReport {
    fn new(service: ServiceStatus) -> Self {
        let ServiceStatus { name, tiers, exempt, marks, most_shed, decide, .. } = service;
        let (exempt, count): (_, fn(&TierStatus) -> u64) = if decide.is_some() {
            (0, TierStatus::requests)
        } else {
            (exempt, TierStatus::attempts)
        };
        let attempts = exempt + tiers.iter().map(count).sum::<u64>();
        let share = |count: u64| count as f64 / attempts.max(1) as f64;
        let tiers = tiers.iter().map(|tier| TierShare {
            tier: tier.tier,
            attempts: count(tier),
            share: share(count(tier)),
        });
        Self {
            name,
            attempts,
            tiers: tiers.collect(),
            exempt,
            exempt_share: share(exempt),
            marks,
            most_shed,
            routes: decide.map(|decide| decide.routes),
        }
    }

    fn warning(&self) -> Option<String> {
        let unsheddable = self.exempt_share + self.tiers.first()?.share;
        (self.attempts >= ENOUGH && unsheddable > 0.5).then(|| {
            let (name, share) = (&self.name, Unit::Share.show(unsheddable));
            format!("service {name}: {share} of attempts are P0 or exempt, which leaves little to shed; add a [[quota]] or narrow `trust-dscp` and `exempt`")
        })
    }
}

fn table_of(routes: &[RouteStatus]) -> String {
    let row = |it: &RouteStatus| {
        let [admitted, shed, would_shed] =
            [it.admitted, it.shed, it.would_shed].map(|count| count.to_string());
        [it.route.clone(), it.tier.to_string(), admitted, shed, would_shed]
    };
    text::table(
        "  ",
        ["route", "tier", "admitted", "shed", "would shed"],
        &routes.iter().map(row).collect::<Vec<_>>(),
    )
}

fn over_quota(group: &GroupStatus) -> impl Iterator<Item = String> {
    // Chance bursts demote a little of an honest group's traffic too.
    let heavily_demoted =
        group.tiers.iter().filter(|tier| tier.claimed >= ENOUGH && tier.demoted * 5 > tier.claimed);
    heavily_demoted.map(|tier| {
        let (name, quota) = (&group.name, tier.quota.as_deref().unwrap_or("none now"));
        format!(
            "group {name} is over its {} quota ({quota}): {} of {} attempts were demoted",
            tier.tier, tier.demoted, tier.claimed
        )
    })
}

impl Report {
    fn new(Status { services, groups, .. }: Status) -> Self {
        let services: Vec<_> = services.into_iter().map(ServiceReport::new).collect();
        let warnings = services
            .iter()
            .filter_map(ServiceReport::warning)
            .chain(groups.iter().flat_map(over_quota))
            .collect();
        Self { services, groups, warnings }
    }

    fn render(&self) -> Result<String> {
        let mut out = String::new();
        for service in &self.services {
            let unit = if service.routes.is_some() { "requests" } else { "attempts" };
            writeln!(out, "service {}: {} {unit}", service.name, service.attempts)?;
            let tiers =
                service.tiers.iter().map(|tier| (tier.tier.to_string(), tier.attempts, tier.share));
            let rows = tiers.chain([("exempt".into(), service.exempt, service.exempt_share)]);
            let rows: Vec<_> = rows
                .map(|(name, count, share)| [name, count.to_string(), Unit::Share.show(share)])
                .collect();
            out += &text::table("  ", ["tier", unit, "share"], &rows);
            out.extend(service.routes.as_deref().filter(|all| !all.is_empty()).map(table_of));
            let Marks { trusted, missing, ignored } = service.marks;
            writeln!(
                out,
                "  marks: {trusted} trusted, {ignored} ignored from untrusted sources, {missing} missing from trusted ones"
            )?;
            if !service.most_shed.is_empty() {
                let sources = service
                    .most_shed
                    .iter()
                    .map(|shed| format!("{} (about {})", shed.source, shed.shed));
                writeln!(out, "  shed most: {}", text::list(sources))?;
            }
            out.push('\n');
        }
        let rows = self.groups.iter().flat_map(|group| {
            let in_use = group
                .tiers
                .iter()
                .filter(|tier| tier.quota.is_some() || tier.claimed + tier.effective > 0);
            in_use.map(|tier| {
                let quota = tier.quota.clone().unwrap_or_else(|| "-".into());
                let used = tier.quota_use.map_or("-".into(), |used| Unit::Share.show(used));
                [
                    group.name.clone(),
                    tier.tier.to_string(),
                    tier.claimed.to_string(),
                    tier.effective.to_string(),
                    quota,
                    used,
                ]
            })
        });
        out += &match self.groups.len() {
            0 => "No quota groups are configured.\n".into(),
            _ => text::table(
                "",
                ["group", "tier", "claimed", "effective", "quota", "recent use"],
                &rows.collect::<Vec<_>>(),
            ),
        };
        Ok(out + &warnings(&self.warnings))
    }
}

impl Audit {
    pub fn run(self) -> Result<()> {
        let report = Report::new(self.daemon.status()?);
        if self.json { print_json(&report) } else { print(&report.render()?) }
    }
}
