//! The episodes that the control thread has seen, as `shedder incidents` lists them.

use shedder_common::Tier;

use super::threads::{ControlReport, Dated, ServiceReport};
use crate::status::{self, INCIDENTS_KEPT, Incident, IncidentTier};

/// Oldest first.
pub fn list(report: &ControlReport) -> Vec<Incident> {
    let open = |it: &ServiceReport| {
        let dated =
            Dated { slot: it.slot.clone(), began: it.began, episode: it.summary.episode.clone()? };
        Some(incident(&dated, it.summary.shedding))
    };
    let ended = report.incidents.iter().map(|dated| incident(dated, false));
    let mut all: Vec<_> = ended.chain(report.services.iter().filter_map(open)).collect();
    all.sort_by(|one, other| one.start.cmp(&other.start));
    all.split_off(all.len().saturating_sub(INCIDENTS_KEPT))
}

fn incident(Dated { slot, began, episode }: &Dated, ongoing: bool) -> Incident {
    let counts = |tier: Tier| IncidentTier {
        tier,
        served: episode.tally.served[tier.index()],
        refused: episode.tally.refused[tier.index()],
    };
    Incident {
        service: slot.service.family().into(),
        replica: slot.service.replica.as_ref().map(|replica| replica.name.clone()),
        start: status::timestamp(*began),
        seconds: episode.length.as_secs_f64(),
        ongoing,
        dry_run: episode.dry_run,
        rule: episode.cause.rule.map(|rule| rule.name().into()),
        cause: episode.cause.to_string(),
        lowest_keep_tier: episode.lowest_keep as u8,
        unit: slot.service.unit().to_string(),
        peak_offered: episode.peak.0,
        capacity: episode.capacity.map(|rate| rate.0),
        tiers: Tier::ALL.map(counts).into(),
    }
}
