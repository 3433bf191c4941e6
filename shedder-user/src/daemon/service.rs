//! One service on the control thread: counters and signals in, a gate out.

use std::{
    collections::VecDeque,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use shedder_common::{
    Tier,
    classify::Marking,
    counters::{ServiceCounters, zip_words},
    gate::{LEASE, Meter},
    maps,
    rules::ServiceId,
};

use super::{evict::Closed, shed_sources::ShedSources, survey::Finding};
use crate::{
    clock::{self, Deadline},
    config::Service,
    control::{Controller, Decision, Reading, Sample, Traffic, eviction},
    datapath::Dials,
    signals::{Host, NOT_YET, Sensor},
    status::{self, Event},
};

const RENEW_AFTER: Duration = Duration::from_nanos(LEASE / 4);
const EVENTS_KEPT: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Override {
    pub keep: Tier,
    pub until: Deadline,
}

/// What is in force.
#[derive(Clone, Copy, PartialEq)]
pub struct Stance {
    pub keep: Tier,
    pub shedding: bool,
    meter: Meter,
}

impl Stance {
    fn fixed(keep: Tier) -> Self {
        Self { keep, shedding: keep < Tier::P3, meter: Meter::default() }
    }
}

pub struct ServiceState {
    pub id: ServiceId,
    pub config: Service,
    pub sensor: Sensor,
    pub overridden: Option<Override>,
    pub readings: Vec<Reading>,
    pub decision: Decision,
    pub stance: Stance,
    pub since: SystemTime,
    pub events: VecDeque<Event>,
    pub shed_sources: ShedSources,
    pub closed: Closed,
    /// Since when it has been shedding and still over a limit.
    pub unrelieved_since: Option<Duration>,
    /// When a trusted source was last seen with a mark, and without one.
    pub marked_at: Option<Duration>,
    pub unmarked_at: Option<Duration>,
    traffic: Traffic,
    controller: Controller,
    eviction: eviction::Eviction,
    counted: (Duration, ServiceCounters),
    written_at: Duration,
}

impl ServiceState {
    pub fn new(
        now: Duration,
        id: ServiceId,
        config: Service,
        counters: ServiceCounters,
        overridden: Option<Override>,
    ) -> Self {
        Self {
            id,
            readings: vec![Reading::level(Err(NOT_YET.into())); config.signals.len()],
            config,
            sensor: Sensor::default(),
            overridden,
            decision: Decision::default(),
            stance: Stance::fixed(Tier::P3),
            since: SystemTime::now(),
            events: VecDeque::new(),
            shed_sources: ShedSources::default(),
            closed: Closed::default(),
            unrelieved_since: None,
            marked_at: None,
            unmarked_at: None,
            traffic: Traffic::default(),
            controller: Controller::new(clock::coarse_step()),
            eviction: eviction::Eviction::default(),
            counted: (now, counters),
            written_at: Duration::ZERO,
        }
    }

    pub fn reconfigure(&mut self, config: &Service) {
        let position = |kind| config.signals.iter().position(|signal| signal.kind == kind);
        let mut readings = vec![Reading::level(Err(NOT_YET.into())); config.signals.len()];
        for (signal, reading) in self.config.signals.iter().zip(self.readings.drain(..)) {
            if let Some(at) = position(signal.kind.clone()) {
                readings[at] = reading;
            }
        }
        self.decision.deciding =
            self.decision.deciding.and_then(|at| position(self.config.signals[at].kind.clone()));
        if config.evict != self.config.evict {
            (self.eviction, self.closed.candidates) = Default::default();
        }
        (self.config, self.readings) = (config.clone(), readings);
    }

    pub fn take_sample(&mut self, sample: &maps::Sample) {
        if sample.refused == 0 {
            self.sensor.saw_handshake(sample);
        } else {
            self.shed_sources.saw(sample.tuple.source.into());
        }
    }

    pub fn take_finding(&mut self, now: Duration, finding: Finding) {
        match finding {
            Finding::Site(site) => self.sensor.relocate(site),
            Finding::Census(census) => self.sensor.take_census(now, census),
            Finding::Closed(closed) => self.closed = closed,
        }
    }

    /// Returns the connections to close, if any.
    pub fn tick(
        &mut self,
        now: Duration,
        dials: &mut Dials,
        host: &mut Host,
        paused: bool,
    ) -> Result<Option<eviction::Order>> {
        let counters = dials.counters(self.id)?;
        let (then, earlier) = std::mem::replace(&mut self.counted, (now, counters));
        let growth = zip_words(counters, &earlier, u64::saturating_sub);
        self.traffic.observe(now.saturating_sub(then), &growth, self.sensor.is_overflowing());
        self.shed_sources.apportion(self.traffic.refused);
        self.marked_at =
            (growth.markings[Marking::Trusted as usize] > 0).then_some(now).or(self.marked_at);
        self.unmarked_at =
            (growth.markings[Marking::Missing as usize] > 0).then_some(now).or(self.unmarked_at);

        let readings = self.sensor.read(now, &self.config, &self.traffic, host);
        self.log_health(&readings);
        self.readings = readings;
        self.overridden = self.overridden.filter(|overridden| now < overridden.until.at);
        let enforced = !(paused || self.config.dry_run || self.overridden.is_some());
        let sample = Sample {
            traffic: &self.traffic,
            readings: &self.readings,
            enforced,
            eviction: self.eviction.terms(now),
        };
        self.decision = self.controller.step(now, &self.config, &sample);
        self.enforce(now, dials, paused)?;

        let is_unrelieved = self.decision.strained && self.stance.shedding && !self.config.dry_run;
        self.unrelieved_since = is_unrelieved.then(|| self.unrelieved_since.unwrap_or(now));
        // An override promises that the tiers it keeps are served.
        let kept = self.overridden.map_or(Tier::P0, |overridden| overridden.keep);
        let candidates = Tier::ALL
            .map(|tier| if tier > kept { self.closed.candidates[tier.index()] } else { 0 });
        Ok(self.eviction.step(
            now,
            self.decision.strained && !paused,
            self.traffic.refused > 0,
            candidates,
        ))
    }

    /// Writes the gate if it has changed or its lease is running down.
    pub fn enforce(&mut self, now: Duration, dials: &mut Dials, paused: bool) -> Result<()> {
        let Decision { keep, shedding, meter, .. } = self.decision;
        let stance = match self.overridden {
            _ if paused => Stance::fixed(Tier::P3),
            Some(overridden) if now < overridden.until.at => Stance::fixed(overridden.keep),
            _ => Stance { keep, shedding, meter },
        };
        let earlier = self.stance;
        if stance != earlier
            || stance != Stance::fixed(Tier::P3) && now >= self.written_at + RENEW_AFTER
        {
            dials.set_gate(self.id, stance.keep, stance.meter)?;
            (self.stance, self.written_at) = (stance, now);
        }
        if (stance.keep, stance.shedding) != (earlier.keep, earlier.shedding) {
            self.record_change(paused);
        }
        Ok(())
    }

    fn record_change(&mut self, paused: bool) {
        let reading = self.decision.deciding.and_then(|at| {
            let (signal, value) =
                (&self.config.signals[at], self.readings[at].value.as_ref().ok()?);
            let unit = signal.kind.unit();
            Some(format!(
                "{} is {}, limit {}",
                signal.kind,
                unit.show(*value),
                unit.show(signal.limit)
            ))
        });
        let reading = reading.unwrap_or_else(|| "no signal is known".into());
        let why = match (self.overridden, self.decision.rate) {
            _ if paused => format!("paused; {reading}"),
            (Some(_), _) => format!("override; {reading}"),
            (None, Some(rate)) if self.stance.shedding => {
                format!("{reading}; admitting {:.0}/s", rate.0)
            }
            (None, _) => reading,
        };
        let state =
            status::describe(self.stance.shedding, self.config.dry_run, self.stance.keep as u8);
        log::info!("service {}: {state}: {why}", self.config.name);
        self.since = SystemTime::now();
        if self.events.len() == EVENTS_KEPT {
            self.events.pop_front();
        }
        self.events.push_back(Event {
            at: status::timestamp(self.since),
            message: format!("{state}: {why}"),
        });
    }

    fn log_health(&self, readings: &[Reading]) {
        let name = &self.config.name;
        let fault =
            |reading: &Reading| reading.value.as_ref().err().filter(|why| *why != NOT_YET).cloned();
        for ((signal, before), now) in self.config.signals.iter().zip(&self.readings).zip(readings)
        {
            match (fault(before), fault(now)) {
                (None, Some(why)) => {
                    log::warn!("service {name}: signal {} is unknown: {why}", signal.kind)
                }
                (Some(_), None) => {
                    log::info!("service {name}: signal {} can be read now", signal.kind)
                }
                _ => {}
            }
        }
        let is_blind =
            |readings: &[Reading]| readings.iter().all(|reading| fault(reading).is_some());
        if is_blind(readings) && !is_blind(&self.readings) {
            log::warn!("service {name}: every signal is unknown, so everything is admitted");
        }
    }
}
