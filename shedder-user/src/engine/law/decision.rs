//! What a law is given, and what it answers.

use shedder_common::Tier;

use crate::{
    config::{Combine, Rate, Service, SignalKind},
    engine::{
        Futility, Gate, TICK,
        estimators::Traffic,
        eviction::Terms,
        reading::Reading,
        tuning::{LEAST_RATE, PerSecond},
    },
};

/// All that is known of a service on one tick.
pub struct Situation<'a> {
    pub service: &'a Service,
    pub traffic: &'a Traffic,
    pub readings: &'a [Reading],
    /// False while dry-run, pause or an override keeps decisions from taking effect.
    pub enforced: bool,
    pub eviction: Terms,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    pub gate: Gate,
    pub shedding: bool,
    /// `None` when every signal is unknown.
    pub pressure: Option<f64>,
    /// The signal that the decision rests on.
    pub deciding: Option<SignalKind>,
    /// Whether the service is over a limit now, whatever is being done about it.
    pub strained: bool,
    /// Whether that will not pass by itself, as what a pause or a burst has left does.
    pub overloaded: bool,
    /// Whether it is working off a backlog.
    pub draining: bool,
    /// Whether a backlog stands and nothing in it is served.
    pub stalled: bool,
    /// The connections a second being admitted, and what the service is thought to manage.
    pub rate: Option<Rate>,
    pub capacity: Option<Rate>,
    /// The most work a second that the service has delivered in calm since its capacity was measured. Zero while the law is engaged.
    pub calm_peak: PerSecond,
    pub p0_overload: bool,
    /// Whether too little has been seen since a restart to replace the gate from before it.
    pub is_provisional: bool,
    /// Whether demand has just leapt, and it is not yet clear if the service keeps up.
    pub is_alert: bool,
    /// Why a backlog that stands is left alone, after shedding was tried.
    pub futility: Option<Futility>,
}

impl Default for Decision {
    /// Admits everything.
    fn default() -> Self {
        Self {
            gate: Gate::OPEN,
            shedding: false,
            pressure: None,
            deciding: None,
            strained: false,
            overloaded: false,
            draining: false,
            stalled: false,
            rate: None,
            capacity: None,
            calm_peak: 0.0,
            p0_overload: false,
            is_provisional: false,
            is_alert: false,
            futility: None,
        }
    }
}

impl Decision {
    /// Whether the gate is closed for an overload, rather than open or under a mere ceiling.
    pub fn is_engaged(&self) -> bool {
        self.shedding || self.rate.is_some()
    }

    /// Admits everything, and has the signals' pressures combined as the service wants.
    pub(super) fn open(situation: &Situation, pressure: impl Fn(&Reading) -> Option<f64>) -> Self {
        let is_weighted = situation.service.combine == Combine::Weighted;
        let (mut highest, mut sum, mut weights) = (None::<(f64, &Reading)>, 0.0, 0.0);
        for reading in situation.readings {
            let weight = if is_weighted { reading.signal.weight } else { 1.0 };
            let Some(weighted) = pressure(reading).map(|it| it * weight) else { continue };
            (sum, weights) = (sum + weighted, weights + weight);
            if highest.is_none_or(|(highest, _)| weighted > highest) {
                highest = Some((weighted, reading));
            }
        }
        Self {
            pressure: highest.map(|(highest, _)| if is_weighted { sum / weights } else { highest }),
            deciding: highest.map(|(_, reading)| reading.signal.kind.clone()),
            ..Self::default()
        }
    }

    /// Admits the tiers above `tier`, and `tier` itself no faster than `most`.
    pub(super) fn pacing(self, tier: Tier, most: Rate, traffic: &Traffic) -> Self {
        let above = Tier::ALL[tier.index() - 1];
        let taken = traffic.demand()[above.index()] / traffic.mean_cost();
        let rate = self.rate.map_or(most.0, |rate| most.0.min(rate.0 - taken));
        if rate < LEAST_RATE {
            return Self { gate: Gate::keeping(above), shedding: true, ..self };
        }
        let (mut gate, token) = (Gate::keeping(tier), (1e9 / rate).max(1.0) as u32);
        gate.meter.cost_ns[tier.index()] = token;
        gate.meter.turn_cost_ns[tier.index()] = token;
        gate.meter.allowance_ns[tier.index()] = TICK.as_nanos() as u32;
        gate.meter.max_debt_ns = token + TICK.as_nanos() as u32;
        Self { gate, shedding: true, ..self }
    }
}
