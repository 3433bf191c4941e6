//! The ladder law: whole tiers on and off at fixed pressures.

use std::time::Duration;

use shedder_common::Tier;

use super::{Decision, Situation};
use crate::{
    config::{self, SignalKind},
    engine::{Gate, Rule, reading::Reading},
};

/// Ticks over which the queue must stand, so that a chance burst takes no tier away.
const STANDING_TICKS: usize = 5;

#[derive(Default)]
pub struct Ladder {
    /// For each step that is taken, when pressure was last within its hysteresis.
    held_at: [Option<Duration>; 3],
    waits: [f64; STANDING_TICKS],
}

impl Ladder {
    pub fn decide(&mut self, now: Duration, situation: &Situation) -> Decision {
        let (settings, standing_wait) =
            (&situation.service.ladder, self.standing_wait(situation.signals.readings()));
        let open =
            Decision::open(situation, |reading| match (&reading.signal.kind, standing_wait) {
                (SignalKind::Queue, Some(wait)) => Some(wait / reading.signal.limit),
                _ => reading.pressure(),
            });
        let keep = self.step(now, settings, open.pressure).max(situation.eviction.shield);
        let is_strained = open.pressure.is_some_and(|pressure| pressure >= settings.thresholds[0]);
        let (gate, shedding) = (Gate::keeping(keep), keep < Tier::P3);
        Decision { gate, shedding, is_strained, rule: shedding.then_some(Rule::Limit), ..open }
    }

    /// The shortest of the last few waits in the queue. A chance burst must not take a whole tier away.
    fn standing_wait(&mut self, readings: &[Reading]) -> Option<f64> {
        let queue = readings.iter().find(|reading| reading.signal.kind == SignalKind::Queue)?;
        self.waits.rotate_right(1);
        self.waits[0] = *queue.value.as_ref().ok()?;
        self.waits.into_iter().reduce(f64::min)
    }

    fn step(&mut self, now: Duration, ladder: &config::Ladder, pressure: Option<f64>) -> Tier {
        for (step, held_at) in self.held_at.iter_mut().enumerate() {
            *held_at = match (ladder.thresholds.get(step), pressure, *held_at) {
                (Some(&threshold), Some(pressure), _) if pressure >= threshold => Some(now),
                (Some(&threshold), Some(pressure), Some(_))
                    if pressure > threshold - ladder.hysteresis + 1e-9 =>
                {
                    Some(now)
                }
                (Some(_), Some(_), Some(since)) if now - since < ladder.hold => Some(since),
                _ => None,
            };
        }
        let steps = self.held_at.iter().rposition(Option::is_some).map_or(0, |step| step + 1);
        Tier::ALL[3 - steps]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings() -> config::Ladder {
        let hold = Duration::from_secs(1);
        config::Ladder { thresholds: vec![0.70, 0.85, 0.95], hysteresis: 0.10, hold }
    }

    #[test]
    fn steps_are_taken_at_once_and_released_after_the_hold() {
        let mut ladder = Ladder::default();
        let script = [
            (0, Some(0.69), 3),
            (100, Some(0.70), 2),
            (200, Some(0.95), 0),
            (5_000, Some(0.86), 0),
            (5_900, Some(0.85), 0),
            (6_000, Some(0.85), 1),
            (6_500, Some(0.10), 1),
            (7_000, Some(0.10), 3),
            (7_100, Some(2.0), 0),
            (7_200, None, 3),
        ];
        for (millis, pressure, keep) in script {
            let got = ladder.step(Duration::from_millis(millis), &settings(), pressure);
            assert_eq!(got.index(), keep, "at {millis} ms");
        }
    }

    #[test]
    fn the_keep_tier_follows_only_the_pressure_of_the_last_hold() {
        let (mut random, mut ladder, settings) =
            (fastrand::Rng::with_seed(1), Ladder::default(), settings());
        let steps_at =
            |pressure: f64| settings.thresholds.iter().filter(|&&t| pressure >= t).count();
        let mut history = vec![0.0];
        for tick in 1..20_000 {
            let pressure = (history[tick - 1] + random.f64() * 0.1 - 0.05_f64).clamp(0.3, 1.1);
            history.push(pressure);
            let now = Duration::from_millis(100) * tick as u32;
            let taken = 3 - ladder.step(now, &settings, Some(pressure)).index();
            let recent_peak = history.iter().rev().take(10).fold(0.0, |peak: f64, p| peak.max(*p));
            assert!(steps_at(pressure) <= taken && taken <= steps_at(recent_peak + 0.10));
        }
    }
}
