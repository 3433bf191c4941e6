//! The engine for one replica of one service: the measurements, the law and eviction put together.

use std::{sync::Arc, time::Duration};

use shedder_common::{Tier, gate::LEASE};

use super::{
    Authority, Capacity, Cause, Episode, Event, Gate, Known, Observation, Output, Rule, Summary,
    Unknown, calm,
    episode::{Episodes, Shedding, Totals, Turn},
    eviction::Eviction,
    gauge::Gauge,
    law::{Decision, Law, Situation},
    memory::{Learnt, Lease, Memory},
    reading::Reading,
    signals::Signals,
    totals,
    tuning::TREND_WINDOW,
    warning_tracker::WarningTracker,
};
use crate::config::{Rate, Service};

/// A closed gate must outlast a few late ticks, and leave most of its lease for a pinned restart.
const RENEWALS_PER_LEASE: f64 = 10.0;

/// The operator's word on the keep-tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Override {
    pub keep: Tier,
    pub until: Duration,
}

/// What is in force.
#[derive(Clone, Copy, PartialEq)]
struct Stance {
    gate: Gate,
    shedding: bool,
}

impl Stance {
    fn keeping(keep: Tier) -> Self {
        Self { gate: Gate::keeping(keep), shedding: keep < Tier::P3 }
    }
}

pub struct Engine {
    service: Arc<Service>,
    clock_step: Duration,
    signals: Signals,
    law: Law,
    eviction: Eviction,
    paused: bool,
    overridden: Option<Override>,
    decision: Decision,
    /// The last daemon's gate, until the law has decided for itself.
    carried: Option<Lease>,
    stance: Stance,
    leased_at: Duration,
    /// When the ceiling last refused, which it does while the law is not engaged.
    capped_at: Option<Duration>,
    /// When something was last afoot, and whether that was long ago.
    astir_at: Option<Duration>,
    is_calm: bool,
    warnings: WarningTracker,
    episodes: Episodes,
    gauge: Gauge,
}

impl Engine {
    /// `clock_step` is the resolution of the clock that the token bucket runs on.
    pub fn new(service: Arc<Service>, clock_step: Duration) -> Self {
        Self {
            signals: Signals::new(&service),
            law: Law::new(service.law, clock_step),
            service,
            clock_step,
            eviction: Eviction::default(),
            paused: false,
            overridden: None,
            decision: Decision::default(),
            carried: None,
            stance: Stance::keeping(Tier::P3),
            leased_at: Duration::ZERO,
            capped_at: None,
            astir_at: None,
            is_calm: false,
            warnings: WarningTracker::default(),
            episodes: Episodes::default(),
            gauge: Gauge::default(),
        }
    }

    pub fn service(&self) -> &Arc<Service> {
        &self.service
    }

    /// Takes on new settings. What was learnt about the signals and the law that stay is kept.
    pub fn reconfigure(&mut self, service: Arc<Service>) {
        // Nothing is refused on the strength of what a dry run estimated.
        if service.law != self.service.law || self.service.dry_run && !service.dry_run {
            self.law = Law::new(service.law, self.clock_step);
        }
        if service.evict != self.service.evict {
            self.eviction = Eviction::default();
        }
        self.signals.reconfigure(&service);
        self.service = service;
    }

    /// What a successor may carry on from. A gate is in it only if the law closed it.
    pub fn memory(&self, now: Duration) -> Memory {
        let of_law = self.carried.map_or(self.decision.gate, |carried| carried.gate);
        let is_in_force = self.stance.gate == of_law
            && (self.carried.is_some() || self.decision.is_engaged())
            && self.authority(now) == Authority::Law
            && !self.service.dry_run;
        let gate = if is_in_force { of_law } else { Gate::OPEN };
        let mut learnt = Learnt::default();
        self.signals.requests.remember(&mut learnt);
        learnt.usual_rate = self.signals.demand.usual();
        if !self.service.dry_run {
            self.law.remember(&mut learnt);
        }
        Memory::new(now, Lease { gate, since: self.leased_at }, learnt)
    }

    /// Carries on from a predecessor, before the first step. The kernel must have [`Memory::lease`]
    /// already: it is not written again, so that it lapses when it would have.
    pub fn resume(&mut self, now: Duration, memory: &Memory) {
        self.carried = memory.lease(now);
        if let Some(learnt) = memory.learnt(now) {
            self.signals.requests.resume(&learnt);
            self.signals.demand.resume(learnt.usual_rate, learnt.times.map(|[count, ..]| count));
            self.law.resume(&learnt);
            self.law.measured().inspect(|capacity| self.gauge.recall(now, *capacity));
        }
        if let Some(Lease { gate, since }) = self.carried {
            (self.stance, self.leased_at) = (Stance { gate, shedding: true }, since);
        }
    }

    /// Takes on a capacity from long ago. It is only reported: nothing is refused by it.
    pub fn recall(&mut self, now: Duration, capacity: Capacity) {
        self.gauge.recall(now, capacity);
    }

    pub fn capacity(&self, now: Duration) -> Option<Capacity> {
        self.gauge.capacity(now)
    }

    /// The one that has not ended yet.
    pub fn episode(&self) -> Option<&Episode> {
        self.episodes.open()
    }

    pub fn is_shedding(&self) -> bool {
        self.stance.shedding
    }

    /// A decision to admit counts only once every signal has had its say.
    fn law_has_decided(&self) -> bool {
        let is_pending = |reading: &Reading| reading.value == Err(Unknown::Pending);
        self.decision.pressure.is_some()
            && !self.decision.is_provisional
            && (self.decision.is_engaged() || !self.signals.readings().iter().any(is_pending))
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
    }

    pub fn set_override(&mut self, overridden: Option<Override>) {
        self.overridden = overridden;
    }

    /// Takes the value of an `app` signal, or why it has none.
    pub fn report(&mut self, name: &str, value: Known<f64>, expires: Duration) {
        self.is_calm &= !calm::is_telling(&self.service, name, &value);
        self.signals.report(name, value, expires);
    }

    pub fn is_calm(&self) -> bool {
        self.is_calm && !self.stance.shedding
    }

    pub fn step(&mut self, now: Duration, observation: &Observation) -> Output {
        let health = self.signals.observe(now, observation, self.decision.rate.is_some());
        let authority = self.authority(now);
        let situation = Situation {
            service: &self.service,
            signals: &self.signals,
            is_in_charge: authority == Authority::Law,
            eviction: self.eviction.terms(now),
        };
        let is_enforced = situation.is_enforced();
        let was_under_ceiling = !self.decision.is_engaged()
            && self.stance.gate == self.decision.gate
            && self.stance.gate != Gate::OPEN;
        self.decision = self.law.decide(now, &situation);
        if self.decision.wants_baseline {
            self.signals.requests.rebase();
        }
        if was_under_ceiling && self.signals.demand.refused > 0 {
            self.capped_at = Some(now);
        }
        if calm::is_astir(&self.service, (observation, &self.signals), &self.decision) {
            self.astir_at = Some(now);
        }
        let calm_for = now.saturating_sub(*self.astir_at.get_or_insert(now));
        let was_calm = std::mem::replace(&mut self.is_calm, calm_for.as_secs_f64() > TREND_WINDOW);
        let mut output = self.enforce(now);
        output.events.splice(0..0, health);
        output.events.extend(self.record(now, observation));
        // A calm tick averages away how steeply a spike began.
        output.hurry = self.decision.is_alert || was_calm && !self.is_calm;
        output.probes = self.signals.probes(now);

        let is_refusing = self.stance.shedding && !self.service.dry_run;
        let news = self.warnings.step(
            now,
            &self.service,
            &self.signals,
            &self.decision,
            (is_enforced, is_refusing),
        );
        output.events.extend(news.into_iter().map(Event::Warning));
        if let Some(evictable) = observation.evictable {
            self.eviction.take_count(evictable);
        }
        // An override promises that the tiers it keeps are served.
        let kept = self.overridden.filter(|it| now < it.until).map_or(Tier::P0, |it| it.keep);
        let is_strained = self.decision.is_strained
            && !self.decision.is_draining
            && !self.paused
            && !self.signals.requests.backlog.is_stalled();
        output.evictions =
            self.eviction.step(now, is_strained, self.signals.demand.refused > 0, kept);
        output
    }

    fn record(&mut self, now: Duration, observation: &Observation) -> Option<Event> {
        self.gauge.step(now, &self.signals, &self.decision);
        let work_of_each = self.signals.requests.effort.of([self.signals.demand.mean_cost(), 0.0]);
        let shedding = self.stance.shedding.then(|| Shedding {
            keep: self.stance.gate.keep,
            dry_run: self.service.dry_run,
            doubt: self.decision.doubt,
            cause: self.cause(now),
            capacity: self.gauge.delivering.map(|work| Rate(work / work_of_each)),
        });
        let requests = &self.signals.requests;
        let tallies = totals::so_far(observation, requests, &self.service);
        let totals = Totals { at: now, tallies, responses: requests.responses };
        self.episodes.step(totals, shedding).map(|turn| match turn {
            Turn::Began(episode) => Event::Began(episode),
            Turn::Ended(episode) => Event::Ended(episode),
        })
    }

    /// Puts a pause or an override into effect, or renews its lease, without a new observation.
    pub fn enforce(&mut self, now: Duration) -> Output {
        let is_wanted = self.authority(now) == Authority::Law && !self.law_has_decided();
        self.carried = self.carried.filter(|carried| is_wanted && carried.holds(now));
        if self.carried.is_some() {
            return Output::default();
        }
        let is_capped =
            self.capped_at.is_some_and(|at| now.saturating_sub(at).as_secs_f64() < TREND_WINDOW);
        let stance = match (self.authority(now), self.overridden) {
            (Authority::Pause, _) => Stance::keeping(Tier::P3),
            (Authority::Override, Some(overridden)) => Stance::keeping(overridden.keep),
            // A decision with no observation behind it must lapse like a dead daemon's.
            _ if !self.signals.are_fresh(now) => Stance::keeping(Tier::P3),
            _ => Stance { gate: self.decision.gate, shedding: self.decision.shedding || is_capped },
        };
        let earlier = std::mem::replace(&mut self.stance, stance);
        let renew_at = self.leased_at + Duration::from_nanos(LEASE).div_f64(RENEWALS_PER_LEASE);
        let mut output = Output { is_calm: self.is_calm(), ..Output::default() };
        if stance.gate != earlier.gate || stance.gate != Gate::OPEN && now >= renew_at {
            (output.gate, self.leased_at) = (Some(stance.gate), now);
        }
        if (stance.gate.keep, stance.shedding) != (earlier.gate.keep, earlier.shedding) {
            output.events.push(Event::Changed {
                shedding: stance.shedding,
                dry_run: self.service.dry_run,
                keep: stance.gate.keep,
                cause: self.cause(now),
            });
        }
        output
    }

    fn authority(&self, now: Duration) -> Authority {
        match self.overridden {
            _ if self.paused => Authority::Pause,
            Some(overridden) if now < overridden.until => Authority::Override,
            _ => Authority::Law,
        }
    }

    fn cause(&self, now: Duration) -> Cause {
        let is_deciding =
            |reading: &&Reading| Some(&reading.signal.kind) == self.decision.deciding.as_ref();
        let deciding = self.signals.readings().iter().find(is_deciding);
        let authority = self.authority(now);
        Cause {
            authority,
            rule: self
                .decision
                .rule
                .or(self.capped_at.map(|_| Rule::Ceiling))
                .filter(|_| authority == Authority::Law && self.stance.shedding),
            signal: deciding.and_then(|it| Some((it.signal.clone(), it.value.clone().ok()?))),
            usual_time: self.signals.requests.response_time(),
            admitting: self
                .decision
                .rate
                .filter(|_| authority == Authority::Law && self.stance.shedding),
        }
    }

    pub fn summary(&self, now: Duration) -> Summary {
        let readings = self.signals.readings().iter();
        Summary {
            keep: self.stance.gate.keep,
            shedding: self.stance.shedding,
            cause: self.cause(now),
            pressure: self.decision.pressure,
            rate: self.decision.rate,
            capacity: self.decision.capacity,
            headroom: self
                .gauge
                .headroom(now, self.stance.shedding && self.authority(now) == Authority::Law),
            load: self.gauge.load,
            tallies: self.episodes.last.unwrap_or_default().tallies,
            responses: self.signals.requests.responses,
            untimed_requests: self.signals.requests.untimed as u64,
            p0_overload: self.decision.p0_overload,
            signals: readings.map(|it| (it.signal.clone(), it.value.clone())).collect(),
            warnings: [self.signals.warnings(), self.warnings.warnings().to_vec()].concat(),
            blind: self.signals.blindness(&self.service),
        }
    }
}
