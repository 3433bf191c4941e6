//! All the connections that are followed, and when to stop trusting what is known of them.

use std::time::Duration;

use shedder_common::{
    MAX_SERVICES,
    maps::Nanos,
    rules::ServiceId,
    timing::{EventKind, PATIENCE_MILLIS, Sampling, TIMING_SLOTS, TimingEvent},
};

use super::{
    flow::{Flow, Service},
    pace::Pace,
};
use crate::engine::observation::Requests;

/// A request that has waited this long is forgotten, before the kernel may give its slot away.
const MAX_WAIT: Nanos = (PATIENCE_MILLIS as Nanos - 5_000) * 1_000_000;
/// The slots that one tick checks for such requests.
const SWEEP: usize = 512;

pub struct Conversations {
    flows: Vec<Flow>,
    services: Vec<Service>,
    pace: Pace,
    swept_to: usize,
    last_tick: Nanos,
    /// For each service: what followed an event from before this may have been missed.
    trusted_from: [Nanos; MAX_SERVICES],
}

impl Default for Conversations {
    fn default() -> Self {
        Self {
            flows: vec![Flow::default(); TIMING_SLOTS],
            services: vec![Service::default(); MAX_SERVICES],
            pace: Pace::default(),
            swept_to: 0,
            last_tick: 0,
            trusted_from: [0; _],
        }
    }
}

impl Conversations {
    /// Takes in one tick's events, in the ring's order. Returns the samplings to change.
    pub fn hear(&mut self, now: Duration, events: &[TimingEvent]) -> Vec<(ServiceId, Sampling)> {
        let now = now.as_nanos() as Nanos;
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.last_tick, now));
        self.services.iter_mut().for_each(|service| service.multiplexing.age(elapsed));
        events.iter().for_each(|event| self.hear_one(event));
        for flow in &mut self.flows[self.swept_to..][..SWEEP] {
            if flow.waiting_since().is_some_and(|since| since + MAX_WAIT < now) {
                flow.expire(now, &mut self.services[flow.service()]);
            }
        }
        self.swept_to = (self.swept_to + SWEEP) % TIMING_SLOTS;
        self.pace.adjust(now)
    }

    fn hear_one(&mut self, event: &TimingEvent) {
        let id = ServiceId::from_bits(event.service.into());
        self.pace.count(id, event);
        if event.kind == EventKind::JOINED {
            let service = &mut self.services[id.index()];
            if service.multiplexing.note_join(event.at) {
                let affected = self.flows.iter_mut().filter(|flow| flow.is_mptcp_to(id));
                affected.for_each(|flow| flow.forget(event.at, service));
            }
        } else if event.at >= self.trusted_from[id.index()] {
            let flow = &mut self.flows[usize::from(event.slot)];
            if !flow.is_continued_by(event) {
                flow.forget(event.at, &mut self.services[flow.service()]);
                *flow = Flow::new(event);
            }
            flow.hear(event, &mut self.services[id.index()]);
        }
    }

    /// Ends every open request, and ignores the events so far. It is for whenever an answer may have
    /// gone unseen: events were lost, or a timing program was detached.
    pub fn forget_all(&mut self, now: Duration) {
        self.forget(now, [true; _]);
    }

    /// Likewise, for the services whose slots are flagged.
    pub fn forget(&mut self, now: Duration, is_affected: [bool; MAX_SERVICES]) {
        let now = now.as_nanos() as Nanos;
        self.trusted_from =
            std::array::from_fn(|it| if is_affected[it] { now } else { self.trusted_from[it] });
        for flow in self.flows.iter_mut().filter(|flow| is_affected[flow.service()]) {
            flow.interrupt(now, &mut self.services[flow.service()]);
        }
    }

    pub fn has_news(&self, service: ServiceId) -> bool {
        !self.services[service.index()].events.is_empty()
    }

    /// Readies a slot for a service that is new to it. Call [`Self::forget`] first.
    pub fn reset_service(&mut self, service: ServiceId) {
        self.services[service.index()] = Service::default();
    }

    /// What has happened to a service's requests since this was last called.
    pub fn take(&mut self, service: ServiceId) -> Requests {
        let Service { events, multiplexing, .. } = &mut self.services[service.index()];
        Requests { events: std::mem::take(events), multiplexed_share: multiplexing.share() }
    }
}
