//! `shedder check`.

use std::{fmt::Write, path::PathBuf};

use anyhow::Result;
use shedder_common::{Dscp, Tier};

use super::{output::print, status::warnings};
use crate::{
    config::{
        ActionName, Attach, Combine, Config, Decide, LIFELINES, Law, NamedDscp, Prefix, Scrape,
        Service, Shed, Signal, SignalKind, Source,
    },
    rules::{Ids, compile},
    text::{self, list, printable},
};

/// Check a configuration file, and print its rules and the readings at which each signal trips
#[derive(clap::Args)]
pub struct Check {
    /// The file to check
    file: PathBuf,
    /// It is for `run --kubernetes`, and so need have no service
    #[arg(long)]
    kubernetes: bool,
}

impl Check {
    pub fn run(self) -> Result<()> {
        let config = Source { kubernetes: self.kubernetes, ..Source::file(&self.file) }.load()?;
        compile(&config, &Ids::default().carried_to(&config))?;
        print(&render(&config)?)
    }
}

fn prefixes(prefixes: &[Prefix], if_none: &str) -> String {
    const SHOWN: usize = 12;
    match prefixes.len() {
        0 => if_none.into(),
        1..=SHOWN => list(prefixes),
        count => format!("{} and {} more", list(&prefixes[..SHOWN]), count - SHOWN),
    }
}

fn render(config: &Config) -> Result<String> {
    let mut out = String::from("The configuration is valid.\n\n");
    let interfaces = if config.interfaces.is_empty() {
        if config.has_service(Attach::Host) { "none; give --iface" } else { "none" }.into()
    } else {
        list(&config.interfaces)
    };
    writeln!(out, "interfaces: {interfaces}\nexempt: {}", prefixes(&config.exempt, "nobody"))?;
    let others =
        if config.untrusted_may_lower { "may only lower their tier" } else { "are ignored" };
    writeln!(
        out,
        "DSCP is trusted from {}; other marks {others}",
        prefixes(&config.trust_dscp, "nobody")
    )?;
    for tier in Tier::ALL {
        let values = (0..64).filter(|value| config.dscp[usize::from(*value)] == Some(tier));
        writeln!(out, "  {tier}: {}", list(values.filter_map(Dscp::new).map(NamedDscp)))?;
    }
    for service in &config.services {
        describe(&mut out, service, config.default_tier)?;
    }
    for quota in &config.quotas {
        let services =
            if quota.services.is_empty() { "every service".into() } else { list(&quota.services) };
        writeln!(out, "\nquota {}: {}, for {services}", quota.name, prefixes(&quota.sources, ""))?;
        for (tier, limit) in Tier::ALL.iter().zip(quota.limits) {
            limit
                .map(|limit| writeln!(out, "  {tier} up to {limit}, then {}", tier.for_retry()))
                .transpose()?;
        }
    }
    Ok(out + &warnings(&config.services.iter().flat_map(decide_warnings).collect::<Vec<_>>()))
}

pub(super) fn decide_warnings(service: &Service) -> Vec<String> {
    let Some(Decide { routes, .. }) = &service.decide else { return Vec::new() };
    let is_unseen =
        !service.observes_backend() && !service.has_signal(SignalKind::sees_inside_without_timing);
    let unseen = is_unseen.then(|| {
        "no backend is observed, so shedder hears when a request begins but not when it ends; add `observe-ports` or `observe-sockets`".into()
    });
    let shadowed = routes.iter().enumerate().filter_map(|(index, route)| {
        let earlier = routes[..index].iter().position(|earlier| earlier.covers(route))?;
        Some(format!(
            "route {} ({route}) never applies, since route {} matches first; move it up",
            index + 1,
            earlier + 1
        ))
    });
    unseen
        .into_iter()
        .chain(shadowed)
        .map(|warning: String| format!("service {}: {warning}", service.name))
        .collect()
}

fn describe_decide(out: &mut String, decide: &Decide) -> Result<()> {
    let group = decide.group.as_ref().map_or(String::new(), |group| format!(" (group {group})"));
    writeln!(out, "  a proxy asks at {}{group}", decide.listen)?;
    writeln!(out, "  X-Priority is trusted from {}", prefixes(&decide.trust_priority, "nobody"))?;
    for (number, route) in (1..).zip(&decide.routes) {
        writeln!(out, "  route {number}: {route} is {}", route.tier)?;
    }
    Ok(())
}

fn describe(out: &mut String, service: &Service, default_tier: Tier) -> Result<()> {
    let dry_run = if service.dry_run { ", dry-run" } else { "" };
    writeln!(out, "\nservice {}: {} law{dry_run}", service.name, service.law)?;
    service.decide.iter().try_for_each(|decide| describe_decide(out, decide))?;
    for (number, rule) in (1..).zip(&service.rules) {
        writeln!(out, "  rule {number}: {} is {}", prefixes(&rule.sources, ""), rule.tier)?;
    }
    for spec in &service.ports {
        let is_left_out = |port: &&u16| {
            spec.is_tcp() && spec.bounds().contains(port) && !spec.covers(true, **port)
        };
        let left_out = list(LIFELINES.iter().filter(is_left_out));
        let except = if left_out.is_empty() { left_out } else { format!(", except {left_out}") };
        let mut ports = *spec;
        let tier = ports.tier.take().unwrap_or(default_tier);
        writeln!(out, "  port {ports} is {tier}{except}")?;
    }
    let anywhere = if service.attach == Attach::Inside {
        "each container's own, judged inside it"
    } else {
        "any"
    };
    writeln!(out, "  destinations: {}", prefixes(&service.addresses, anywhere))?;
    let actions = Tier::ALL[1..]
        .iter()
        .map(|tier| format!("{tier} {}", ActionName::from(service.actions[tier.index()])));
    writeln!(out, "  refusal: {}", list(actions))?;
    let extras = [
        (service.shed == Shed::Requests).then(|| {
            let longest = humantime::format_duration(service.max_hold);
            format!("requests on open connections are shed too, and held for at most {longest}")
        }),
        (service.shed == Shed::Auto).then(|| {
            "requests on open HTTP/1 connections are shed too, if an overload comes over those"
                .into()
        }),
        service.max_wait.map(|wait| {
            format!("a request may wait {} longer than usual", humantime::format_duration(wait))
        }),
        service.fair_share.then(|| match service.law {
            Law::Adaptive => "a tier is shared fairly between its sources".into(),
            Law::Ladder => "fair-share has no effect, since the ladder sheds whole tiers".into(),
        }),
        service
            .actions
            .contains(&ActionName::Http503.into())
            .then(|| format!("retry after: {}", humantime::format_duration(service.retry_after))),
        service.cgroup.as_ref().map(|cgroup| format!("cgroup: {}", printable(cgroup))),
        (!service.observe_ports.is_empty())
            .then(|| format!("also measured: {}", list(&service.observe_ports))),
        (!service.observe_sockets.is_empty())
            .then(|| format!("Unix sockets measured: {}", list(&service.observe_sockets))),
        (!service.evict.is_empty())
            .then(|| format!("open connections may be closed in {}", list(&service.evict))),
        service.inherit.then(|| "the server can read each connection's tier".into()),
        (service.combine == Combine::Weighted).then(|| {
            "pressure is the weighted mean; these readings are for all signals at once".into()
        }),
        service.signals.is_empty().then(|| "every signal is off, so only an override sheds".into()),
    ];
    for line in extras.into_iter().flatten() {
        writeln!(out, "  {line}")?;
    }
    for Scrape { signal, page, series } in &service.scrapes {
        writeln!(out, "  app.{signal} is the sum of {series} at {page}")?;
    }
    let rows = service.signals.iter().map(|signal| {
        [
            signal.kind.to_string(),
            signal.kind.unit().show(signal.limit),
            signal.weight.to_string(),
            trips(service, signal),
        ]
    });
    *out += &text::table("  ", ["signal", "limit", "weight", "trips"], &rows.collect::<Vec<_>>());
    Ok(())
}

fn trips(service: &Service, signal: &Signal) -> String {
    let reading = |pressure: f64| signal.kind.unit().show(signal.limit * pressure);
    match (service.law, &signal.kind) {
        (Law::Ladder, _) => {
            list(service.ladder.thresholds.iter().zip([2, 1, 0]).map(|(threshold, keep)| {
                format!(
                    "keep {keep} at {} (off at {})",
                    reading(*threshold),
                    reading(threshold - service.ladder.hysteresis)
                )
            }))
        }
        (Law::Adaptive, SignalKind::Cpu | SignalKind::MemoryStall)
            if service.combine == Combine::Highest =>
        {
            format!("at {} while requests wait", reading(1.0))
        }
        (Law::Adaptive, SignalKind::Latency { percentile }) => {
            format!("with p{percentile} at {}", reading(1.0))
        }
        (Law::Adaptive, _) => format!("at {}", reading(1.0)),
    }
}
