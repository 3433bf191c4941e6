//! `shedder status`.

use std::{fmt::Write, time::Duration};

use anyhow::Result;
use shedder_common::Tier;

use super::{
    client::Daemon,
    output::{print, print_json},
};
use crate::{
    histogram::Histogram,
    status::{ServiceStatus, SignalStatus, Status, TierStatus},
    text::{self, printable},
};

/// Show what is being shed, and why
#[derive(clap::Args)]
pub struct ShowStatus {
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Daemon,
}

impl ShowStatus {
    pub fn run(self) -> Result<()> {
        let status = self.daemon.status()?;
        if self.json { print_json(&status) } else { print(&render(&status)?) }
    }
}

/// The interfaces and any pause, on one line.
pub(super) fn headline(status: &Status) -> String {
    let interfaces = status.interfaces.iter().map(|interface| match &interface.mode {
        Some(mode) => format!("{} attached ({mode})", interface.name),
        None => format!("{} DETACHED", interface.name),
    });
    let pause = match &status.paused_until {
        Some(until) => format!("; PAUSED until {until}"),
        None if status.paused => "; PAUSED until `shedder resume`".into(),
        None => String::new(),
    };
    let replicas = status.leaves().filter(|leaf| leaf.replica.is_some()).count();
    let inside = (replicas > 0).then(|| {
        format!("attached inside {replicas} {}", if replicas == 1 { "replica" } else { "replicas" })
    });
    let places = text::list(interfaces.chain(inside));
    format!(
        "shedder {}{}{places}{pause}",
        status.version,
        if places.is_empty() { "" } else { ": " }
    )
}

/// The pressure and what comes of it, on one line.
pub(super) fn verdict(service: &ServiceStatus) -> String {
    let is_by_law = service.decided_by == "law";
    let mut parts = vec![match (service.pressure, &service.deciding_signal) {
        (Some(pressure), Some(_)) if !is_by_law => {
            format!("pressure {pressure:.2}, decided by {}", service.decided_by)
        }
        (Some(pressure), Some(deciding)) => {
            // The adaptive law may go by another signal than the highest, such as a busy CPU's queue.
            let gives_it = |signal: &&SignalStatus| {
                signal.pressure().is_some_and(|own| (own - pressure).abs() < 1e-9)
            };
            let highest: Vec<_> =
                service.signals.iter().filter(gives_it).map(|signal| &signal.name).collect();
            let other = highest.first().filter(|_| !highest.contains(&deciding));
            let whose = other.map(|name| format!(" ({name})")).unwrap_or_default();
            format!("pressure {pressure:.2}{whose}, decided by {deciding}")
        }
        _ => "pressure unknown".into(),
    }];
    parts.extend(
        service
            .admit_rate
            .filter(|_| is_by_law && service.shedding)
            .map(|rate| format!("room for {} {}/s", text::rate(rate), service.capacity_unit)),
    );
    parts.extend(
        service
            .overridden
            .as_ref()
            .map(|fixed| format!("override for {:.0}s more", fixed.remaining_seconds)),
    );
    parts.join("; ")
}

pub(super) fn headroom(service: &ServiceStatus) -> Option<String> {
    let age = humantime::format_duration(Duration::from_secs(service.headroom_age_seconds? as u64));
    let (percent, capacity) = (100.0 * service.headroom?, service.measured_capacity?);
    Some(format!(
        "headroom {percent:.0}% of the {} {}/s measured {age} ago",
        text::rate(capacity),
        service.capacity_unit
    ))
}

/// Each tier's response times at one percentile.
pub(super) fn responses(tiers: [(Histogram, f64); 4], percentile: u8) -> Option<String> {
    let show = |tier: Tier| {
        let (times, unanswered) = tiers[tier.index()];
        Some(format!("{tier} {}", times.show(f64::from(percentile) / 100.0, unanswered)?))
    };
    let shown = text::list(Tier::ALL.into_iter().filter_map(show));
    (!shown.is_empty()).then(|| format!("p{percentile} response: {shown}"))
}

fn requests(service: &ServiceStatus) -> String {
    let row = |tier: &TierStatus| {
        let [admitted, shed, would_shed] =
            [tier.requests_admitted, tier.requests_shed, tier.requests_would_shed]
                .map(|count| count.to_string());
        [tier.tier.to_string(), admitted, shed, would_shed]
    };
    let rows: Vec<_> = service.tiers.iter().map(row).collect();
    text::table("  ", ["requests", "admitted", "shed", "would shed"], &rows)
}

fn table_of(replicas: &[ServiceStatus]) -> String {
    let row = |replica: &ServiceStatus| {
        let total =
            |of: fn(&TierStatus) -> u64| replica.tiers.iter().map(of).sum::<u64>().to_string();
        let load = replica.load.map_or("-".into(), |load| {
            format!("{}{:.0}%", if replica.load_is_bound { "≥" } else { "" }, 100.0 * load)
        });
        let refused = total(|tier| {
            tier.shed + tier.would_shed + tier.requests_shed + tier.requests_would_shed
        });
        [replica.name.clone(), replica.state(), load, total(|tier| tier.admitted), refused]
    };
    let rows: Vec<_> = replicas.iter().map(row).collect();
    text::table("  ", ["replica", "state", "load", "admitted", "shed"], &rows)
}

fn render(status: &Status) -> Result<String> {
    let mut out = headline(status) + "\n";
    status.notes.iter().try_for_each(|note| writeln!(out, "  {}", printable(note)))?;
    for service in &status.services {
        writeln!(
            out,
            "\nservice {} ({}), {} law",
            service.name,
            text::list(&service.ports),
            service.law
        )?;
        writeln!(out, "  {}\n", printable(&service.summary))?;
        writeln!(out, "  {}, since {}\n  {}", service.state(), service.since, verdict(service))?;
        let timed =
            [50, 99].map(|it| Some(responses(service.responses(), it)? + ", since the start"));
        headroom(service)
            .iter()
            .chain(timed.iter().flatten())
            .try_for_each(|line| writeln!(out, "  {line}"))?;
        if service.unanswered > 0 {
            let tiers = service.tiers.iter().filter(|it| it.unanswered > 0);
            let tiers: String =
                tiers.map(|it| format!(", {} {}", it.tier, it.unanswered)).collect();
            writeln!(
                out,
                "  requests never answered, since the start: {} in all{tiers}",
                service.unanswered
            )?;
        }
        if let Some(replicas) = &service.replicas {
            write!(out, "\n{}", table_of(replicas))?;
        }
        if let Some(decide) = &service.decide {
            writeln!(out, "  a proxy asks about each request at {}", printable(&decide.listen))?;
        }
        if let Some(scope) = &service.scope {
            writeln!(out, "  signals are read for {}", printable(scope))?;
        }
        let signals = service.signals.iter().map(|signal| {
            let pressure =
                signal.pressure().map_or("-".into(), |pressure| format!("{pressure:.2}"));
            [signal.name.clone(), signal.shown_value(), signal.unit.show(signal.limit), pressure]
        });
        writeln!(
            out,
            "\n{}",
            text::table(
                "  ",
                ["signal", "reading", "limit", "pressure"],
                &signals.collect::<Vec<_>>()
            )
        )?;
        let tiers = service.tiers.iter().map(|tier| {
            let [admitted, shed, would_shed, retries, evicted] =
                [tier.admitted, tier.shed, tier.would_shed, tier.retries, tier.evicted]
                    .map(|count| count.to_string());
            [tier.tier.to_string(), admitted, shed, would_shed, retries, evicted]
        });
        out += &text::table(
            "  ",
            ["tier", "admitted", "shed", "would shed", "retries", "evicted"],
            &tiers.collect::<Vec<_>>(),
        );
        if service.exempt > 0 {
            writeln!(out, "  and {} from exempt sources", service.exempt)?;
        }
        if service.sheds_requests() {
            write!(out, "\n{}", requests(service))?;
        } else if let held @ 1.. = service.tiers.iter().map(|it| it.requests_shed).sum::<u64>() {
            writeln!(out, "  and {held} requests on open connections were refused")?;
        }
        let recent = &service.decisions[service.decisions.len().saturating_sub(5)..];
        for (index, event) in recent.iter().enumerate() {
            writeln!(
                out,
                "{}  {} {}",
                if index == 0 { "\n" } else { "" },
                event.at,
                printable(&event.message)
            )?;
        }
    }
    Ok(out + &warnings(&status.warnings))
}

pub(super) fn warnings(warnings: &[String]) -> String {
    let lines: String =
        warnings.iter().map(|warning| format!("warning: {}\n", printable(warning))).collect();
    if lines.is_empty() { lines } else { format!("\n{lines}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_verdict_says_whose_pressure_it_is_when_another_signal_decides() {
        let signal = |name, value, limit| serde_json::json!({ "name": name, "value": value, "limit": limit, "unit": "share", "state": "ok" });
        let verdict = |queue: f64| {
            let service = serde_json::json!({
                "decided_by": "law",
                "pressure": (queue / 0.02).max(1.0),
                "deciding_signal": "queue",
                "signals": [signal("queue", queue, 0.02), signal("cpu", 1.0, 1.0)],
            });
            verdict(&serde_json::from_value(service).unwrap())
        };
        assert_eq!(verdict(0.01), "pressure 1.00 (cpu), decided by queue");
        assert_eq!(verdict(0.04), "pressure 2.00, decided by queue");
    }
}
