//! One request's way from its first byte to its answer's last, and what the engine hears of that.

use std::time::Duration;

use shedder_common::{Tier, connection::Event, maps::Nanos, protocol::Marks};

use crate::engine::request::{RequestEvent, RequestKind};

/// Once its client has taken this long between its statements, a transaction is no wait for the server.
pub const CLIENT_TIME: Nanos = 100_000_000;

/// What the engine of one service has yet to hear.
#[derive(Clone, Default)]
pub struct News {
    pub events: Vec<RequestEvent>,
    last_id: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// The engine does not know of it yet.
    Sending,
    Waiting,
    /// Between the statements of a transaction.
    Paused,
    Streaming,
}

#[derive(Clone, Copy)]
pub struct Request {
    /// On its connection.
    pub number: u32,
    id: u64,
    stage: Stage,
    /// When its last piece came, or it was paused.
    pub since: Nanos,
    client_time: Nanos,
    asked: RequestKind,
    /// More came after its beginning.
    pub has_body: bool,
    pub is_answered: bool,
    gave_up: bool,
}

impl Request {
    pub fn begin(event: &Event) -> Self {
        let asked = RequestKind::Asked {
            tier: Tier::from_bits(event.tier.into()),
            port: event.port,
            weight: f32::from(event.shift).exp2(),
            first: event.marks.has(Marks::FIRST),
            observed: event.marks.has(Marks::OBSERVED),
        };
        Self {
            number: event.marks.request(),
            id: 0,
            stage: Stage::Sending,
            since: event.at,
            client_time: 0,
            asked,
            has_body: !event.marks.has(Marks::ASKED),
            is_answered: false,
            gave_up: false,
        }
    }

    fn tell(&self, at: Nanos, kind: RequestKind, news: &mut News) {
        if self.stage != Stage::Sending {
            // Two CPUs may stamp their events in one order and queue them in the other.
            let at = Duration::from_nanos(at.max(self.since));
            news.events.push(RequestEvent { id: self.id, at, kind });
        }
    }

    /// Returns whether the request goes on.
    pub fn hear(&mut self, at: Nanos, marks: Marks, news: &mut News) -> bool {
        // A server need not wait for all of a request.
        let is_answered_early = self.stage == Stage::Sending && marks.has(Marks::ANSWERING);
        if marks.has(Marks::ASKED) || is_answered_early {
            self.ask(at, news);
        }
        if marks.has(Marks::ANSWERING) && !std::mem::replace(&mut self.is_answered, true) {
            self.tell(at, RequestKind::Answered, news);
        }
        if marks.has(Marks::GAVE_UP | Marks::CANCELLED)
            && self.stage == Stage::Waiting
            && !std::mem::replace(&mut self.gave_up, true)
        {
            self.tell(at, RequestKind::GaveUp, news);
        }
        if let Some(kind) = self.ending(marks) {
            self.tell(at, kind, news);
            return false;
        }
        if self.stage == Stage::Waiting && marks.has(Marks::PAUSED) {
            (self.stage, self.since) = (Stage::Paused, at.max(self.since));
        } else if self.stage == Stage::Waiting && marks.has(Marks::STREAMS) {
            self.stream(at, news);
        }
        true
    }

    fn ask(&mut self, at: Nanos, news: &mut News) {
        let gap = at.saturating_sub(self.since);
        self.since += gap;
        match self.stage {
            Stage::Sending => {
                news.last_id += 1;
                (self.id, self.stage) = (news.last_id, Stage::Waiting);
                self.tell(at, self.asked, news);
            }
            Stage::Waiting => self.tell(at, RequestKind::Continued, news),
            Stage::Paused => {
                (self.stage, self.client_time) = (Stage::Waiting, self.client_time + gap);
                if self.client_time >= CLIENT_TIME {
                    self.stream(at, news);
                }
            }
            Stage::Streaming => {}
        }
    }

    fn ending(&self, marks: Marks) -> Option<RequestKind> {
        let has_failed = marks.has(Marks::FAILED);
        if marks.has(Marks::COMPLETED) {
            Some(if has_failed { RequestKind::Failed } else { RequestKind::Completed })
        } else if marks.has(Marks::CANCELLED | Marks::LOST | Marks::DROPPED) {
            Some(RequestKind::Forgotten)
        } else if !marks.has(Marks::CLOSED) {
            None
        } else if self.is_answered && !has_failed && !self.gave_up {
            // An answer may last until its connection closes.
            Some(RequestKind::Completed)
        } else {
            Some(RequestKind::Closed)
        }
    }

    fn stream(&mut self, at: Nanos, news: &mut News) {
        self.stage = Stage::Streaming;
        self.tell(at, RequestKind::Streaming, news);
    }

    pub fn check_pause(&mut self, now: Nanos, news: &mut News) {
        if self.stage == Stage::Paused && self.since + CLIENT_TIME <= now {
            self.stream(self.since, news);
        }
    }
}
