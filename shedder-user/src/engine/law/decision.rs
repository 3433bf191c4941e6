//! What a law is given, and what it answers.

use shedder_common::Tier;

use crate::{
    config::{Combine, Rate, Service, SignalKind},
    engine::{
        Doubt, Gate, ReleaseReason, Rule, TICK,
        eviction::Terms,
        measure::Demand,
        reading::Reading,
        signals::Signals,
        tuning::{LEAST_RATE, PerSecond, Seconds},
    },
};

/// All that is known of a service on one tick.
pub struct Situation<'a> {
    pub service: &'a Service,
    pub signals: &'a Signals,
    /// False during a pause or an override.
    pub is_in_charge: bool,
    pub eviction: Terms,
}

impl Situation<'_> {
    /// Whether decisions take effect.
    pub fn is_enforced(&self) -> bool {
        self.is_in_charge && !self.service.dry_run
    }

    /// The first such signal that is known.
    pub(super) fn reading(&self, is_wanted: impl Fn(&SignalKind) -> bool) -> Option<&Reading> {
        self.signals.readings().iter().find(|it| it.value.is_ok() && is_wanted(&it.signal.kind))
    }

    pub(super) fn max_wait(&self) -> Seconds {
        self.signals.requests.max_wait()
    }
}

/// The default admits everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Decision {
    pub gate: Gate,
    pub shedding: bool,
    /// `None` when every signal is unknown.
    pub pressure: Option<f64>,
    /// The signal that the decision rests on, and the rule that engaged the law.
    pub deciding: Option<SignalKind>,
    pub rule: Option<Rule>,
    /// The requests a second being admitted, and what the service is thought to manage.
    pub rate: Option<Rate>,
    pub capacity: Option<Rate>,
    /// The work that it delivers as the bottleneck, once that has been measured.
    pub delivering: Option<PerSecond>,
    /// Why a decision that is not enforced says little of what enforcing it would do.
    pub doubt: Option<Doubt>,
    /// The most that the service has delivered in calm since its capacity was measured. Zero while the law is engaged.
    pub calm_peak: PerSecond,
    /// Whether the law is engaged and the service is still far over a limit.
    pub is_strained: bool,
    /// Whether most of the load comes over open connections that are not shed.
    pub is_bypassed: bool,
    /// Whether it is working off a backlog.
    pub is_draining: bool,
    /// Whether a backlog stands and nothing in it is served.
    pub is_stalled: bool,
    pub p0_overload: bool,
    /// Why a backlog that stands is left alone, after shedding was tried.
    pub released: Option<ReleaseReason>,
    /// Whether requests have become slower by themselves.
    pub wants_baseline: bool,
    /// Whether too little has been seen since a restart to replace the gate from before it.
    pub is_provisional: bool,
    /// Whether demand has just leapt, and it is not yet clear if the service keeps up.
    pub is_alert: bool,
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
        for reading in situation.signals.readings() {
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
    pub(super) fn pacing(self, tier: Tier, most: Rate, demand: &Demand) -> Self {
        let above = Tier::ALL[tier.index() - 1];
        let taken = demand.gated()[above.index()];
        let rate = self.rate.map_or(most.0, |rate| most.0.min(rate.0 - taken));
        let mut gate = Gate::keeping(if rate < LEAST_RATE { above } else { tier });
        gate.meter.max_hold_millis = self.gate.meter.max_hold_millis;
        let token = (1e9 / rate.max(LEAST_RATE)).max(1.0) as u32;
        gate.meter.cost_ns[tier.index()] = token;
        gate.meter.turn_cost_ns[tier.index()] = token;
        gate.meter.allowance_ns[tier.index()] = TICK.as_nanos() as u32;
        gate.meter.max_debt_ns = token + TICK.as_nanos() as u32;
        Self { gate, shedding: true, ..self }
    }
}
