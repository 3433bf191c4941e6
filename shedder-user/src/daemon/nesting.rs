//! Putting replicas under their service's one entry in the status.

use shedder_common::Tier;

use crate::{
    config::Service,
    status::{ServiceStatus, ShedSource, TierStatus},
};

const SOURCES_SHOWN: usize = 10;

/// The entry of a service that is attached inside, before any replica is added.
pub fn empty(service: &Service, name: &str, since: &str) -> ServiceStatus {
    ServiceStatus {
        name: name.into(),
        ports: service.ports.iter().map(ToString::to_string).collect(),
        law: service.law.to_string(),
        shed: service.shed.to_string(),
        capacity_unit: service.unit().to_string(),
        fair_share: service.fair_share,
        dry_run: service.dry_run,
        keep_tier: Tier::P3 as u8,
        since: since.into(),
        decided_by: "law".into(),
        summary: "No replica has been found, so nothing is protected. `shedder doctor` shows what is looked for.".into(),
        cause: "there is no replica".into(),
        tiers: Tier::ALL.map(TierStatus::none).into(),
        replicas: Some(Vec::new()),
        ..ServiceStatus::default()
    }
}

/// Gives an entry the sums of its replicas, and the state of the one that is worst off.
pub fn fill(entry: ServiceStatus, replicas: Vec<ServiceStatus>) -> ServiceStatus {
    let badness = |it: &&ServiceStatus| {
        (
            it.shedding,
            u8::MAX - it.keep_tier,
            !it.warnings.is_empty(),
            it.pressure.map(f64::to_bits),
        )
    };
    let Some(worst) = replicas.iter().max_by_key(badness) else { return entry };
    let total =
        |of: fn(&ServiceStatus) -> Option<f64>| replicas.iter().filter_map(of).reduce(|a, b| a + b);
    let loaded = || replicas.iter().filter(|it| it.load.is_some());
    let tightest = replicas
        .iter()
        .filter(|it| it.headroom.is_some())
        .min_by_key(|it| it.headroom.map(f64::to_bits));
    let mut sum = ServiceStatus {
        name: entry.name,
        pressure: replicas.iter().filter_map(|it| it.pressure).reduce(f64::max),
        admit_rate: total(|it| it.admit_rate),
        capacity: total(|it| it.capacity),
        headroom: tightest.and_then(|it| it.headroom),
        measured_capacity: tightest.and_then(|it| it.measured_capacity),
        headroom_age_seconds: tightest.and_then(|it| it.headroom_age_seconds),
        load: total(|it| it.load).map(|sum| sum / loaded().count() as f64),
        load_is_bound: loaded().any(|it| it.load_is_bound),
        pod: None,
        unanswered: 0,
        unhelpful: replicas.iter().any(|it| it.unhelpful),
        p0_overload: replicas.iter().any(|it| it.p0_overload),
        blind: replicas.iter().find_map(|it| it.blind.clone()),
        scope: None,
        tiers: entry.tiers,
        exempt: 0,
        untracked: 0,
        untimed_requests: 0,
        marks: entry.marks,
        replies: entry.replies,
        most_shed: Vec::new(),
        warnings: Vec::new(),
        ..worst.clone()
    };
    replicas.iter().for_each(|replica| add(&mut sum, replica));
    sum.most_shed.sort_by_key(|source| std::cmp::Reverse(source.shed));
    sum.most_shed.truncate(SOURCES_SHOWN);
    ServiceStatus { replicas: Some(replicas), ..sum }
}

fn add(sum: &mut ServiceStatus, one: &ServiceStatus) {
    for (sum, one) in sum.tiers.iter_mut().zip(&one.tiers) {
        sum.admitted += one.admitted;
        sum.shed += one.shed;
        sum.would_shed += one.would_shed;
        sum.retries += one.retries;
        sum.retries_admitted += one.retries_admitted;
        sum.evicted += one.evicted;
        sum.would_evict += one.would_evict;
        sum.requests_admitted += one.requests_admitted;
        sum.requests_shed += one.requests_shed;
        sum.requests_would_shed += one.requests_would_shed;
        sum.unanswered += one.unanswered;
        sum.responses = sum.responses.plus(&one.responses, 1.0);
    }
    sum.exempt += one.exempt;
    sum.untracked += one.untracked;
    sum.untimed_requests += one.untimed_requests;
    sum.unanswered += one.unanswered;
    sum.marks.trusted += one.marks.trusted;
    sum.marks.missing += one.marks.missing;
    sum.marks.ignored += one.marks.ignored;
    sum.replies.reset += one.replies.reset;
    sum.replies.http_503 += one.replies.http_503;
    sum.replies.dropped += one.replies.dropped;
    sum.replies.failed += one.replies.failed;
    for ShedSource { source, shed } in &one.most_shed {
        match sum.most_shed.iter_mut().find(|known| known.source == *source) {
            Some(known) => known.shed += shed,
            None => sum.most_shed.push(ShedSource { source: *source, shed: *shed }),
        }
    }
    sum.warnings
        .extend(one.warnings.iter().map(|warning| format!("replica {}: {warning}", one.name)));
}
