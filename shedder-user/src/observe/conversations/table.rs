//! All the connections that are followed, and when to stop trusting what is known of them.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use shedder_common::{
    MAX_SERVICES,
    connection::{CONNECTION_SLOTS, Event, Sampling},
    maps::Nanos,
    protocol::Marks,
    rules::ServiceId,
};

use super::{
    flow::{Dormant, Flow, Service},
    pace::Pace,
    request::CLIENT_TIME,
};
use crate::engine::observation::Requests;

/// All slots are checked for requests that are too old within this long.
const SWEEP: Nanos = 2_500_000_000;

pub struct Conversations {
    /// Both are by slot. The second is empty until it is needed.
    flows: BTreeMap<u32, Flow>,
    dormant: Vec<Option<Dormant>>,
    services: Vec<Service>,
    pace: Pace,
    /// When transactions were paused, and their slots.
    pauses: VecDeque<(Nanos, u32)>,
    swept_to: u32,
    last_tick: Nanos,
    /// For each service: what followed an event from before this may have been missed.
    trusted_from: [Nanos; MAX_SERVICES],
}

impl Default for Conversations {
    fn default() -> Self {
        Self {
            flows: BTreeMap::new(),
            dormant: Vec::new(),
            services: vec![Service::default(); MAX_SERVICES],
            pace: Pace::default(),
            pauses: VecDeque::new(),
            swept_to: 0,
            last_tick: 0,
            trusted_from: [0; _],
        }
    }
}

impl Conversations {
    /// Takes in one tick's events, in the ring's order. Returns the samplings to change.
    pub fn hear(&mut self, now: Duration, events: &[Event]) -> Vec<(ServiceId, Sampling)> {
        let now = now.as_nanos() as Nanos;
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.last_tick, now));
        self.services.iter_mut().for_each(|service| service.coverage.age(elapsed));
        events.iter().for_each(|event| self.hear_one(event));
        while let Some((_, slot)) = self.pauses.pop_front_if(|(at, _)| *at + CLIENT_TIME <= now) {
            if let Some(flow) = self.flows.get_mut(&slot) {
                flow.check_pause(now, &mut self.services[flow.service()]);
            }
        }
        let expires = |slot: &u32, flow: &mut Flow| {
            flow.expire(now, &mut self.services[flow.service()]);
            let Some(dormant) = flow.dormant(now) else { return flow.is_blank() };
            self.dormant.resize(CONNECTION_SLOTS, None);
            self.dormant[*slot as usize] = Some(dormant);
            true
        };
        let end = self.swept_to + (CONNECTION_SLOTS as u64 * elapsed.min(SWEEP) / SWEEP) as u32;
        self.flows.extract_if(self.swept_to..end, expires).for_each(drop);
        self.swept_to = if end < CONNECTION_SLOTS as u32 { end } else { 0 };
        self.pace.adjust(now)
    }

    fn hear_one(&mut self, event: &Event) {
        let id = ServiceId::from_bits(event.service.into());
        self.pace.count(id, event);
        self.services[id.index()].alarm.hear(event);
        if event.marks.has(Marks::JOINED) {
            let service = &mut self.services[id.index()];
            if service.coverage.note_join(event.at) {
                let affected =
                    |flow: &&mut Flow| flow.is_multipath() && flow.service() == id.index();
                self.flows
                    .values_mut()
                    .filter(affected)
                    .for_each(|it| it.forget(event.at, service));
            }
        } else if event.at >= self.trusted_from[id.index()] {
            let wake = || {
                Flow::new(event, self.dormant.get_mut(event.slot as usize).and_then(Option::take))
            };
            let flow = self.flows.entry(event.slot).or_insert_with(wake);
            if !flow.is_continued_by(event) {
                flow.forget(event.at, &mut self.services[flow.service()]);
                *flow = Flow::new(event, None);
            }
            flow.hear(event, &mut self.services[id.index()]);
            if event.marks.has(Marks::PAUSED) {
                self.pauses.push_back((event.at, event.slot));
            }
        }
    }

    /// Ends every open request, and ignores the events so far. It is for whenever an answer may have
    /// gone unseen: events were lost, or a program was detached.
    pub fn forget_all(&mut self, now: Duration) {
        self.forget(now, [true; _]);
    }

    /// Likewise, for the services whose slots are flagged.
    pub fn forget(&mut self, now: Duration, is_affected: [bool; MAX_SERVICES]) {
        let now = now.as_nanos() as Nanos;
        self.trusted_from =
            std::array::from_fn(|it| if is_affected[it] { now } else { self.trusted_from[it] });
        for flow in self.flows.values_mut().filter(|flow| is_affected[flow.service()]) {
            flow.forget(now, &mut self.services[flow.service()]);
        }
    }

    #[cfg(test)]
    pub(super) fn awake(&self) -> usize {
        self.flows.len()
    }

    pub fn has_alarm(&self, service: ServiceId) -> bool {
        self.services[service.index()].alarm.has_rung
    }

    /// The gap to give the kernel's alarm, if that has changed.
    pub fn adjust_alarm(&mut self, service: ServiceId) -> Option<Nanos> {
        self.services[service.index()].alarm.adjust(self.last_tick)
    }

    /// Readies a slot for a service that is new to it. Call [`Self::forget`] first.
    pub fn reset_service(&mut self, service: ServiceId) {
        self.services[service.index()] = Service::default();
    }

    /// What has happened to a service's requests since this was last called.
    pub fn take(&mut self, service: ServiceId) -> Requests {
        let Service { news, coverage, alarm, .. } = &mut self.services[service.index()];
        Requests {
            is_alarming: std::mem::take(&mut alarm.has_rung),
            events: std::mem::take(&mut news.events),
            untimed: std::mem::take(&mut coverage.all_untimed),
            untimed_share: coverage.untimed_share(),
            are_streams: coverage.has_mostly_streams(),
            answers_in_parts: coverage.answers_in_parts(self.last_tick),
        }
    }
}
