//! The recent incidents and capacities: made of what the threads report, and handed to the archive.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use shedder_common::MAX_SERVICES;

use super::{
    archive::{Archive, Stored},
    plan::Slot,
    threads::{Dated, Findings, Notes},
};
use crate::{
    clock,
    config::Rate,
    engine::Capacity,
    incidents::{Incident, KEPT, LIFETIME, Refusals, StoredCapacity},
    privileges::Capability,
    status::{self, RouteStatus},
};

/// How often what keeps changing is written, and so how much of it a crash loses.
const SAVE_PERIOD: Duration = Duration::from_secs(5);
const ROUTES_LISTED: usize = 10;
const LONGEST_ROUTE_CHARS: usize = 200;

struct Open {
    number: u64,
    began: Duration,
    saved_at: Option<Duration>,
}

#[derive(Default)]
pub struct IncidentLog {
    archive: Option<Archive>,
    incidents: BTreeMap<u64, Arc<Incident>>,
    last_number: u64,
    /// By service: its incident that has not ended, and its routes' refusals before that.
    open: HashMap<String, Open>,
    refused_before: HashMap<String, HashMap<String, u64>>,
    capacities: Vec<StoredCapacity>,
    /// When they are to be written, if they have changed.
    capacities_due: Option<Duration>,
}

fn key_of(slot: &Slot) -> String {
    format!("{:016x}", slot.identity)
}

impl IncidentLog {
    pub fn open(directory: Option<&Path>, kept: Capability) -> Result<Self> {
        let Some(directory) = directory else { return Ok(Self::default()) };
        let (archive, Stored { incidents, last_number, capacities }) =
            Archive::open(directory, kept)?;
        let incidents = incidents.into_iter().map(|it| (it.number, Arc::new(it))).collect();
        Ok(Self { archive: Some(archive), incidents, last_number, capacities, ..Self::default() })
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<Incident> {
        self.incidents.values().map(|it| Incident::clone(it)).collect()
    }

    pub fn warning(&self) -> Option<String> {
        self.archive.as_ref()?.failure()
    }

    /// By a service's identity.
    pub fn capacities(&self) -> HashMap<u64, Capacity> {
        let recall = |it: &StoredCapacity| {
            let age = humantime::parse_rfc3339(&it.measured).ok()?.elapsed().ok()?.as_secs_f64();
            let capacity = Capacity { rate: Rate(it.per_second), age };
            Some((u64::from_str_radix(&it.identity, 16).ok()?, capacity))
        };
        self.capacities.iter().filter(|it| it.per_second > 0.0).filter_map(recall).collect()
    }

    pub fn take_in(
        &mut self,
        Findings { episodes, capacities }: Findings,
        notes: &[(Slot, Notes)],
        routes_of: impl Fn(&Slot) -> Vec<RouteStatus>,
    ) {
        for dated in episodes {
            let notes = notes.iter().find(|(slot, _)| slot.is(&dated.slot)).map(|it| &it.1);
            self.note_episode(&dated, notes, &routes_of(&dated.slot));
        }
        self.refused_before
            .retain(|name, _| capacities.iter().any(|it| it.0.service.name == *name));
        capacities.iter().for_each(|(slot, capacity)| self.note_capacity(slot, *capacity));
        if self.capacities_due.is_some_and(|due| clock::now() >= due) {
            self.save_capacities();
        }
        let is_old = |it: &Incident| {
            it.began().and_then(|it| it.elapsed().ok()).is_some_and(|age| age > LIFETIME)
        };
        while let Some((_, oldest)) = self.incidents.first_key_value()
            && (self.incidents.len() > KEPT || is_old(oldest))
        {
            self.incidents.pop_first();
        }
    }

    fn note_episode(&mut self, dated: &Dated, notes: Option<&Notes>, routes: &[RouteStatus]) {
        let (name, now) = (&dated.slot.service.name, clock::now());
        let known = self.open.remove(name).filter(|it| it.began == dated.episode.began);
        let mut open = known.unwrap_or_else(|| {
            self.last_number += 1;
            Open { number: self.last_number, began: dated.episode.began, saved_at: None }
        });
        let mut incident = Incident {
            number: open.number,
            ongoing: dated.is_shedding && !dated.is_last,
            partial: dated.is_shedding && dated.is_last,
            ..Incident::of(&dated.episode, &dated.slot.service, dated.began)
        };
        match self.incidents.get(&open.number).filter(|_| dated.is_last) {
            // By now the service may have gone, or be in its next incident.
            Some(earlier) => {
                (incident.sources, incident.routes) =
                    (earlier.sources.clone(), earlier.routes.clone())
            }
            None => {
                let sources = notes.iter().flat_map(|it| &it.lately_shed);
                let sources =
                    sources.map(|it| Refusals { name: it.source.to_string(), refused: it.shed });
                (incident.sources, incident.routes) =
                    (sources.collect(), self.most_refused(name, routes));
            }
        }
        let incident = Arc::new(incident);
        if dated.is_last || open.saved_at.is_none_or(|at| now >= at + SAVE_PERIOD) {
            open.saved_at = Some(now);
            self.archive.iter().for_each(|archive| archive.save_incident(incident.clone()));
        }
        self.incidents.insert(open.number, incident);
        if dated.is_last {
            let refused = routes.iter().map(|it| (it.route.clone(), it.shed + it.would_shed));
            self.refused_before.insert(name.clone(), refused.collect());
        } else {
            self.open.insert(name.clone(), open);
        }
    }

    fn most_refused(&self, service: &str, routes: &[RouteStatus]) -> Vec<Refusals> {
        let before = |route: &str| self.refused_before.get(service)?.get(route).copied();
        let refusals = routes.iter().map(|it| Refusals {
            name: it.route.chars().take(LONGEST_ROUTE_CHARS).collect(),
            refused: (it.shed + it.would_shed).saturating_sub(before(&it.route).unwrap_or(0)),
        });
        let mut refusals: Vec<_> = refusals.filter(|it| it.refused > 0).collect();
        refusals.sort_by_key(|it| std::cmp::Reverse(it.refused));
        refusals.truncate(ROUTES_LISTED);
        refusals
    }

    fn note_capacity(&mut self, slot: &Slot, capacity: Option<Capacity>) {
        if self.archive.is_none() || capacity.is_none() && self.capacities.is_empty() {
            return;
        }
        let identity = key_of(slot);
        let known = self.capacities.iter().find(|it| it.identity == identity);
        if known.map(|it| it.per_second) == capacity.map(|it| it.rate.0) {
            return;
        }
        self.capacities.retain(|it| it.identity != identity);
        self.capacities.extend(capacity.map(|Capacity { rate, age }| StoredCapacity {
            identity,
            per_second: rate.0,
            measured: status::timestamp(SystemTime::now() - Duration::from_secs_f64(age)),
        }));
        self.capacities.drain(..self.capacities.len().saturating_sub(MAX_SERVICES));
        self.capacities_due.get_or_insert(clock::now() + SAVE_PERIOD);
    }

    fn save_capacities(&mut self) {
        if let Some(archive) = self.capacities_due.take().and(self.archive.as_ref()) {
            archive.save_capacities(self.capacities.clone());
        }
    }

    pub fn close(mut self) {
        self.save_capacities();
        self.archive.into_iter().for_each(Archive::close);
    }
}
