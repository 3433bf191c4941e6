//! The adaptive law: a regulator for each signal, and the lowest of their rates spent from P0 down.

use std::time::Duration;

use shedder_common::Tier;

use super::{
    ceiling::{Ceiling, Measured},
    decision::{Decision, Situation},
    hold::{Allowance, Hold},
    loops::Loop,
    meter,
    strain::{Aim, Strain},
};
use crate::{
    config::{Combine, Rate, SignalKind},
    engine::{
        Gate,
        estimators::fade,
        headroom::is_beaten,
        memory::Learnt,
        reading::{Backlog, Reading},
        tuning::*,
    },
};

pub struct Adaptive {
    clock_step: Seconds,
    loops: Vec<Loop>,
    ceiling: Ceiling,
    keep: Tier,
    /// A fading mean of each tier's load with the higher ones', which a lull does not end at once.
    recent_load: [PerSecond; 4],
    refused_at: Option<Duration>,
    /// The loop that sets the rate, by its [`Loop::key`], and the throughput that it holds to.
    held: Option<(u64, PerSecond)>,
    /// For how long that has been a predecessor's.
    inherited_for: Option<Seconds>,
    /// For how long demand has been far above what is proven.
    seconds_alert: Seconds,
    /// The highest throughput of late while no spike could have been misread.
    calm_peak: PerSecond,
    /// Earlier requests may have been cheaper. That is doubt enough to drop the ceiling, but not the headroom.
    peak_since_measured: PerSecond,
}

impl Adaptive {
    pub fn new(clock_step: Duration) -> Self {
        Self {
            clock_step: clock_step.as_secs_f64(),
            loops: Vec::new(),
            ceiling: Ceiling::default(),
            keep: Tier::P3,
            recent_load: [0.0; 4],
            refused_at: None,
            held: None,
            inherited_for: None,
            seconds_alert: 0.0,
            calm_peak: 0.0,
            peak_since_measured: 0.0,
        }
    }

    pub(super) fn measured(&self) -> Option<(PerSecond, Seconds)> {
        self.ceiling.measured.map(|it| (it.capacity, it.age))
    }

    pub(in crate::engine) fn remember(&self, learnt: &mut Learnt) {
        (learnt.held_signal, learnt.held_throughput) = self.held.unwrap_or_default();
        if let Some(Measured { capacity, age, response_time }) = self.ceiling.measured {
            (learnt.capacity, learnt.capacity_age) = (capacity, age);
            learnt.response_time = response_time;
        }
    }

    pub(in crate::engine) fn resume(&mut self, learnt: &Learnt) {
        let Learnt { capacity, capacity_age: age, response_time, .. } = *learnt;
        self.ceiling.measured =
            (capacity > 0.0).then_some(Measured { capacity, age, response_time });
        self.held =
            (learnt.held_signal != 0).then_some((learnt.held_signal, learnt.held_throughput));
        self.inherited_for = self.held.map(|_| 0.0);
    }

    pub fn decide(&mut self, now: Duration, situation: &Situation) -> Decision {
        let (traffic, open) = (situation.traffic, Decision::open(situation, Reading::pressure));
        let (demand, load) = (traffic.demand(), traffic.load());
        for (recent, load) in self.recent_load.iter_mut().zip(load) {
            *recent += fade(traffic.elapsed, LULL_MEMORY) * (load - *recent);
        }
        let tightest = self.regulate(situation, &open);
        let regulators = || self.loops.iter().map(|control| &control.regulator);
        let open = Decision {
            strained: regulators().any(|regulator| regulator.is_strained()),
            overloaded: regulators().any(|regulator| regulator.is_overloaded),
            draining: regulators().any(|it| it.is_strained() && it.is_draining()),
            stalled: regulators().any(|regulator| regulator.detector.is_stalled(traffic)),
            futility: regulators().find_map(|regulator| regulator.futility),
            is_provisional: self.inherited_for.is_some(),
            ..open
        };
        let Some((deciding, allowance)) = tightest else {
            (self.keep, self.refused_at) = (Tier::P3, None);
            return self.under_ceiling(situation, open);
        };
        let ungated = |tier: Tier| load[tier.index()] - demand[tier.index()];
        let in_all = allowance.capacity + ungated(Tier::P3);
        // What such a tier gave up would only go to lower ones' open connections.
        let is_blameless = |tier: Tier| {
            load[tier.index()] < FITTING_DEMAND * in_all
                && 2.0 * (ungated(Tier::P3) - ungated(tier)) > in_all
        };
        // What a lull has dammed up comes at once, so a tier stays metered for a moment after it fits.
        let fits = |tier: &Tier| {
            allowance.fits(load[tier.index()].max(self.recent_load[tier.index()]))
                || is_blameless(*tier)
        };
        let assured =
            Tier::ALL.into_iter().rfind(fits).unwrap_or(Tier::P0).max(situation.eviction.shield);
        // A tier stays until the higher ones clearly take the whole rate; till then the bucket decides.
        let has_surplus = |tier: &Tier| {
            let margin = if *tier <= self.keep { KEEP_MARGIN } else { 1.0 };
            allowance.rate >= LEAST_RATE && demand[tier.index() - 1] < margin * allowance.rate
        };
        self.keep =
            Tier::ALL[1..].iter().copied().rfind(has_surplus).unwrap_or(Tier::P0).max(assured);
        if traffic.refused > 0 {
            self.refused_at = Some(now);
        }
        Decision {
            gate: Gate {
                keep: self.keep,
                meter: meter::rationing(
                    allowance.rate,
                    (assured, self.keep),
                    allowance.fits(load[self.keep.index()]),
                    situation,
                    self.clock_step,
                ),
            },
            shedding: self.keep < Tier::P3
                || self.refused_at.is_some_and(|at| (now - at).as_secs_f64() < SHEDDING_LINGERS),
            deciding,
            rate: Some(Rate(allowance.rate / traffic.mean_cost())),
            capacity: Some(Rate(allowance.capacity / traffic.mean_cost())),
            p0_overload: open.strained && load[0] > in_all.max(LEAST_RATE),
            futility: None,
            ..open
        }
    }

    fn under_ceiling(&mut self, situation: &Situation, open: Decision) -> Decision {
        let queue = situation.readings.iter().find_map(Reading::queue);
        let has_queue = queue.is_some_and(|queue| queue.counted && queue.len >= 1.0);
        let throughputs = || self.loops.iter().map(|it| it.regulator.detector.in_all);
        let proven = throughputs().map(|it| it.proven).fold(0.0, f64::max);
        let traffic = situation.traffic;
        let has_leapt = proven > 0.0 && traffic.load()[3] > SPIKE * proven;
        let change = if has_leapt { traffic.elapsed } else { -ALERT_TIME * traffic.elapsed };
        self.seconds_alert = (self.seconds_alert + change).clamp(0.0, ALERT_TIME);
        // Only what got through every backlog was delivered: an empty accept queue passes all that comes.
        let delivered = throughputs().map(|it| it.certain).reduce(f64::min);
        let in_calm = delivered.filter(|_| !has_leapt && open.pressure < Some(1.0));
        self.calm_peak *= 1.0 - fade(traffic.elapsed, PROOF_MEMORY);
        self.calm_peak = self.calm_peak.max(in_calm.unwrap_or(0.0));
        self.peak_since_measured = self.peak_since_measured.max(in_calm.unwrap_or(0.0));
        self.ceiling.measured.take_if(|it| is_beaten(it.capacity, self.calm_peak));
        let is_alert = has_leapt && self.seconds_alert < ALERT_TIME;
        let open = Decision { is_alert, calm_peak: self.peak_since_measured, ..open };
        let limit = self.ceiling.step(traffic, has_queue, proven);
        let Some(limit) = limit.filter(|_| open.pressure.is_some()) else { return open };
        let meter = meter::capping(limit, traffic, self.clock_step);
        Decision { gate: Gate { keep: Tier::P3, meter }, ..open }
    }

    /// Steps every loop, and returns the lowest allowance with its signal.
    fn regulate(
        &mut self,
        situation: &Situation,
        open: &Decision,
    ) -> Option<(Option<SignalKind>, Allowance)> {
        let Situation { traffic, readings, enforced, .. } = *situation;
        let mut earlier = std::mem::take(&mut self.loops);
        let mut resume = |kind: Option<&SignalKind>| {
            let position = earlier.iter().position(|earlier| earlier.kind.as_ref() == kind);
            position.map_or_else(|| Loop::new(kind.cloned()), |at| earlier.remove(at))
        };
        self.inherited_for =
            self.inherited_for.map(|it| it + traffic.elapsed).filter(|it| *it < PATIENCE);
        // The old gate stands until demand is known, and the signal can be read.
        let is_ready =
            |seconds: &Seconds| *seconds > RESUME_TIME.max(traffic.timed.response_time / 2.0);
        let mut allowances = Vec::new();
        let mut run = |mut control: Loop, kind, strain: Option<Strain>| {
            // The loop of an unknown signal is dropped, and so lets go.
            let Some(strain) = strain else { return };
            if let Some((_, throughput)) = self.held.filter(|(key, _)| *key == control.key())
                && self.inherited_for.take_if(|seconds| is_ready(seconds)).is_some()
            {
                control.regulator.hold = Some(Hold::resumed(throughput, traffic, &strain));
            }
            let allowance = control.regulator.step(traffic, &strain, enforced);
            allowances.extend(allowance.map(|allowance| (self.loops.len(), kind, allowance)));
            self.loops.push(control);
        };
        if situation.service.combine == Combine::Weighted {
            let queue = readings.iter().find_map(Reading::queue).unwrap_or_default();
            let strain =
                |pressure| Strain::of(pressure, Backlog { room: None, ..queue }, Aim::Limit, 0.0);
            run(resume(None), open.deciding.clone(), open.pressure.map(strain));
        } else {
            for reading in readings {
                let mut control = resume(Some(&reading.signal.kind));
                let strain = control.strain(reading, traffic.elapsed);
                run(control, Some(reading.signal.kind.clone()), strain);
            }
        }
        let assured = allowances.iter().map(|(.., it)| it.assured).fold(f64::MAX, f64::min);
        let tightest = allowances.into_iter().min_by(|a, b| a.2.rate.total_cmp(&b.2.rate));
        self.held = self.held.filter(|_| self.inherited_for.is_some());
        let (index, kind, allowance) = tightest?;
        let (control, hold) = (&self.loops[index], self.loops[index].regulator.hold?);
        if self.inherited_for.is_none() {
            self.held = Some((control.key(), hold.throughput));
        }
        if enforced && let Some(capacity) = hold.measured(traffic) {
            self.ceiling.note_capacity(capacity, traffic);
            self.peak_since_measured = 0.0;
        }
        Some((kind, Allowance { assured, ..allowance }))
    }
}
