//! From readings to a decision. Pure: no clock and no I/O, so it also runs on virtual time.

mod adaptive;
pub mod eviction;
mod ladder;
mod regulator;
mod traffic;

use std::time::Duration;

use adaptive::Adaptive;
use ladder::Ladder;
use shedder_common::{Tier, gate::Meter};
pub use traffic::Traffic;

use crate::config::{Combine, Law, Rate, Service, Signal};

/// How often the controller runs.
pub const TICK: Duration = Duration::from_millis(20);

/// One signal on one tick.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    /// In the signal's unit, or why it is unknown.
    pub value: Result<f64, String>,
    pub evidence: Evidence,
}

impl Reading {
    pub fn level(value: Result<f64, String>) -> Self {
        Self { value, evidence: Evidence::Level }
    }

    pub fn pressure(&self, signal: &Signal) -> Option<f64> {
        self.value.as_ref().ok().map(|value| (value / signal.limit).min(1e9))
    }
}

/// What a signal knows beside its value. The adaptive law steers by it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evidence {
    /// Nothing more.
    Level,
    /// The value is how long this backlog waits.
    Wait(Backlog),
    /// The value is this backlog's length.
    Depth(Backlog),
    /// The value is a percentile of the latency of which this backlog is the unanswered part.
    Latency(Backlog),
    /// The value is the use of a resource, which matters only if it runs out while requests wait.
    Resource { exhausted: bool, unanswered: Backlog, wait: Duration },
}

/// Connections that have arrived and not been dealt with.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Backlog {
    pub len: f64,
    /// How many the kernel holds before it drops any, P0 included.
    pub room: Option<f64>,
    /// Whether the kernel counted them. Otherwise they are inferred from samples, and only new
    /// connections can show the inference to be wrong.
    pub counted: bool,
}

impl Backlog {
    pub fn is_nearly_full(&self) -> bool {
        self.room.is_some_and(|room| self.len >= 0.75 * room)
    }
}

/// All that is known of a service on one tick.
pub struct Sample<'a> {
    pub traffic: &'a Traffic,
    /// One for each of the service's signals, in order.
    pub readings: &'a [Reading],
    /// False while dry-run, pause or an override keeps decisions from taking effect.
    pub enforced: bool,
    pub eviction: eviction::Terms,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    pub keep: Tier,
    pub meter: Meter,
    pub shedding: bool,
    /// `None` when every signal is unknown.
    pub pressure: Option<f64>,
    /// The index of the signal that the decision rests on.
    pub deciding: Option<usize>,
    /// Whether the service is over a limit now, whatever is being done about it.
    pub strained: bool,
    /// The connections a second being admitted, and what the service is thought to manage.
    pub rate: Option<Rate>,
    pub capacity: Option<Rate>,
    pub p0_overload: bool,
}

impl Default for Decision {
    /// Admits everything.
    fn default() -> Self {
        Self {
            keep: Tier::P3,
            meter: Meter::default(),
            shedding: false,
            pressure: None,
            deciding: None,
            strained: false,
            rate: None,
            capacity: None,
            p0_overload: false,
        }
    }
}

impl Decision {
    /// Admits the tiers above `tier`, and `tier` itself no faster than `most`.
    fn pacing(self, tier: Tier, most: Rate, traffic: &Traffic) -> Self {
        let above = Tier::ALL[tier.index() - 1];
        let rate =
            self.rate.map_or(most.0, |rate| most.0.min(rate.0 - traffic.demand()[above.index()]));
        if rate < 1.0 {
            return Self { keep: above, meter: Meter::default(), shedding: true, ..self };
        }
        let (mut meter, token) = (Meter::default(), (1e9 / rate).max(1.0) as u32);
        meter.cost_ns[tier.index()] = token;
        meter.allowance_ns[tier.index()] = TICK.as_nanos() as u32;
        meter.max_debt_ns = token + TICK.as_nanos() as u32;
        Self { keep: tier, meter, shedding: true, ..self }
    }
}

pub struct Controller {
    ladder: Ladder,
    adaptive: Adaptive,
}

impl Controller {
    /// `clock_step` is the resolution of the clock that the token bucket runs on.
    pub fn new(clock_step: Duration) -> Self {
        Self { ladder: Ladder::default(), adaptive: Adaptive::new(clock_step) }
    }

    /// `service` may change between steps; what was learnt about signals that stay is kept.
    pub fn step(&mut self, now: Duration, service: &Service, sample: &Sample) -> Decision {
        let standing_wait =
            self.ladder.standing_wait(sample.readings).filter(|_| service.law == Law::Ladder);
        let known = || {
            let readings = service.signals.iter().zip(sample.readings).enumerate();
            readings.filter_map(|(index, (signal, reading))| {
                let weight = if service.combine == Combine::Weighted { signal.weight } else { 1.0 };
                let pressure = match (reading.evidence, standing_wait) {
                    (Evidence::Wait(_), Some(wait)) => wait / signal.limit,
                    _ => reading.pressure(signal)?,
                };
                Some((index, pressure * weight, weight))
            })
        };
        let highest =
            known().max_by(|left, right| left.1.total_cmp(&right.1).then(right.0.cmp(&left.0)));
        let pressure = highest.map(|(_, highest, _)| match service.combine {
            Combine::Highest => highest,
            Combine::Weighted => {
                known().map(|known| known.1).sum::<f64>()
                    / known().map(|known| known.2).sum::<f64>()
            }
        });
        let open =
            Decision { pressure, deciding: highest.map(|known| known.0), ..Decision::default() };
        let decision = match service.law {
            Law::Adaptive => {
                self.ladder = Ladder::default();
                self.adaptive.step(now, service, sample, open)
            }
            Law::Ladder => {
                self.adaptive.forget();
                let keep =
                    self.ladder.step(now, &service.ladder, pressure).max(sample.eviction.shield);
                let strained =
                    pressure.is_some_and(|pressure| pressure >= service.ladder.thresholds[0]);
                Decision { keep, shedding: keep < Tier::P3, strained, ..open }
            }
        };
        match sample.eviction.returns {
            Some((tier, rate)) if decision.keep >= tier => {
                decision.pacing(tier, rate, sample.traffic)
            }
            _ => decision,
        }
    }
}

/// The weight of the newest `elapsed` in an average that fades over `memory`, both in seconds.
fn fade(elapsed: f64, memory: f64) -> f64 {
    1.0 - (-elapsed / memory).exp()
}
