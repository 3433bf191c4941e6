//! The adaptive law: a regulator for each signal, and the lowest of their rates spent from P0 down.

use std::time::Duration;

use shedder_common::{Tier, gate::Meter};

use super::{
    Decision, Situation,
    regulator::{Aim, Allowance, Regulator, Strain},
};
use crate::{
    config::{Combine, Rate, SignalKind},
    engine::{
        Gate,
        estimators::fade,
        reading::{Backlog, Evidence, Reading},
        tuning::*,
    },
};

/// A regulator, and what has been learnt of how to aim it.
#[derive(Default)]
struct Loop {
    /// `None` for the loop on the weighted mean.
    kind: Option<SignalKind>,
    regulator: Regulator,
    /// For a resource: how long requests wait while it is not exhausted, in seconds.
    usual_wait: f64,
    /// For latency: the mean to aim at, as a share of the limit on the percentile.
    mean_share: Option<f64>,
}

impl Loop {
    fn strain(&mut self, reading: &Reading, elapsed: Seconds) -> Option<Strain> {
        let (signal, pressure) = (&reading.signal, reading.pressure()?);
        Some(match reading.evidence {
            Evidence::Level => Strain { pressure, backlog: Backlog::default(), aim: Aim::Limit },
            Evidence::Wait(backlog) => {
                Strain { pressure, backlog, aim: Aim::Wait(AIM_SHARE * signal.limit) }
            }
            Evidence::Depth(backlog) => {
                Strain { pressure, backlog, aim: Aim::Len(AIM_SHARE * signal.limit) }
            }
            Evidence::Latency(backlog) => {
                // The percentile lags by its window, so it only trims the aim of the fast loop, and
                // only while that is on target.
                let share = self.mean_share.get_or_insert(AIM_SHARE);
                if self.regulator.fill.is_some_and(|fill| {
                    fill > 1.0 - ON_TARGET && (fill < 1.0 + ON_TARGET || pressure < LATENCY_TARGET)
                }) {
                    let error = (LATENCY_TARGET / pressure).clamp(1.0 / LATENCY_TRIM, LATENCY_TRIM);
                    *share = (*share * error.powf(elapsed / LATENCY_TRIM_TIME))
                        .clamp(LATENCY_MARGIN, 1.0 - LATENCY_MARGIN);
                }
                Strain { pressure, backlog, aim: Aim::Wait(*share * signal.limit) }
            }
            Evidence::Resource { exhausted, unanswered: backlog, wait } => {
                let wait = wait.as_secs_f64();
                if exhausted {
                    let pressure = (wait - self.usual_wait).max(0.0) / RESOURCE_WAIT;
                    Strain {
                        pressure,
                        backlog,
                        aim: Aim::Wait(self.usual_wait + AIM_SHARE * RESOURCE_WAIT),
                    }
                } else {
                    // Learning only outside overload keeps a long one from becoming the usual.
                    if !self.regulator.is_engaged() && pressure < USUAL_PRESSURE {
                        self.usual_wait +=
                            fade(elapsed, USUAL_WAIT_MEMORY) * (wait - self.usual_wait);
                    }
                    Strain { pressure: 0.0, backlog, aim: Aim::Nothing }
                }
            }
        })
    }
}

pub struct Adaptive {
    clock_step: f64,
    loops: Vec<Loop>,
    keep: Tier,
    refused_at: Option<Duration>,
}

impl Adaptive {
    pub fn new(clock_step: Duration) -> Self {
        Self {
            clock_step: clock_step.as_secs_f64(),
            loops: Vec::new(),
            keep: Tier::P3,
            refused_at: None,
        }
    }

    pub fn decide(&mut self, now: Duration, situation: &Situation) -> Decision {
        let open = Decision::open(situation, Reading::pressure);
        let (tightest, strained) = self.regulate(situation, &open);
        let Some((deciding, allowance)) = tightest else {
            (self.keep, self.refused_at) = (Tier::P3, None);
            return Decision { strained, ..open };
        };
        let demand = situation.traffic.demand();
        let fits = |tier: &Tier| demand[tier.index()] < allowance.assured;
        let assured =
            Tier::ALL.into_iter().rfind(fits).unwrap_or(Tier::P0).max(situation.eviction.shield);
        // A tier stays until the higher ones clearly take the whole rate; till then the bucket decides.
        let has_surplus = |tier: &Tier| {
            let margin = if *tier <= self.keep { KEEP_MARGIN } else { 1.0 };
            allowance.rate >= LEAST_RATE && demand[tier.index() - 1] < margin * allowance.rate
        };
        self.keep =
            Tier::ALL[1..].iter().copied().rfind(has_surplus).unwrap_or(Tier::P0).max(assured);
        if situation.traffic.refused > 0 {
            self.refused_at = Some(now);
        }
        Decision {
            gate: Gate {
                keep: self.keep,
                meter: self.meter(allowance.rate, assured, situation.traffic.completion()),
            },
            shedding: self.keep < Tier::P3
                || self.refused_at.is_some_and(|at| (now - at).as_secs_f64() < SHEDDING_LINGERS),
            deciding,
            strained,
            rate: Some(Rate(allowance.rate)),
            capacity: Some(Rate(allowance.capacity)),
            p0_overload: strained && demand[0] > allowance.capacity.max(LEAST_RATE),
            ..open
        }
    }

    /// Steps every loop. Returns the lowest allowance with its signal, and whether any is over.
    fn regulate(
        &mut self,
        situation: &Situation,
        open: &Decision,
    ) -> (Option<(Option<SignalKind>, Allowance)>, bool) {
        let mut earlier = std::mem::take(&mut self.loops);
        let mut resume = |kind: Option<&SignalKind>| {
            let position = earlier.iter().position(|earlier| earlier.kind.as_ref() == kind);
            position.map_or_else(
                || Loop { kind: kind.cloned(), ..Loop::default() },
                |at| earlier.remove(at),
            )
        };
        let mut allowances = Vec::new();
        let mut run = |mut control: Loop, kind, strain: Option<Strain>| {
            // The loop of an unknown signal is dropped, and so lets go.
            let Some(strain) = strain else { return };
            let allowance = control.regulator.step(situation.traffic, &strain, situation.enforced);
            allowances.extend(allowance.map(|allowance| (kind, allowance)));
            self.loops.push(control);
        };
        if situation.service.combine == Combine::Weighted {
            let queue = situation.readings.iter().find_map(|reading| match reading.evidence {
                Evidence::Wait(backlog) => Some(Backlog { room: None, ..backlog }),
                _ => None,
            });
            let backlog = queue.unwrap_or_default();
            let strain =
                open.pressure.map(|pressure| Strain { pressure, backlog, aim: Aim::Limit });
            run(resume(None), open.deciding.clone(), strain);
        } else {
            for reading in situation.readings {
                let mut control = resume(Some(&reading.signal.kind));
                let strain = control.strain(reading, situation.traffic.elapsed);
                run(control, Some(reading.signal.kind.clone()), strain);
            }
        }
        let assured =
            allowances.iter().map(|(_, allowance)| allowance.assured).fold(f64::MAX, f64::min);
        let tightest =
            allowances.into_iter().min_by(|left, right| left.1.rate.total_cmp(&right.1.rate));
        (
            tightest.map(|(kind, allowance)| (kind, Allowance { assured, ..allowance })),
            self.loops.iter().any(|control| control.regulator.is_over()),
        )
    }

    fn meter(&self, rate: f64, assured: Tier, completion: [f64; 4]) -> Meter {
        if assured == self.keep {
            return Meter::default();
        }
        let nanos = |seconds: f64| (seconds * 1e9).clamp(1.0, 4e9) as u32;
        let token = 1.0 / rate.max(LEAST_RATE);
        let base = (BURST_CLOCK_STEPS * self.clock_step).max(token);
        let lead = (BURST_CLOCK_STEPS * self.clock_step).max(TIER_LEAD * token).min(LONGEST_LEAD);
        let mut allowance_ns = [nanos(RETRY_BURST * base); 5];
        for tier in Tier::ALL {
            let ranks_above_keep = self.keep.index().saturating_sub(tier.index()) as f64;
            allowance_ns[tier.index()] = if tier <= assured {
                Meter::UNLIMITED
            } else {
                nanos(base + ranks_above_keep * lead)
            };
        }
        Meter {
            // An attempt costs a token only as often as attempts in its tier become connections.
            cost_ns: completion.map(|share| nanos(token * share)),
            allowance_ns,
            max_debt_ns: nanos(base + Tier::ALL.len() as f64 * lead),
        }
    }
}
