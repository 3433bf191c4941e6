//! Choosing each service's sampling, so that timing costs the same under any load.

use shedder_common::{
    MAX_SERVICES,
    connection::{Event, Sampling},
    maps::Nanos,
    protocol::Marks,
    rules::ServiceId,
};

/// The most turns a second to time for one service, and for all together.
const PER_SERVICE: f32 = 2_000.0;
const IN_ALL: f32 = 10_000.0;
/// Rates are measured over this long, unless a service's reports for as long come sooner.
const WINDOW: Nanos = 250_000_000;
/// Sampling thins at once, but thickens only with this much room, so that it does not flap.
const MARGIN: f32 = 1.25;

/// Turns in the window, weighted: first ones, which only the connection shift thins, and later ones.
#[derive(Clone, Copy, Default)]
struct Demand {
    first: f32,
    later: f32,
    reports: u32,
}

pub struct Pace {
    since: Option<Nanos>,
    demands: [Demand; MAX_SERVICES],
    samplings: [Sampling; MAX_SERVICES],
}

impl Default for Pace {
    fn default() -> Self {
        Self { since: None, demands: [Demand::default(); _], samplings: [Sampling::default(); _] }
    }
}

/// The shift that brings `rate` within `budget`.
fn shift_for(rate: f32, budget: f32, present: u8) -> u8 {
    let needed = |rate: f32| ((rate / budget).log2().ceil() as u8).min(Sampling::MAX_SHIFT);
    present.clamp(needed(rate), needed(rate * MARGIN))
}

impl Pace {
    pub fn count(&mut self, service: ServiceId, event: &Event) {
        // Each statement of a transaction costs as much to report as a request.
        if event.marks.has(Marks::BEGUN)
            || event.marks.has(Marks::ASKED)
                && !event.marks.has(Marks::MULTIPLEXED | Marks::GUESSED)
        {
            let demand = &mut self.demands[service.index()];
            let turns =
                if event.marks.has(Marks::FIRST) { &mut demand.first } else { &mut demand.later };
            *turns += f32::from(event.shift).exp2();
            demand.reports += 1;
        }
    }

    /// The samplings that have to change.
    pub fn adjust(&mut self, now: Nanos) -> Vec<(ServiceId, Sampling)> {
        let elapsed = now.saturating_sub(*self.since.get_or_insert(now));
        let is_flooded =
            |demand: &Demand| demand.reports as f32 > PER_SERVICE * WINDOW as f32 / 1e9;
        if elapsed == 0 || elapsed < WINDOW && !self.demands.iter().any(is_flooded) {
            return Vec::new();
        }
        self.since = Some(now);
        let demands = std::mem::replace(&mut self.demands, [Demand::default(); _]);
        let rates = demands
            .map(|demand| [demand.first, demand.later].map(|turns| turns * 1e9 / elapsed as f32));
        // Quiet services are timed in full, and busy ones share the rest evenly.
        let mut budget = PER_SERVICE;
        while rates.iter().map(|[first, later]| budget.min(first + later)).sum::<f32>() > IN_ALL {
            budget *= 0.9;
        }
        let mut changes = Vec::new();
        for ((sampling, [first, later]), id) in self.samplings.iter_mut().zip(rates).zip(0..) {
            let connection_shift =
                shift_for(first, budget - later.min(budget / 2.0), sampling.connection_shift);
            let followed = (-f32::from(connection_shift)).exp2();
            let request_shift = shift_for(
                later * followed,
                (budget - first * followed).max(1.0),
                sampling.request_shift,
            );
            let next = Sampling { connection_shift, request_shift };
            if std::mem::replace(sampling, next) != next {
                changes.push((ServiceId::from_bits(id), next));
            }
        }
        changes
    }
}
