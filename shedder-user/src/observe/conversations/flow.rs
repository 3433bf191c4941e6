//! The requests of one connection.

use std::time::Duration;

use shedder_common::{
    Tier,
    maps::Nanos,
    rules::ServiceId,
    timing::{Content, EventKind, TimingEvent},
};

use super::{
    answering::{Answering, Ports},
    multiplexing::{Manner, Multiplexing},
    tickets::Tickets,
    tls::{ClientSaid, ServerSaid, Tls},
};
use crate::engine::request::{RequestEvent, RequestKind};

/// A message this short, with a close this soon after it, is a goodbye such as `QUIT`.
const GOODBYE_LEN: u16 = 40;
const GOODBYE_WITHIN: Nanos = 20_000_000;
/// A client that sends more after this long has not waited for an answer, or is uploading.
const GOES_ON_AFTER: Nanos = 20_000_000;

/// What a service's connections have in common.
#[derive(Clone, Default)]
pub struct Service {
    pub events: Vec<RequestEvent>,
    pub multiplexing: Multiplexing,
    tickets: Tickets,
    ports: Ports,
    last_id: u64,
}

#[derive(Clone, Copy)]
struct Request {
    /// `None` if no answer is known to be due. It is then followed only to learn whether one comes.
    id: Option<u64>,
    /// When its last piece came.
    since: Nanos,
    is_one_short_piece: bool,
    gave_up: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Turn {
    /// Its end has been reported, or its beginning was not.
    #[default]
    Over,
    InOrder,
    /// The client spoke without waiting for the server, so no answer need be due.
    OutOfOrder,
}

#[derive(Clone, Copy, Default)]
pub struct Flow {
    fingerprint: u32,
    service: u8,
    turn: Turn,
    /// How many turns the present one stands for, as a power of two.
    shift: u8,
    is_early: bool,
    awaits_first_answer: bool,
    request: Option<Request>,
    tls: Tls,
    manner: Manner,
    answering: Answering,
}

impl Flow {
    /// The connection that an event is from, before that event.
    pub fn new(event: &TimingEvent) -> Self {
        Self {
            fingerprint: event.fingerprint,
            service: event.service,
            awaits_first_answer: event.has(TimingEvent::FIRST_TURN),
            manner: Manner::new(event),
            answering: Answering::new(event.port),
            ..Self::default()
        }
    }

    pub fn is_continued_by(&self, event: &TimingEvent) -> bool {
        (self.fingerprint, self.service) == (event.fingerprint, event.service)
            && !event.has(TimingEvent::FIRST_TURN)
    }

    pub fn service(&self) -> usize {
        self.service.into()
    }

    pub fn waiting_since(&self) -> Option<Nanos> {
        self.request.map(|request| request.since)
    }

    pub fn is_mptcp_to(&self, service: ServiceId) -> bool {
        self.manner.is_mptcp() && self.service() == service.index()
    }

    pub fn forget(&mut self, at: Nanos, service: &mut Service) {
        self.end(at, RequestKind::Forgotten, service);
    }

    /// Its request has waited for too long to be followed further.
    pub fn expire(&mut self, at: Nanos, service: &mut Service) {
        self.answering.note_silence(&mut service.ports);
        self.forget(at, service);
    }

    /// Some of its events will never come.
    pub fn interrupt(&mut self, at: Nanos, service: &mut Service) {
        self.forget(at, service);
        self.tls.lose_track();
        (self.turn, self.awaits_first_answer) = (Turn::Over, false);
    }

    fn tell(&self, at: Nanos, kind: RequestKind, service: &mut Service) {
        if let Some(Request { id: Some(id), since, .. }) = self.request {
            // Two CPUs may stamp their events in one order and queue them in the other.
            let at = Duration::from_nanos(at.max(since));
            service.events.push(RequestEvent { id, at, kind });
        }
    }

    fn end(&mut self, at: Nanos, kind: RequestKind, service: &mut Service) {
        self.tell(at, kind, service);
        self.request = None;
    }

    pub fn hear(&mut self, event: &TimingEvent, service: &mut Service) {
        if event.has(TimingEvent::NEW_TURN) {
            self.begin_turn(event);
        }
        match event.kind {
            _ if self.turn == Turn::Over => {}
            EventKind::CLIENT => self.hear_client(event, service),
            EventKind::SERVER => self.hear_server(event, service),
            EventKind::CLIENT_RESET => {
                self.give_up(event.at, service);
                if self.request.is_some() {
                    self.answering.note_silence(&mut service.ports);
                }
                // Nothing more leaves a socket that was reset, so the answer cannot be seen.
                self.interrupt(event.at, service);
            }
            _ => self.interrupt(event.at, service),
        }
    }

    fn begin_turn(&mut self, event: &TimingEvent) {
        (self.shift, self.is_early) = (event.shift, event.has(TimingEvent::EARLY));
        if !self.is_early {
            // Turns may have gone unreported since the last.
            self.tls.lose_track();
            self.awaits_first_answer = false;
        }
        // A first request may well cross the end of a TLS handshake.
        let may_cross = self.awaits_first_answer && self.tls.is_in_use();
        let is_in_order = may_cross || !event.has(TimingEvent::CROSSED);
        self.turn = if is_in_order { Turn::InOrder } else { Turn::OutOfOrder };
    }

    fn hear_client(&mut self, event: &TimingEvent, service: &mut Service) {
        let said = match event.content {
            _ if event.len == 0 => ClientSaid::Goodbye,
            Content::GOODBYE => ClientSaid::Goodbye,
            Content::HTTP2 => ClientSaid::Http2,
            _ => self.tls.hear_client(event, self.is_early, &mut service.tickets),
        };
        match said {
            ClientSaid::Http2 => self.manner.note_http2(),
            ClientSaid::Request => self.manner.note_piece(event, self.waiting_since()),
            _ => {}
        }
        let weight = f32::from(self.shift).exp2();
        let turns = if event.has(TimingEvent::NEW_TURN) { weight } else { 0.0 };
        match said {
            ClientSaid::Handshake => self.forget(event.at, service),
            ClientSaid::Goodbye => self.give_up(event.at, service),
            _ if !self.manner.takes_turns(&service.multiplexing) => {
                self.manner.recant(&mut service.multiplexing);
                self.leave_untimed(event.at, turns, service);
            }
            _ if self.turn == Turn::OutOfOrder => self.leave_untimed(event.at, turns, service),
            ClientSaid::Slight if self.request.is_none() => {}
            _ => self.ask(event, weight, service),
        }
        if event.has(TimingEvent::CLOSES) {
            self.give_up(event.at, service);
        }
    }

    fn leave_untimed(&mut self, at: Nanos, turns: f32, service: &mut Service) {
        service.multiplexing.count_untimed(turns);
        self.forget(at, service);
    }

    fn ask(&mut self, event: &TimingEvent, weight: f32, service: &mut Service) {
        let TimingEvent { at, len, port, .. } = *event;
        if event.content == Content::HTTP1 {
            self.answering.note_http(&mut service.ports);
            // What came before may have been a PROXY header.
            self.request.take_if(|open| open.id.is_none());
        }
        if self.request.is_some() {
            return self.go_on(at, service);
        }
        service.last_id += 1;
        let id = self.answering.is_due(&service.ports).then_some(service.last_id);
        let is_one_short_piece = len <= GOODBYE_LEN;
        self.request = Some(Request { id, since: at, is_one_short_piece, gave_up: false });
        self.manner.count_timed(weight, &mut service.multiplexing);
        let (tier, first) = (Tier::from_bits(event.tier.into()), self.awaits_first_answer);
        let observed = event.has(TimingEvent::OBSERVED);
        self.tell(at, RequestKind::Asked { tier, port, weight, first, observed }, service);
    }

    /// More has come of the open request.
    fn go_on(&mut self, at: Nanos, service: &mut Service) {
        let Some(mut open) = self.request else { return };
        if open.since + GOES_ON_AFTER <= at {
            self.answering.note_silence(&mut service.ports);
        }
        if !self.answering.is_due(&service.ports) {
            self.forget(at, service);
            open.id = None;
        }
        (open.since, open.is_one_short_piece) = (at.max(open.since), false);
        self.request = Some(open);
        self.tell(at, RequestKind::Continued, service);
    }

    fn give_up(&mut self, at: Nanos, service: &mut Service) {
        let Some(open) = self.request.as_mut().filter(|open| !open.gave_up) else { return };
        if open.is_one_short_piece && at < open.since + GOODBYE_WITHIN {
            self.answering.note_goodbye(&mut service.ports);
            return self.forget(at, service);
        }
        open.gave_up = true;
        self.tell(at, RequestKind::GaveUp, service);
    }

    fn hear_server(&mut self, event: &TimingEvent, service: &mut Service) {
        if event.has(TimingEvent::LAST) {
            self.turn = Turn::Over;
        }
        if event.content == Content::CONTINUE {
            // The request is yet to be sent.
            return self.forget(event.at, service);
        }
        let is_asked = self.request.is_some();
        let kind = match self.tls.hear_server(event, is_asked, &mut service.tickets) {
            ServerSaid::Answer => RequestKind::Answered,
            ServerSaid::Goodbye => RequestKind::Closed,
            ServerSaid::Handshake if event.has(TimingEvent::CLOSES) => RequestKind::Closed,
            ServerSaid::Handshake if self.turn != Turn::Over => return,
            ServerSaid::Handshake | ServerSaid::Unclear => RequestKind::Forgotten,
        };
        match kind {
            RequestKind::Answered if is_asked => {
                self.answering.note_answer(self.tls.is_past_tickets(), &mut service.ports)
            }
            RequestKind::Closed if is_asked => self.answering.note_silence(&mut service.ports),
            _ => {}
        }
        self.awaits_first_answer &= !is_asked;
        self.end(event.at, kind, service);
    }
}
