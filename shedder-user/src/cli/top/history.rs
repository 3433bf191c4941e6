//! Rates over time, from successive snapshots of the counters.

use std::{
    collections::{HashMap, VecDeque},
    time::Instant,
};

use anyhow::Result;

use crate::{
    histogram::Histogram,
    status::{ServiceStatus, Status},
};

const KEPT: usize = 200;
/// In seconds.
const RESPONSE_MEMORY: f64 = 2.0;

/// For each tier, attempts or requests admitted and shed a second.
pub type Rates = [[f64; 2]; 4];

#[derive(Default)]
pub struct History {
    /// The last that the daemon gave.
    pub status: Status,
    taken_at: Option<Instant>,
    /// Why there is no newer one.
    pub failure: Option<String>,
    /// By service, newest first.
    pub rates: HashMap<String, VecDeque<Rates>>,
    /// By service, of the last few seconds.
    pub responses: HashMap<String, [(Histogram, f64); 4]>,
}

fn counts(service: &ServiceStatus, tier: usize) -> [u64; 2] {
    service.tiers.get(tier).map_or([0; 2], |tier| {
        // A refused connection is a refused request too.
        let shed = tier.shed + tier.would_shed + tier.requests_shed + tier.requests_would_shed;
        [if service.sheds_requests() { tier.requests_admitted } else { tier.admitted }, shed]
    })
}

impl History {
    pub fn add(&mut self, at: Instant, status: Result<Status>) {
        let status = match status {
            Ok(status) => status.flattened(),
            Err(error) => return self.failure = Some(format!("{error:#}")),
        };
        let seconds = self.taken_at.replace(at).map(|then| (at - then).as_secs_f64());
        self.rates.retain(|name, _| status.services.iter().any(|service| service.name == *name));
        self.responses.retain(|name, _| self.rates.contains_key(name));
        for service in &status.services {
            let earlier = self.status.services.iter().find(|earlier| earlier.name == service.name);
            let Some((earlier, seconds)) = earlier.zip(seconds) else { continue };
            let rate = |tier, kind: usize| {
                counts(service, tier)[kind].saturating_sub(counts(earlier, tier)[kind]) as f64
                    / seconds
            };
            let (recent, kept) = (
                self.responses.entry(service.name.clone()).or_default(),
                (-seconds / RESPONSE_MEMORY).exp(),
            );
            for ((recent, now), then) in
                recent.iter_mut().zip(service.responses()).zip(earlier.responses())
            {
                *recent = (
                    now.0.plus(&then.0, -1.0).plus(&recent.0, kept),
                    now.1 - then.1 + kept * recent.1,
                );
            }
            let rates = self.rates.entry(service.name.clone()).or_default();
            rates.truncate(KEPT - 1);
            rates.push_front(std::array::from_fn(|tier| [rate(tier, 0), rate(tier, 1)]));
        }
        (self.status, self.failure) = (status, None);
    }

    /// The first of the services that are shedding most.
    pub fn most_pressed(&self) -> usize {
        let services = self.status.services.iter().enumerate();
        services
            .min_by_key(|(_, service)| (!service.shedding, service.keep_tier))
            .map_or(0, |(index, _)| index)
    }
}
