//! The requests of one connection.

use shedder_common::{connection::Event, maps::Nanos, protocol::Marks};

use super::{
    alarm::Alarm,
    coverage::Coverage,
    guess::{Guess, Habits, Lore},
    request::{News, Request},
};

/// A request that has waited this long is forgotten, before the kernel may give its slot away.
const MAX_WAIT: Nanos = 25_000_000_000;

/// What a service's connections have in common.
#[derive(Clone, Default)]
pub struct Service {
    pub news: News,
    pub coverage: Coverage,
    pub alarm: Alarm,
    lore: Lore,
    /// Its answers end with trailers, as gRPC's do.
    has_trailers: bool,
}

pub struct Flow {
    connection: u32,
    service: u8,
    /// For MPTCP, when its first request was, if that was seen.
    multipath: Option<Option<Nanos>>,
    /// By rising number.
    requests: Vec<Request>,
    guess: Option<Guess>,
}

/// What is kept of a connection between its requests. The kernel does not tell when one closes, so this is small.
#[derive(Clone, Copy)]
pub struct Dormant {
    connection: u32,
    service: u8,
    habits: Habits,
}

impl Flow {
    /// The connection that an event is from, before that event. `dormant` was the last in its slot.
    pub fn new(
        &Event { connection, service, marks, at, .. }: &Event,
        dormant: Option<Dormant>,
    ) -> Self {
        let own = dormant.filter(|it| (it.connection, it.service) == (connection, service));
        let guess = own.map(|it| Guess::resume(it.habits));
        let multipath = marks.has(Marks::MPTCP).then_some(marks.has(Marks::FIRST).then_some(at));
        Self { connection, service, multipath, requests: Vec::new(), guess }
    }

    pub fn is_continued_by(&self, event: &Event) -> bool {
        (self.connection, self.service) == (event.connection, event.service)
    }

    pub fn service(&self) -> usize {
        self.service.into()
    }

    pub fn is_multipath(&self) -> bool {
        self.multipath.is_some()
    }

    /// Whether it knows nothing that its next event will not say.
    pub fn is_blank(&self) -> bool {
        self.requests.is_empty() && self.guess.is_none() && self.multipath.is_none()
    }

    /// All that it knows, if that is little enough.
    pub fn dormant(&self, now: Nanos) -> Option<Dormant> {
        let Self { connection, service, .. } = *self;
        let habits = self.guess.as_ref()?.at_rest(now)?;
        (self.requests.is_empty() && self.multipath.is_none()).then_some(Dormant {
            connection,
            service,
            habits,
        })
    }

    /// Ends its requests, since some of their events may never come.
    pub fn forget(&mut self, at: Nanos, service: &mut Service) {
        self.guess.iter_mut().for_each(Guess::interrupt);
        self.tell_all(at, Marks::DROPPED, service);
    }

    pub fn expire(&mut self, now: Nanos, service: &mut Service) {
        let is_old = |since: Nanos| since + MAX_WAIT < now;
        self.guess.iter_mut().for_each(|guess| guess.expire(is_old, &mut service.lore));
        self.requests
            .retain_mut(|it| !is_old(it.since) || it.hear(now, Marks::DROPPED, &mut service.news));
        self.requests.shrink_to_fit();
    }

    pub fn check_pause(&mut self, now: Nanos, service: &mut Service) {
        self.requests.iter_mut().for_each(|request| request.check_pause(now, &mut service.news));
    }

    fn tell_all(&mut self, at: Nanos, marks: Marks, service: &mut Service) {
        self.requests.retain_mut(|request| request.hear(at, marks, &mut service.news));
    }

    pub fn hear(&mut self, event: &Event, service: &mut Service) {
        let Service { lore, coverage, .. } = service;
        if event.marks.has(Marks::GUESSED) {
            self.guess.get_or_insert_with(|| Guess::new(event.port));
        } else if event.marks.has(Marks::BEGUN) {
            self.guess = None;
        }
        let marks = self.guess.as_mut().map_or(event.marks, |it| it.hear(event, lore, coverage));
        let has_one_path = |first: Option<Nanos>| first.is_some_and(|it| coverage.has_one_path(it));
        let weight =
            if event.marks.has(Marks::BEGUN) { f32::from(event.shift).exp2() } else { 0.0 };
        if marks.has(Marks::UNTIMED) || !self.multipath.is_none_or(has_one_path) {
            coverage.count_untimed(weight);
            return self.tell_all(event.at, Marks::DROPPED, service);
        }
        coverage.count_timed(weight, marks.has(Marks::MULTIPLEXED));
        self.hear_marks(&Event { marks, ..*event }, service);
    }

    fn hear_marks(&mut self, event: &Event, service: &mut Service) {
        let (Event { at, mut marks, .. }, number) = (*event, event.marks.request());
        if number == 0 {
            if marks.has(Marks::BEGUN) {
                self.tell_all(at, Marks::DROPPED, service);
                self.requests.push(Request::begin(event));
            }
            return self.tell_all(at, marks, service);
        }
        let index = match self.requests.binary_search_by_key(&number, |it| it.number) {
            Ok(index) => index,
            Err(index) if marks.has(Marks::BEGUN) => {
                self.requests.insert(index, Request::begin(event));
                index
            }
            Err(_) => return,
        };
        let request = &mut self.requests[index];
        if [Marks::MULTIPLEXED, Marks::ANSWERING, Marks::COMPLETED].iter().all(|it| marks.has(*it))
        {
            // Headers end the stream. In gRPC, those that come alone hold an error.
            service.has_trailers |= request.is_answered;
            let is_error = service.has_trailers && request.has_body && !request.is_answered;
            marks |= Marks::FAILED.when(is_error);
        }
        if !request.hear(at, marks, &mut service.news) {
            self.requests.remove(index);
        }
    }
}
