//! The observer's part in timing requests: from the kernel's ring to each service's observation.

use std::{os::fd::BorrowedFd, time::Duration};

use shedder_common::MAX_SERVICES;

use super::services::PerService;
use crate::{
    clock,
    config::Replica,
    daemon::plan::{Plan, Slot},
    datapath::TimingFeed,
    engine::{Known, Unknown, observation::Requests},
    observe::Conversations,
};

pub struct RequestTimer {
    /// `None` if the programs did not load.
    feed: Option<TimingFeed>,
    attached: Known<()>,
    conversations: Conversations,
    services: PerService<()>,
}

impl RequestTimer {
    pub fn new(feed: Option<TimingFeed>) -> Self {
        let (conversations, services) = Default::default();
        Self { feed, attached: Err(Unknown::Pending), conversations, services }
    }

    pub fn configure(&mut self, plan: &Plan) {
        // Replicas come and go all the time, which must not disturb the others.
        let mut is_affected = [true; MAX_SERVICES];
        for (slot, ()) in &self.services.0 {
            is_affected[slot.id.index()] =
                !plan.slots.iter().any(|it| it.is(slot) && it.service == slot.service);
        }
        self.conversations.forget(clock::now(), is_affected);
        self.services.configure(plan, |slot| self.conversations.reset_service(slot.id));
    }

    /// Programs have been attached or detached.
    pub fn set_attached(&mut self, attached: Known<()>) {
        self.conversations.forget_all(clock::now());
        self.attached = attached;
    }

    /// Takes in all that happened up to `now`.
    pub fn catch_up(&mut self, now: Duration) {
        let Some(feed) = &mut self.feed else { return };
        let drained = feed.drain(now);
        if drained.has_gaps {
            log::debug!("timing events were lost, so the open requests are forgotten");
            self.conversations.forget_all(clock::now());
        }
        let has_replicas =
            || self.services.0.iter().any(|(slot, ())| slot.service.replica.is_some());
        let events = if self.attached.is_ok() || has_replicas() { drained.events } else { &[] };
        for (service, sampling) in self.conversations.hear(now, events) {
            if let Err(error) = feed.set_sampling(service, sampling) {
                log::error!("cannot set how many requests are timed: {error:#}");
            }
        }
    }

    pub fn bell(&self) -> Option<BorrowedFd<'_>> {
        self.feed.as_ref().map(TimingFeed::bell)
    }

    pub fn has_alarm(&self, slot: &Slot) -> bool {
        self.conversations.has_alarm(slot.id)
    }

    pub fn take(&mut self, slot: &Slot) -> Known<Requests> {
        if let (Some(gap), Some(feed)) = (self.conversations.adjust_alarm(slot.id), &mut self.feed)
            && let Err(error) = feed.set_alarm(slot.id, gap)
        {
            log::error!("cannot set the alarm for a spike: {error:#}");
        }
        let requests = self.conversations.take(slot.id);
        for event in &requests.events {
            log::trace!("service {}: {event:?}", slot.service.name);
        }
        // The open requests are ended before a fault is told.
        let of_replica =
            |replica: &Replica| replica.untimed.clone().map_or(Ok(()), |why| Err(why.into()));
        match slot.service.replica.as_ref().map_or_else(|| self.attached.clone(), of_replica) {
            Err(why) if requests.events.is_empty() => Err(why),
            _ => Ok(requests),
        }
    }
}
