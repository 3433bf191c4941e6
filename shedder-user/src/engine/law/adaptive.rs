//! The adaptive law: the lowest rate that any regulator allows, spent from P0 down.

use std::time::Duration;

use shedder_common::{Tier, gate::Meter};

use super::{
    ceiling::{Ceiling, Measured},
    cut::Cut,
    decision::{Decision, Situation},
    level::Level,
    limiter::{Allowance, Limiter},
    meter,
    regulator::{Context, Regulator, State},
    subject::Subject,
};
use crate::{
    config::{Combine, Rate, Shed, SignalKind},
    engine::{Capacity, Doubt, Gate, Rule, memory::Learnt, reading::Reading, tuning::*},
};

/// The word of one engaged regulator.
struct Ruling {
    allowance: Allowance,
    rule: Rule,
    signal: Option<SignalKind>,
    measured: Option<PerSecond>,
}

pub struct Adaptive {
    clock_step: Seconds,
    /// For the backlogs in the kernel and in the server.
    regulators: [Regulator; 2],
    /// By signal, or `None` for the weighted mean.
    levels: Vec<(Option<SignalKind>, Level)>,
    ceiling: Ceiling,
    keep: Tier,
    /// For each tier, what it and those above ask. For P2 and P3 it falls slowly, or a lull would open the gate.
    peak: [PerSecond; 4],
    /// For how long nothing has been refused.
    quiet_for: Seconds,
    /// With `shed = "auto"`: for how long refused tiers have gone on asking over open connections.
    bypassed_for: Seconds,
    /// The capacity that is being held to, which is a predecessor's for the first moments.
    held: Option<PerSecond>,
    inherited_for: Option<Seconds>,
    /// For how long demand has been far above what is proven.
    alert_for: Seconds,
}

impl Adaptive {
    pub fn new(clock_step: Duration) -> Self {
        Self {
            clock_step: clock_step.as_secs_f64(),
            regulators: Default::default(),
            levels: Vec::new(),
            ceiling: Ceiling::default(),
            keep: Tier::P3,
            peak: [0.0; 4],
            quiet_for: f64::MAX,
            bypassed_for: 0.0,
            held: None,
            inherited_for: None,
            alert_for: 0.0,
        }
    }

    pub(super) fn measured(&self) -> Option<Capacity> {
        self.ceiling.measured.map(|it| Capacity { rate: Rate(it.capacity), age: it.age })
    }

    pub(in crate::engine) fn remember(&self, learnt: &mut Learnt) {
        (learnt.is_engaged, learnt.held_capacity) =
            (self.held.is_some().into(), self.held.unwrap_or(0.0));
        if let Some(Measured { capacity, age, response_time }) = self.ceiling.measured {
            (learnt.capacity, learnt.capacity_age) = (capacity, age);
            learnt.response_time = response_time;
        }
    }

    pub(in crate::engine) fn resume(&mut self, learnt: &Learnt) {
        let Learnt { capacity, capacity_age: age, response_time, .. } = *learnt;
        self.ceiling.measured =
            (capacity > 0.0).then_some(Measured { capacity, age, response_time });
        self.held = (learnt.is_engaged != 0).then_some(learnt.held_capacity);
        self.inherited_for = self.held.map(|_| 0.0);
    }

    pub fn decide(&mut self, situation: &Situation) -> Decision {
        let demand = &situation.signals.demand;
        let mut decision = Decision::open(situation, Reading::pressure);
        let rulings = self.regulate(situation, &mut decision);
        self.quiet_for = if demand.refused > 0 { 0.0 } else { self.quiet_for + demand.elapsed };
        let lowest = |of: &dyn Fn(&Allowance) -> f64| {
            rulings.iter().map(|it| of(&it.allowance)).fold(f64::MAX, f64::min)
        };
        let assured = std::array::from_fn(|tier| lowest(&|it| it.assured[tier]));
        let tightest =
            rulings.into_iter().min_by(|a, b| a.allowance.rate.total_cmp(&b.allowance.rate));
        if self.inherited_for.is_none() {
            self.held = tightest.as_ref().map(|it| it.allowance.capacity);
        }
        let Some(Ruling { allowance, rule, signal, measured }) = tightest else {
            return self.under_ceiling(situation, decision);
        };
        // With no surge, the service may be in a slow spell.
        let measured = measured.filter(|_| {
            decision.doubt.is_none_or(|it| it == Doubt::ClientsWait || it == Doubt::Retries)
        });
        if let Some(capacity) = measured.filter(|_| situation.is_in_charge && rule != Rule::Backlog)
        {
            self.ceiling.note_capacity(capacity, situation.signals.requests.response_time());
        }
        let ungated = demand.ungated()[3];
        let rate = (allowance.rate - ungated).max(0.0);
        Decision {
            gate: self.spend(rate, assured, situation),
            shedding: self.keep < Tier::P3
                || self.quiet_for < TREND_WINDOW
                || decision.doubt == Some(Doubt::ClientsWait),
            deciding: signal,
            rule: Some(rule),
            rate: Some(Rate(rate / demand.mean_cost())),
            capacity: Some(Rate((allowance.capacity - ungated).max(0.0) / demand.mean_cost())),
            delivering: measured,
            p0_overload: self.keep == Tier::P0
                && demand.load()[0] > allowance.capacity
                && !decision.is_stalled
                && decision.doubt.is_none(),
            released: None,
            ..decision
        }
    }

    /// Steps every regulator, and notes in `decision` what they have found.
    fn regulate(&mut self, situation: &Situation, decision: &mut Decision) -> Vec<Ruling> {
        let (demand, is_weighted) =
            (&situation.signals.demand, situation.service.combine == Combine::Weighted);
        // The old gate stands until demand is known.
        self.inherited_for = self.inherited_for.map(|it| it + demand.elapsed);
        let inherited = self.inherited_for.take_if(|it| *it > HORIZON).and(self.held);
        let inherited = inherited.map(|capacity| Limiter::new(capacity, HORIZON));
        decision.is_provisional = self.inherited_for.is_some();

        let capacity = self.ceiling.capacity(situation);
        let context = Context { demand, capacity, is_enforced: situation.is_enforced() };
        let subjects = [Subject::in_kernel(situation), Subject::in_server(situation)];
        let mut rulings = Vec::new();
        for (regulator, subject) in self.regulators.iter_mut().zip(subjects) {
            // One whose signals are unknown lets go.
            let Some(subject) = subject.filter(|_| !is_weighted) else {
                *regulator = Regulator::default();
                continue;
            };
            if let Some(limiter) = inherited {
                regulator.state = State::Limiting(Cut::new(Rule::Surge, limiter));
            }
            let allowance = regulator.step(&subject, context);
            decision.wants_baseline |= regulator.wants_baseline && !subject.is_in_kernel;
            self.ceiling.measured.take_if(|_| regulator.wants_baseline);
            decision.is_stalled |= subject.backlog.is_stalled();
            if let State::Released(reason, _) = regulator.state {
                decision.released = Some(reason);
            }
            if let Some((allowance, cut)) = allowance.zip(regulator.cut()) {
                decision.is_strained |= cut.strained_for > TREND_WINDOW;
                decision.is_bypassed |= cut.is_bypassed();
                decision.doubt = decision.doubt.or(cut.forecast.doubt);
                decision.is_draining |= subject.backlog.window(TREND_WINDOW).whole.excess()
                    < -ALIKE_SHARE * subject.backlog.throughput();
                let signal = Some(subject.signal.signal.kind.clone());
                rulings.push(Ruling {
                    allowance,
                    rule: cut.rule,
                    signal,
                    measured: cut.limiter.measured(),
                });
            }
        }

        let pressures: Vec<_> = match is_weighted {
            true => decision.pressure.map(|pressure| (None, pressure)).into_iter().collect(),
            false => (situation.signals.readings().iter().filter(|it| it.signal.kind.is_level()))
                .filter_map(|it| Some((Some(it.signal.kind.clone()), it.pressure()?)))
                .collect(),
        };
        let mut earlier = std::mem::take(&mut self.levels);
        for (kind, pressure) in pressures {
            let mut level = earlier.extract_if(.., |it| it.0 == kind).next().unwrap_or_default().1;
            level.limiter = inherited.or(level.limiter);
            if let Some(allowance) = level.step(pressure, demand) {
                decision.is_strained |= level.is_strained();
                let signal = kind.clone().or(decision.deciding.clone());
                let measured = level.limiter.and_then(|it| it.measured());
                rulings.push(Ruling { allowance, rule: Rule::Limit, signal, measured });
            }
            self.levels.push((kind, level));
        }
        rulings
    }

    /// P0 always gets in, and so does a tier that fits. The rest share what is left, the higher first.
    fn spend(&mut self, rate: PerSecond, assured: [PerSecond; 4], situation: &Situation) -> Gate {
        let (service, demand) = (situation.service, &situation.signals.demand);
        let (gated, ungated) = (demand.gated(), demand.ungated());
        let kept = [0.0, 0.0, 1.0, 1.0].map(|it| it * (-demand.elapsed / HORIZON).exp());
        self.peak = std::array::from_fn(|tier| {
            (gated[tier] + ungated[tier]).max(kept[tier] * self.peak[tier])
        });
        let fits = |tier: &Tier| self.peak[tier.index()] < assured[tier.index()];
        let assured = Tier::ALL.into_iter().take_while(fits).last().unwrap_or(Tier::P0);
        let has_surplus = |tier: &Tier| gated[tier.index() - 1] + LEAST_RATE < rate;
        self.keep =
            Tier::ALL[1..].iter().copied().rfind(has_surplus).unwrap_or(Tier::P0).max(assured);
        // Refused clients come back all at once, after a gap in which everything fits.
        let mut meter = match assured {
            Tier::P3 => self.ceiling_meter(situation),
            _ => meter::rationing(rate, (assured, self.keep), situation, self.clock_step),
        };

        if ungated[3] - ungated[self.keep.index()] >= LEAST_RATE {
            self.bypassed_for += demand.elapsed;
        }
        if service.shed == Shed::Auto && self.bypassed_for > HOLD_DELAY {
            meter.max_hold_millis = service.max_hold.as_millis() as u16;
        }
        Gate { keep: self.keep, meter }
    }

    fn ceiling_meter(&mut self, situation: &Situation) -> Meter {
        let (limit, costs) = (self.ceiling.limit(situation), situation.signals.requests.costs());
        limit.map_or(Meter::NONE, |limit| meter::capping(limit, costs, self.clock_step))
    }

    fn under_ceiling(&mut self, situation: &Situation, open: Decision) -> Decision {
        let (signals, demand) = (situation.signals, &situation.signals.demand);
        (self.keep, self.peak, self.bypassed_for) = (Tier::P3, [0.0; 4], 0.0);
        let usual = demand.usual().max(signals.requests.backlog.proven);
        let has_leapt = usual > 0.0 && demand.load()[3] > SPIKE * usual;
        let change = if has_leapt { 1.0 } else { -HORIZON };
        self.alert_for = (self.alert_for + change * demand.elapsed).clamp(0.0, HORIZON);
        self.ceiling.learn(situation);
        let meter = open.pressure.map_or(Meter::NONE, |_| self.ceiling_meter(situation));
        Decision {
            gate: Gate { keep: Tier::P3, meter },
            is_alert: has_leapt && self.alert_for < HORIZON,
            calm_peak: self.ceiling.calm_peak,
            ..open
        }
    }
}
