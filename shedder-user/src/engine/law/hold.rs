//! Holding a backlog at its aim, while the law is engaged.
//!
//! Rates in here leave out the work that is answered at once, apart from an [`Allowance`]'s.

use super::{
    detector::Detector,
    strain::{Aim, Strain},
    throughput::memory,
};
use crate::engine::{
    estimators::{Traffic, fade},
    tuning::*,
};

/// What an engaged regulator allows, in work a second.
#[derive(Clone, Copy, Debug)]
pub(super) struct Allowance {
    /// For what passes the gate.
    pub rate: PerSecond,
    pub capacity: PerSecond,
    /// Tiers that together ask for less than this, over any connection, need no metering.
    pub assured: PerSecond,
}

impl Allowance {
    pub fn fits(&self, load: PerSecond) -> bool {
        load < self.assured
    }
}

/// Where a backlog should be, in work.
#[derive(Clone, Copy)]
struct Target {
    /// The part that is being worked on.
    in_service: f64,
    queued: f64,
    horizon: Seconds,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Hold {
    /// What the service can take of what passes the gate.
    capacity: PerSecond,
    /// And with what comes over open ones.
    pub throughput: PerSecond,
    /// The most that it has certainly delivered since it was engaged, or last rebased.
    pub best: PerSecond,
    /// The highest throughput in this period of [`PROOF_LIFETIME`] and in the last.
    peaks: [PerSecond; 2],
    peak_age: Seconds,
    /// What a request takes with no queue, if that has turned out to be longer than usual.
    pub own_time: Seconds,
    /// The time in the backlog that is aimed for.
    pub aimed_time: Seconds,
    seconds: Seconds,
    is_gentle: bool,
    seconds_dry: Seconds,
    /// The share of recent ticks with no backlog.
    dry_share: Share,
    /// For how long far less has been admitted than the service has shown it can do.
    pub seconds_cutting: Seconds,
    /// For how long the queue has been at least twice its aim.
    pub seconds_over_aim: Seconds,
    /// How much more must be refused to account for half of the backlog that it engaged on.
    unaccounted: f64,
    /// For how long the backlog has been what limits the rate.
    seconds_measured: Seconds,
    /// Fading sums of the work done behind a backlog, and of that time. Probing does not raise them.
    delivered: (f64, Seconds),
    /// The queue over its aim.
    pub fill: Option<f64>,
}

/// The work a second that comes over open connections, which refusing does not touch.
fn later(traffic: &Traffic, strain: &Strain) -> PerSecond {
    (traffic.load()[3] - traffic.demand()[3]) * strain.share()
}

impl Hold {
    pub fn new(throughput: PerSecond, traffic: &Traffic, strain: &Strain) -> Self {
        Self {
            capacity: (throughput - later(traffic, strain)).max(0.0),
            throughput,
            best: throughput,
            peaks: [throughput; 2],
            peak_age: 0.0,
            own_time: 0.0,
            aimed_time: 0.0,
            seconds: 0.0,
            is_gentle: false,
            seconds_dry: 0.0,
            dry_share: 0.0,
            seconds_cutting: 0.0,
            seconds_over_aim: 0.0,
            unaccounted: if strain.backlog.room.is_none() { strain.backlog.len / 2.0 } else { 0.0 },
            seconds_measured: 0.0,
            delivered: (0.0, 0.0),
            fill: None,
        }
    }

    pub fn resumed(throughput: PerSecond, traffic: &Traffic, strain: &Strain) -> Self {
        Self { unaccounted: 0.0, ..Self::new(throughput, traffic, strain) }
    }

    /// Takes `time` for what requests need by themselves, and looks for capacity anew.
    pub fn rebase(&mut self, time: Seconds) {
        self.capacity = self.capacity.max(self.peaks[0]);
        (self.own_time, self.best, self.seconds_cutting) = (time, self.capacity, 0.0);
        self.seconds_over_aim = 0.0;
    }

    /// Whether the backlog went away by itself, with next to nothing refused.
    pub fn was_needless(&self) -> bool {
        self.unaccounted > 0.0 && self.fill.is_some_and(|fill| fill < 1.0)
    }

    /// What the service delivers while it is the bottleneck, once it has been that for long enough.
    pub fn measured(&self, traffic: &Traffic) -> Option<PerSecond> {
        let (work, seconds) = self.delivered;
        let is_measured = self.fill >= Some(BUSY_FILL)
            && self.seconds_cutting == 0.0
            && self.seconds_measured > self.measuring_time(traffic)
            && work > 0.0;
        is_measured.then(|| work / seconds)
    }

    fn measuring_time(&self, traffic: &Traffic) -> Seconds {
        STANDING_PATIENCE.max(memory(self.capacity, traffic))
    }

    /// The throughput that the service has lately shown it can reach. A short stall does not lower it.
    fn shown(&self) -> PerSecond {
        self.peaks[0].max(self.peaks[1])
    }

    fn note_throughput(&mut self, traffic: &Traffic, detector: &Detector) {
        self.peak_age += traffic.elapsed;
        if self.peak_age >= PROOF_LIFETIME.max(MEMORY_RESPONSES * traffic.timed.response_time) {
            (self.peaks, self.peak_age) = ([0.0, self.peaks[0]], 0.0);
        }
        self.peaks[0] = self.peaks[0].max(detector.in_line.rate());
        self.best = self.best.max(detector.in_line.certain);
    }

    fn target(&mut self, traffic: &Traffic, strain: &Strain) -> Option<Target> {
        let progress = strain.progress.unwrap_or_default();
        // A guess at capacity must not make room for itself.
        let rate = (self.capacity + later(traffic, strain)).min(self.shown());
        // Uneven requests make the backlog swing, and it takes a longer one not to run dry.
        let stretch = 1.0 + (self.dry_share / DOUBLING_DRY_SHARE).min(1.0);
        let least = (LEAST_AIM + traffic.grain() - 1.0) * progress.weight.max(1.0);
        let (own_time, wait, queued) = match strain.aim {
            Aim::Wait(wait) => (0.0, wait, stretch * (self.capacity * wait).max(least)),
            Aim::Len(len) => (0.0, 0.0, len),
            Aim::Busy(time) => {
                let own_time = self.own_time.max(progress.usual_time);
                let wait = held_time(own_time).max(time) - own_time;
                (own_time, wait, stretch * (rate * wait).max(least))
            }
            Aim::Limit | Aim::Nothing => return None,
        };
        self.aimed_time = own_time + wait;
        let room = strain.backlog.room.map_or(queued, |room| ROOM_SHARE * room);
        Some(Target {
            in_service: rate * own_time,
            queued: queued.min(room).max(1.0),
            horizon: HORIZON.max(HORIZON_WAITS * wait).max(traffic.timed.response_time),
        })
    }

    /// `previous` is the backlog's length on the tick before.
    pub fn step(
        &mut self,
        traffic: &Traffic,
        strain: &Strain,
        previous: f64,
        detector: &Detector,
        enforced: bool,
    ) -> Allowance {
        let (elapsed, len) = (traffic.elapsed, strain.backlog.len);
        self.seconds += elapsed;
        self.own_time *= 1.0 - fade(elapsed, REBASE_MEMORY);
        self.note_throughput(traffic, detector);
        let target = self.target(traffic, strain);
        let queued = |len: f64| len - target.map_or(0.0, |target| target.in_service);
        let was_busy = self.fill >= Some(BUSY_FILL);
        self.fill = target.map(|target| queued(len) / target.queued);
        self.seconds_over_aim =
            if self.fill > Some(2.0) { self.seconds_over_aim + elapsed } else { 0.0 };
        self.unaccounted -= traffic.refused as f64 * traffic.mean_cost();
        self.dry_share +=
            fade(elapsed, DRY_MEMORY) * (f64::from(queued(len) < 1.0) - self.dry_share);

        // How far the service is from being the bottleneck: 0 when it is, 1 when it has room to spare.
        let slack = match (strain.aim, self.fill) {
            (Aim::Limit, _) => ((1.0 - strain.pressure) / (1.0 - LEVEL_SLACK)).clamp(0.0, 1.0),
            (_, Some(fill)) if fill >= BUSY_FILL => 0.0,
            _ => 1.0,
        };
        let departed = detector.history.last_tick().passed() - traffic.work.later * strain.share();
        if was_busy && !detector.is_stalled(traffic) {
            let kept = 1.0 - fade(elapsed, self.measuring_time(traffic));
            let (work, seconds) = self.delivered;
            self.delivered = (work * kept + departed / strain.share(), seconds * kept + elapsed);
        }
        let surprise = departed / elapsed - self.capacity;
        // A tick in which the service stood idle shows only that it can do at least that much.
        let had_work = queued(previous) >= 1.0;
        if slack == 0.0 && (target.is_none() || had_work) || surprise > 0.0 && had_work {
            let memory = match target {
                Some(_) if detector.is_stalled(traffic) => STALLED_MEMORY,
                // The first estimate is only a lower bound, and soon forgotten.
                Some(_) => {
                    let first = FIRST_MEMORY.max(traffic.timed.response_time);
                    memory(self.capacity, traffic).min(first + self.seconds_measured)
                }
                None => LEVEL_MEMORY,
            };
            self.capacity = (self.capacity + fade(elapsed, memory) * surprise).max(0.0);
            self.seconds_measured += elapsed;
        }
        self.probe(traffic, strain, slack);
        if let Some(target) = target {
            // After the first cut, a small backlog is worked off at a steady rate.
            let excess = queued(len) - target.queued;
            let is_first = self.seconds - elapsed <= FIRST_CUT;
            let limit = if is_first || self.is_gentle { GENTLE_WAIT * self.shown() } else { 0.0 };
            self.is_gentle = self.seconds > FIRST_CUT && excess <= limit;
        }
        self.throughput = self.capacity + later(traffic, strain);

        let allowance = self.allowance(traffic, strain, target, slack, enforced);
        let is_cutting = allowance.rate * strain.share()
            < DEEP_CUT * (self.best - later(traffic, strain)).max(self.capacity);
        self.seconds_cutting = if is_cutting { self.seconds_cutting + elapsed } else { 0.0 };
        allowance
    }

    /// Raises the estimate while the service has room to spare.
    fn probe(&mut self, traffic: &Traffic, strain: &Strain, slack: Share) {
        if slack == 0.0 {
            self.seconds_dry = 0.0;
            return;
        }
        // The effect of a step takes a response time to show.
        let elapsed = traffic.elapsed * (HORIZON / (2.0 * traffic.timed.response_time)).min(1.0);
        self.seconds_dry += elapsed;
        self.capacity = self.capacity.max(TRICKLE).max(FLOOR_SHARE * self.best);
        if self.capacity < GROWTH_LIMIT * traffic.demand()[3] * strain.share() {
            let growth = (FIRST_GROWTH + GROWTH_RISE * self.seconds_dry).min(FASTEST_GROWTH);
            self.capacity *= (growth * slack * elapsed).exp();
        }
    }

    fn allowance(
        &self,
        traffic: &Traffic,
        strain: &Strain,
        target: Option<Target>,
        slack: Share,
        enforced: bool,
    ) -> Allowance {
        let capacity = self.capacity;
        let in_all = self.throughput;
        let (correction, assured) = match (strain.aim, target) {
            (_, Some(Target { in_service, queued, horizon })) => {
                let (excess, shown) = (strain.backlog.len - in_service - queued, self.shown());
                let is_roomy =
                    strain.backlog.room.is_none_or(|room| 2.0 * strain.backlog.len < room);
                let most =
                    if self.is_gentle && is_roomy { GENTLE_CUT * capacity } else { f64::MAX };
                let cut = (excess / horizon).min(most);
                // Tiers that fit help to work it off only if it endangers P0.
                let bearable = BEARABLE_WAIT.max(BEARABLE_RESPONSES * traffic.timed.response_time);
                let danger = (excess - bearable * shown).max(0.0) / (ASSURED_HORIZONS * horizon);
                (-cut, FITTING_DEMAND * shown.max(slack * in_all) - danger)
            }
            (Aim::Limit, _) => {
                (LEVEL_GAIN * capacity * (1.0 - strain.pressure), LEVEL_ASSURED * slack * in_all)
            }
            _ => (0.0, FITTING_DEMAND * in_all),
        };
        // With no effect on the backlog, working it off would count everything as shed.
        let correction =
            if enforced || target.is_none() { correction } else { correction.max(0.0) };
        let is_certain = strain.backlog.counted || matches!(strain.aim, Aim::Limit);
        let least =
            if is_certain { 0.0 } else { TRICKLE.min(FLOOR_SHARE * self.best + LEAST_RATE) };
        let [rate, capacity, assured] =
            [(capacity + correction).max(least), capacity, assured].map(|it| it / strain.share());
        Allowance { rate, capacity, assured }
    }
}
