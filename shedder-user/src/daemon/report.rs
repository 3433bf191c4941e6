//! Putting the status together, from the threads' reports and the kernel's counters.

use std::time::Duration;

use anyhow::Result;
use shedder_common::{
    Tier,
    classify::Marking,
    counters::{ServiceCounters, TurnCounters},
};

use super::{
    nesting,
    plan::Slot,
    summary,
    threads::{ControlReport, Notes, ServiceReport, Threads},
};
use crate::{
    clock,
    config::{Attach, Config},
    datapath::Counters,
    engine::{TICK, Warning},
    status::{
        self, Event, Health, Marks, OverrideStatus, Pod, Replies, ServiceStatus, SignalStatus,
        Status, TierStatus,
    },
};

struct Reports {
    at: Duration,
    control: ControlReport,
    notes: Vec<(Slot, Notes)>,
}

/// Asks the threads at most once a tick, so that no number of scrapes can load them.
#[derive(Default)]
pub struct Reporter(Option<Reports>);

impl Reporter {
    /// To be called when what the threads last said may no longer hold.
    pub fn forget(&mut self) {
        self.0 = None;
    }

    /// The parts of the status that are about services and ticks.
    pub async fn status(
        &mut self,
        threads: &Threads,
        counters: &Counters,
        written: &Config,
        started: &str,
    ) -> Result<Status> {
        let now = clock::now();
        let reports = match self.0.take().filter(|reports| now < reports.at + TICK) {
            Some(fresh) => fresh,
            None => {
                // In this order, the report is of a fresh observation.
                Reports { at: now, notes: threads.notes().await?, control: threads.report().await? }
            }
        };
        let Reports { control, notes, .. } = self.0.insert(reports);
        let none = Notes::default();
        let service = |report: &ServiceReport| {
            let notes = notes.iter().find(|(slot, _)| slot.is(&report.slot));
            Ok(service(
                now,
                report,
                notes.map_or(&none, |it| &it.1),
                (&counters.service(report.slot.id)?, &counters.turns(report.slot.id)?),
            ))
        };
        let services: Vec<_> = control.services.iter().map(service).collect::<Result<_>>()?;
        let warnings = services.iter().flat_map(|service| {
            service.warnings.iter().map(|warning| format!("service {}: {warning}", service.name))
        });
        Ok(Status {
            warnings: warnings.collect(),
            services: nest(&control.services, services, written, started),
            unparsed: counters.unparsed()?,
            ticks: control.ticks,
            late_ticks: control.late_ticks,
            tick_cpu_seconds: control.cpu_time.as_secs_f64(),
            ..Status::default()
        })
    }
}

fn nest(
    reports: &[ServiceReport],
    leaves: Vec<ServiceStatus>,
    written: &Config,
    started: &str,
) -> Vec<ServiceStatus> {
    let inside = written.services.iter().filter(|service| service.attach == Attach::Inside);
    let mut nested: Vec<_> =
        inside.map(|it| (nesting::empty(it, &it.name, started), Vec::new())).collect();
    let mut on_host = Vec::new();
    for (service, leaf) in reports.iter().map(|report| &report.slot.service).zip(leaves) {
        let Some(replica) = &service.replica else {
            on_host.push(leaf);
            continue;
        };
        let at = nested
            .iter()
            .position(|(entry, _)| entry.name == replica.service)
            .unwrap_or(nested.len());
        if at == nested.len() {
            nested.push((nesting::empty(service, &replica.service, started), Vec::new()));
        }
        nested[at].1.push(ServiceStatus { name: replica.name.clone(), ..leaf });
    }
    on_host
        .into_iter()
        .chain(nested.into_iter().map(|(entry, all)| nesting::fill(entry, all)))
        .collect()
}

fn service(
    now: Duration,
    report: &ServiceReport,
    Notes { scope, most_shed, closed, warnings, .. }: &Notes,
    (counters, turns): (&ServiceCounters, &TurnCounters),
) -> ServiceStatus {
    let (config, summary) = (&report.slot.service, &report.summary);
    let signals = summary.signals.iter().map(|(signal, value)| SignalStatus {
        name: signal.kind.to_string(),
        value: value.as_ref().ok().copied(),
        limit: signal.limit,
        unit: signal.kind.unit(),
        state: if value.is_ok() { Health::Ok } else { Health::Unknown },
        reason: value.as_ref().err().map(ToString::to_string),
    });
    // A backend's packets do not show the tier that a route gave.
    let is_by_tier = config.decide.is_none();
    let unanswered = summary.tallies.map(|it| it.unanswered.round() as u64);
    let tiers = Tier::ALL.into_iter().zip(counters.tiers).zip(turns.tiers).map(
        |((tier, counts), turns)| TierStatus {
            tier,
            admitted: counts.admitted,
            shed: counts.shed,
            would_shed: counts.would_shed,
            retries: counts.retries,
            retries_admitted: counts.retries_admitted,
            evicted: closed.evicted[tier.index()],
            would_evict: closed.would_evict[tier.index()],
            requests_admitted: turns.first + turns.admitted,
            requests_shed: turns.shed,
            requests_would_shed: turns.would_shed,
            responses: if is_by_tier {
                summary.responses[tier.index()]
            } else {
                Default::default()
            },
            unanswered: u64::from(is_by_tier) * unanswered[tier.index()],
        },
    );
    let change = |(at, event): &(_, crate::engine::Event)| Event {
        at: status::timestamp(*at),
        message: event.to_string(),
    };
    ServiceStatus {
        name: config.name.clone(),
        summary: summary::of(config, summary),
        pod: config
            .replica
            .as_ref()
            .and_then(|it| Some(Pod { namespace: it.tenant.clone()?, name: it.name.clone() })),
        ports: config.ports.iter().map(ToString::to_string).collect(),
        law: config.law.to_string(),
        shed: if config.decide.is_some() { config.unit() } else { config.shed }.to_string(),
        fair_share: config.fair_share,
        capacity_unit: config.unit().to_string(),
        shedding: summary.shedding,
        keep_tier: summary.keep as u8,
        since: status::timestamp(report.since),
        dry_run: config.dry_run,
        overridden: report.overridden.map(|(keep, until)| OverrideStatus {
            keep_tier: keep as u8,
            until: status::timestamp(until.shown),
            remaining_seconds: until.at.saturating_sub(now).as_secs_f64(),
        }),
        pressure: summary.pressure,
        deciding_signal: summary.cause.signal.as_ref().map(|(signal, _)| signal.kind.to_string()),
        decided_by: summary.cause.authority.name().into(),
        rule: summary.cause.rule.map(|rule| rule.name().into()),
        cause: summary.cause.to_string(),
        admit_rate: summary.rate.map(|rate| rate.0),
        capacity: summary.capacity.map(|rate| rate.0),
        headroom: summary.headroom.map(|it| it.share),
        measured_capacity: summary.headroom.map(|it| it.of.rate.0),
        headroom_age_seconds: summary.headroom.map(|it| it.of.age),
        load: summary.load.map(|it| it.times),
        load_is_bound: summary.load.is_some_and(|it| it.is_bound),
        unhelpful: summary
            .warnings
            .iter()
            .any(|it| matches!(it, Warning::Unrelieved | Warning::LetGo(_))),
        p0_overload: summary.p0_overload,
        blind: summary.blind.as_ref().map(ToString::to_string),
        scope: scope.clone(),
        signals: signals.collect(),
        tiers: tiers.collect(),
        exempt: counters.exempt,
        untracked: turns.untracked,
        untimed_requests: summary.untimed_requests,
        unanswered: unanswered.iter().sum(),
        marks: Marks {
            trusted: counters.markings[Marking::Trusted as usize],
            missing: counters.markings[Marking::Missing as usize],
            ignored: counters.markings[Marking::Ignored as usize],
        },
        replies: Replies {
            reset: counters.resets,
            http_503: counters.responses_503,
            dropped: counters.replies_dropped,
            failed: counters.replies_failed,
        },
        most_shed: most_shed.clone(),
        decisions: report.changes.iter().map(change).collect(),
        warnings: summary
            .warnings
            .iter()
            .map(ToString::to_string)
            .chain(warnings.iter().cloned())
            .chain(closed.failure.clone())
            .collect(),
        decide: None,
        replicas: None,
    }
}
