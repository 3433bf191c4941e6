//! Finding the rate at which one signal stays within its limit: when to engage, how much to admit,
//! and when to let go.
//!
//! Capacity is the rate at which the backlog drains while there is one. The admitted rate is that,
//! corrected by how far the backlog is from its aim. With no backlog there is nothing to measure, so
//! the estimate grows, faster the longer that lasts, until a backlog forms or nothing is refused.

use crate::engine::{
    estimators::{Traffic, fade},
    reading::Backlog,
    tuning::*,
};

/// A signal as the regulator sees it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Strain {
    pub pressure: f64,
    pub backlog: Backlog,
    pub aim: Aim,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Aim {
    /// A backlog that takes this many seconds to drain.
    Wait(f64),
    /// A backlog of this length.
    Len(f64),
    /// A pressure of 1.
    Limit,
    /// The backlog is not this signal's doing for now.
    Nothing,
}

/// What an engaged regulator allows, in connections a second.
#[derive(Clone, Copy, Debug)]
pub(super) struct Allowance {
    pub rate: f64,
    pub capacity: f64,
    /// Tiers that together ask for less than this need no metering.
    pub assured: f64,
}

/// The time since the backlog was last short.
#[derive(Clone, Copy, Debug, Default)]
struct Episode {
    age: f64,
    seconds: f64,
    arrivals: f64,
    departures: f64,
}

#[derive(Clone, Copy, Debug)]
struct Engaged {
    capacity: f64,
    /// Where probing restarts after the estimate has fallen to nothing.
    floor: f64,
    seconds_dry: f64,
    /// The share of recent ticks with no backlog.
    dry_share: f64,
    seconds_quiet: f64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Regulator {
    backlog: Option<f64>,
    throughput: f64,
    /// The highest throughput in this period of [`PROOF_LIFETIME`] and in the last.
    peaks: [f64; 2],
    peak_age: f64,
    episode: Episode,
    over: bool,
    /// Rises while over and falls twice as fast while not, so that a brief dip does not reset it.
    seconds_over: f64,
    /// How the backlog has been changing, per second.
    trend: f64,
    engaged: Option<Engaged>,
    /// The backlog over its aim, while engaged.
    pub fill: Option<f64>,
}

impl Regulator {
    /// Whether the signal is over its limit, or its queue about to overflow.
    pub fn is_over(&self) -> bool {
        self.over
    }

    pub fn is_engaged(&self) -> bool {
        self.engaged.is_some()
    }

    pub fn step(
        &mut self,
        traffic: &Traffic,
        strain: &Strain,
        enforced: bool,
    ) -> Option<Allowance> {
        let (elapsed, len) = (traffic.elapsed, strain.backlog.len);
        let previous = self.backlog.replace(len).unwrap_or(len);
        let departures = traffic.arrivals - (len - previous);
        self.trend += fade(elapsed, TREND_MEMORY) * ((len - previous) / elapsed - self.trend);
        self.measure(elapsed, departures);

        let nearly_full = strain.backlog.is_nearly_full();
        self.over = strain.pressure >= 1.0 || nearly_full;
        let change = if self.over { elapsed } else { -PATIENCE_RECOVERY * elapsed };
        self.seconds_over = (self.seconds_over + change).clamp(0.0, PATIENCE);
        self.episode = if len < LEAST_BACKLOG {
            Episode::default()
        } else {
            let kept = 1.0 - fade(elapsed, EPISODE_MEMORY);
            Episode {
                age: self.episode.age + elapsed,
                seconds: self.episode.seconds * kept + elapsed,
                arrivals: self.episode.arrivals * kept + traffic.arrivals,
                departures: self.episode.departures * kept + departures,
            }
        };

        let engaged = self.engaged.take().or_else(|| self.engage(strain, traffic.steady_demand()));
        self.fill = None;
        let mut engaged = engaged?;
        let allowance = self.regulate(&mut engaged, traffic, strain, previous, enforced);
        let is_binding = traffic.refused > 0 && allowance.rate < BINDING_RATE * traffic.demand()[3];
        engaged.seconds_quiet =
            if self.over || is_binding { 0.0 } else { engaged.seconds_quiet + elapsed };
        let was_chance = self.fill.is_some_and(|fill| fill < 1.0)
            && !self.over
            && traffic.steady_demand().max(traffic.demand()[3])
                < FITTING_DEMAND * allowance.capacity.min(self.proven());
        self.engaged = (engaged.seconds_quiet < RELEASE_AFTER && !was_chance).then_some(engaged);
        self.engaged.map(|_| allowance)
    }

    /// How long to average a rate over.
    fn memory(rate: f64) -> f64 {
        (CAPACITY_SAMPLE / rate.max(1.0)).clamp(SHORTEST_MEMORY, LONGEST_MEMORY)
    }

    fn measure(&mut self, elapsed: f64, departures: f64) {
        let weight = fade(elapsed, Self::memory(self.proven()));
        self.throughput += weight * (departures / elapsed - self.throughput);
        self.peak_age += elapsed;
        if self.peak_age >= PROOF_LIFETIME {
            (self.peaks, self.peak_age) = ([0.0, self.peaks[0]], 0.0);
        }
        self.peaks[0] = self.peaks[0].max(self.throughput);
    }

    /// The throughput that the service has recently shown it can reach. A stall does not lower it.
    fn proven(&self) -> f64 {
        self.peaks[0].max(self.peaks[1])
    }

    fn engage(&mut self, strain: &Strain, demand: f64) -> Option<Engaged> {
        let nearly_full = strain.backlog.is_nearly_full();
        let Episode { age, seconds, arrivals, departures } = self.episode;
        let len = strain.backlog.len;
        let capacity = if matches!(strain.aim, Aim::Limit) {
            (self.over && self.seconds_over >= LEVEL_PATIENCE).then_some(self.throughput)?
        } else {
            if !self.over || len < LEAST_BACKLOG {
                return None;
            }
            let capacity = self.proven().max(departures / seconds);
            let excess = arrivals - capacity * seconds;
            let is_surge = excess > SURGE_SIGMAS * arrivals.max(0.0).sqrt() + 2.0 * LEAST_BACKLOG;
            let is_deep = match strain.aim {
                Aim::Wait(aim) => nearly_full || len >= capacity * (aim + SURGE_WAIT),
                _ => true,
            };
            // What is left of a stall or a burst drains by itself.
            let is_draining = len + DRAINS_WITHIN * self.trend < 0.0
                || demand < DRAINING_DEMAND * self.throughput && !nearly_full;
            let is_telling = nearly_full
                || len >= TELLING_BACKLOG.min(TELLING_WAIT * self.throughput)
                || age >= TELLING_AGE;
            let is_standing = self.seconds_over >= PATIENCE && is_telling && !is_draining;
            if is_surge && is_deep {
                self.peaks[0] = capacity;
                capacity
            } else {
                is_standing.then_some(self.throughput)?
            }
        };
        let floor = TRICKLE.max(FLOOR_SHARE * self.proven());
        Some(Engaged {
            capacity: capacity.max(0.0),
            floor,
            seconds_dry: 0.0,
            dry_share: 0.0,
            seconds_quiet: 0.0,
        })
    }

    fn regulate(
        &mut self,
        engaged: &mut Engaged,
        traffic: &Traffic,
        strain: &Strain,
        previous: f64,
        enforced: bool,
    ) -> Allowance {
        let Strain { pressure, backlog: Backlog { len, room, counted }, aim } = *strain;
        let elapsed = traffic.elapsed;
        engaged.dry_share += fade(elapsed, DRY_MEMORY) * (f64::from(len < 1.0) - engaged.dry_share);
        let aimed = match aim {
            Aim::Wait(wait) => {
                {
                    // Uneven requests make the backlog swing, and it takes a longer one not to run dry.
                    let stretch = 1.0 + (engaged.dry_share / DOUBLING_DRY_SHARE).min(1.0);
                    Some((
                        stretch * (engaged.capacity * wait).max(LEAST_AIM),
                        HORIZON.max(HORIZON_WAITS * wait),
                    ))
                }
            }
            Aim::Len(len) => Some((len, HORIZON)),
            Aim::Limit | Aim::Nothing => None,
        }
        .map(|(aim, horizon)| {
            (aim.min(room.map_or(aim, |room| ROOM_SHARE * room)).max(1.0), horizon)
        });
        self.fill = aimed.map(|(aim, _)| len / aim);

        // How far the service is from being the bottleneck: 0 when it is, 1 when it has room to spare.
        let slack = match (aim, self.fill) {
            (Aim::Limit, _) => ((1.0 - pressure) / (1.0 - LEVEL_SLACK)).clamp(0.0, 1.0),
            (_, Some(fill)) if fill >= BUSY_FILL => 0.0,
            _ => 1.0,
        };
        let surprise = (traffic.arrivals - (len - previous)) / elapsed - engaged.capacity;
        // A tick in which the service stood idle shows only that it can do at least that much.
        let was_busy = slack == 0.0 && (aimed.is_none() || previous >= 1.0);
        if was_busy || surprise > 0.0 && previous >= 1.0 {
            let memory =
                if aimed.is_some() { Self::memory(engaged.capacity) } else { LEVEL_MEMORY };
            engaged.capacity += fade(elapsed, memory) * surprise;
        }
        if slack == 0.0 {
            // What the kernel drops from a full queue looks like departures, so those are too high.
            let doubt =
                if strain.backlog.is_nearly_full() { fade(elapsed, LEVEL_MEMORY) } else { 0.0 };
            engaged.capacity = (engaged.capacity * (1.0 - doubt)).max(0.0);
            engaged.seconds_dry = 0.0;
        } else {
            engaged.seconds_dry += elapsed;
            engaged.capacity = engaged.capacity.max(engaged.floor);
            if engaged.capacity < GROWTH_LIMIT * traffic.demand()[3] {
                let growth =
                    (FIRST_GROWTH + GROWTH_RISE * engaged.seconds_dry).min(FASTEST_GROWTH) * slack;
                engaged.capacity *= (growth * elapsed).exp();
            }
        }

        let capacity = engaged.capacity;
        let (correction, assured) = match (aim, aimed) {
            (_, Some((aim, horizon))) => {
                // A deep backlog takes part of the capacity to work off.
                let spare = FITTING_DEMAND * self.proven().max(slack * capacity);
                ((aim - len) / horizon, spare - (len - aim).max(0.0) / ASSURED_HORIZON)
            }
            (Aim::Limit, _) => {
                (LEVEL_GAIN * capacity * (1.0 - pressure), LEVEL_ASSURED * slack * capacity)
            }
            _ => (0.0, FITTING_DEMAND * capacity),
        };
        // With no effect on the backlog, working it off would count everything as shed.
        let correction = if enforced || aimed.is_none() { correction } else { correction.max(0.0) };
        let least = if counted || matches!(aim, Aim::Limit) { 0.0 } else { TRICKLE };
        Allowance { rate: (capacity + correction).max(least), capacity, assured }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use shedder_common::counters::ServiceCounters;

    use super::*;

    /// Runs a fluid queue under a regulator for 20 s. Returns the last second's wait and rate admitted.
    fn hold(capacity: PerSecond, demand: PerSecond) -> (Seconds, PerSecond) {
        let (mut regulator, mut traffic) = (Regulator::default(), Traffic::default());
        let (mut counters, tick) = (ServiceCounters::default(), TICK.as_secs_f64());
        let (mut len, mut rate, mut offered, mut admitted) = (0.0, demand, 0.0, 0.0);
        for step in 0..1000 {
            (offered, admitted) = (offered + demand * tick, admitted + rate * tick);
            counters.tiers[3].admitted = admitted as u64;
            counters.tiers[3].shed = (offered - admitted) as u64;
            traffic.observe(TICK * step, &counters, false);
            len = (len + traffic.arrivals - capacity * tick).max(0.0);
            let backlog = Backlog { len, room: None, counted: true };
            let strain = Strain { pressure: len / capacity / 0.02, backlog, aim: Aim::Wait(0.01) };
            let allowance = regulator.step(&traffic, &strain, true);
            rate = allowance.map_or(demand, |allowance| allowance.rate.min(demand));
        }
        (len / capacity, rate)
    }

    proptest! {
        #![proptest_config(crate::engine::seeded())]

        #[test]
        fn an_overload_settles_at_capacity_with_a_short_wait(
            capacity in 200.0..50_000.0, load in 1.2..20.0
        ) {
            let (wait, rate) = hold(capacity, capacity * load);
            prop_assert!(wait < 0.04 && (rate / capacity - 1.0).abs() < 0.05, "{wait} s, {rate}/s");
        }

        #[test]
        fn demand_within_capacity_is_left_alone(capacity in 20.0..50_000.0, load in 0.01..0.99) {
            prop_assert_eq!(hold(capacity, capacity * load).1, capacity * load);
        }
    }
}
