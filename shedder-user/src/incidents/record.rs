//! What is stored, and what `--json` prints. Fields may be added, with a default; none may change.

use std::{array::from_fn, time::SystemTime};

use serde::{Deserialize, Serialize};
use shedder_common::Tier;

use crate::{
    config::{Service, Shed},
    engine::{Episode, tally},
    histogram::Histogram,
    status,
};

/// An episode of shedding.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    pub number: u64,
    pub service: String,
    pub replica: Option<String>,
    pub start: String,
    pub seconds: f64,
    pub ongoing: bool,
    /// Whether the record ends before the incident did.
    pub partial: bool,
    /// If so, `refused` is what would have been.
    pub dry_run: bool,
    /// Why that is no forecast.
    pub doubt: Option<String>,
    /// All three as they were at its start. An override has no rule.
    pub rule: Option<String>,
    pub finding: Option<String>,
    pub cause: String,
    pub lowest_keep_tier: u8,
    /// `connections` or `requests`. The rates are of those, a second.
    pub unit: String,
    pub peak_offered: f64,
    pub capacity: Option<f64>,
    pub tiers: Vec<IncidentTier>,
    /// Of all tiers.
    pub unanswered: u64,
    /// Those refused most, first.
    pub sources: Vec<Refusals>,
    pub routes: Vec<Refusals>,
    pub timeline: Vec<Point>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IncidentTier {
    pub tier: Tier,
    pub asked: u64,
    pub served: u64,
    pub refused: u64,
    /// Neither is known with `decide`, since a backend's packets do not show a route's tier.
    pub unanswered: Option<u64>,
    pub responses: Option<Histogram>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusals {
    pub name: String,
    pub refused: u64,
}

/// A stretch of time, with each tier's counts in it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point {
    /// In seconds from the incident's start.
    pub from: f32,
    pub until: f32,
    pub served: [u64; 4],
    pub refused: [u64; 4],
    pub unanswered: [u64; 4],
    /// The mean time to an answer's first byte.
    pub response_seconds: [Option<f32>; 4],
}

impl Point {
    pub(super) fn rate(&self, count: u64) -> f64 {
        count as f64 / f64::from(self.until - self.from).max(f64::MIN_POSITIVE)
    }
}

impl Incident {
    /// With no number, sources or routes.
    pub fn of(episode: &Episode, service: &Service, began: SystemTime) -> Self {
        let is_by_tier = service.decide.is_none();
        let has_open = episode.tallies.iter().any(|it| it.on_open > 0);
        let tier = |tier: Tier| {
            let tally = episode.tallies[tier.index()];
            IncidentTier {
                tier,
                asked: tally.asked,
                served: tally.served,
                refused: tally.refused,
                unanswered: is_by_tier.then_some(tally.unanswered.round() as u64),
                responses: is_by_tier.then_some(episode.responses[tier.index()]),
            }
        };
        let point = |[(from, earlier), (until, later)]: &[_; 2]| {
            let offset =
                |at: &std::time::Duration| (at.as_secs_f64() - episode.began.as_secs_f64()) as f32;
            let tallies = tally::since(later, earlier);
            Point {
                from: offset(from),
                until: offset(until),
                served: tallies.map(|it| it.served),
                refused: tallies.map(|it| it.refused),
                unanswered: from_fn(|tier| {
                    (later[tier].unanswered.round() - earlier[tier].unanswered.round()) as u64
                }),
                response_seconds: tallies
                    .map(|it| (it.answers > 0.0).then(|| (it.answer_seconds / it.answers) as f32)),
            }
        };
        Self {
            service: service.family().into(),
            replica: service.replica.as_ref().map(|replica| replica.name.clone()),
            start: status::timestamp(began),
            seconds: episode.length.as_secs_f64(),
            dry_run: episode.dry_run,
            doubt: episode.doubt.map(|doubt| doubt.to_string()),
            rule: episode.cause.rule.map(|rule| rule.name().into()),
            finding: episode.cause.rule.map(|rule| rule.finding().into()),
            cause: episode.cause.to_string(),
            lowest_keep_tier: episode.lowest_keep as u8,
            unit: if has_open { Shed::Requests } else { service.unit() }.to_string(),
            peak_offered: episode.peak.0,
            capacity: episode.capacity.map(|rate| rate.0),
            tiers: Tier::ALL.map(tier).into(),
            unanswered: episode.tallies.iter().map(|it| it.unanswered).sum::<f64>().round() as u64,
            timeline: episode.timeline.marks.array_windows().map(point).collect(),
            ..Self::default()
        }
    }

    pub fn began(&self) -> Option<SystemTime> {
        humantime::parse_rfc3339(&self.start).ok()
    }

    pub(super) fn has_times_by_tier(&self) -> bool {
        self.tiers.iter().all(|tier| tier.responses.is_some())
    }
}

/// The capacity that was last measured for a service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredCapacity {
    /// A hash of its name and ports.
    pub identity: String,
    pub per_second: f64,
    pub measured: String,
}
