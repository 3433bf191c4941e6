//! Deciding which turns are requests and which are answers, where messages cannot be read.

use shedder_common::{connection::Event, maps::Nanos, protocol::Marks};

use super::{
    answering::{Answering, Ports},
    coverage::Coverage,
    tickets::{FirstRecords, Tickets},
};

/// A message this short, with a close this soon after it, is a goodbye such as `QUIT`.
const GOODBYE_LEN: u16 = 40;
const GOODBYE_WITHIN: Nanos = 20_000_000;
/// A client that sends more after this long has not waited for an answer, or is uploading.
const GOES_ON_AFTER: Nanos = 20_000_000;
/// Two pieces that are both this small and this far apart are two messages, rather than a request's
/// head and body or the segments of an upload.
const SMALL_PIECE: u16 = 1200;
const SEPARATE: Nanos = 2_000_000;
/// A turn with several messages counts this much against a connection, and any turn one for it.
const OVERLAP: u8 = 3;
const DISORDERLY: u8 = 10;
/// What follows an answer by this long, and by twice as long as that took, was the real one.
const LATER_PART: Nanos = 10_000_000;

/// What a service's connections have shown.
#[derive(Clone, Default)]
pub struct Lore {
    ports: Ports,
    tickets: Tickets,
}

/// What the client has sent since the last answer.
#[derive(Clone, Copy)]
struct Turn {
    /// When its last piece came.
    since: Nanos,
    last_len: u16,
    has_more_pieces: bool,
    /// The client spoke without waiting for the server, so no answer need be due.
    is_out_of_order: bool,
    overlaps: bool,
    gave_up: bool,
}

/// What a connection has shown of itself, which outlasts its turns.
#[derive(Clone, Copy, Default)]
pub struct Habits {
    answering: Answering,
    first_records: FirstRecords,
    /// Rises where the server's next bytes need not answer the client's last, as in HTTP/2.
    disorder: u8,
    /// The weight of its last few requests.
    counted: f32,
    /// Whether more from the server may be a later part of the last answer.
    may_go_on: bool,
}

pub struct Guess {
    turn: Option<Turn>,
    habits: Habits,
    /// What the server sends before this still belongs to the first part of its answer.
    later_part: Nanos,
}

impl Guess {
    pub fn new(port: u16) -> Self {
        Self::resume(Habits { answering: Answering::new(port), ..Habits::default() })
    }

    pub fn resume(habits: Habits) -> Self {
        Self { turn: None, habits, later_part: 0 }
    }

    /// All that it knows, if nothing is under way.
    pub fn at_rest(&self, now: Nanos) -> Option<Habits> {
        (self.turn.is_none() && self.later_part <= now).then_some(self.habits)
    }

    pub fn interrupt(&mut self) {
        self.turn = None;
    }

    pub fn expire(&mut self, is_old: impl Fn(Nanos) -> bool, lore: &mut Lore) {
        if self.turn.take_if(|turn| is_old(turn.since)).is_some() {
            self.habits.answering.note_silence(&mut lore.ports);
        }
    }

    /// The marks that a reader would have given.
    pub fn hear(&mut self, event: &Event, lore: &mut Lore, coverage: &mut Coverage) -> Marks {
        let Event { at, marks, .. } = *event;
        if marks.has(Marks::UNTIMED) {
            self.habits.disorder = DISORDERLY;
        }
        let mut meant = Marks::NONE;
        if marks.has(Marks::ASKED) && self.habits.disorder < DISORDERLY {
            self.habits.first_records.note_request(&mut lore.tickets);
            meant = self.ask(event, &mut lore.ports);
        }
        if self.habits.disorder >= DISORDERLY {
            coverage.recant(std::mem::take(&mut self.habits.counted));
            self.turn = None;
            return Marks::UNTIMED;
        }
        if marks.has(Marks::AFTERWORD)
            && std::mem::take(&mut self.habits.may_go_on)
            && self.later_part <= at
        {
            coverage.note_later_part(at);
        }
        if marks.has(Marks::MAYBE_TICKET) {
            let (len, is_asked) = (marks.request() as u16, self.turn.is_some());
            match self.habits.first_records.is_answer(len, is_asked, &mut lore.tickets) {
                Some(false) => {}
                Some(true) => meant = self.answer(event, lore, coverage) | Marks::COMPLETED,
                None => (self.turn, meant) = (None, Marks::DROPPED),
            }
        } else if marks.has(Marks::ANSWERING) {
            self.habits.first_records.note_more(&mut lore.tickets);
            meant = self.answer(event, lore, coverage) | marks;
        } else if marks.has(Marks::COMPLETED) {
            meant = marks;
        }
        meant | self.close(event, &mut lore.ports)
    }

    fn ask(&mut self, &Event { at, marks, len, shift, .. }: &Event, ports: &mut Ports) -> Marks {
        let earlier = self.turn.filter(|_| !marks.has(Marks::BEGUN));
        // A first request may well cross the end of a TLS handshake.
        let may_cross = marks.has(Marks::FIRST) && marks.has(Marks::ENCRYPTED);
        let is_crossed = marks.has(Marks::CROSSED) && !may_cross;
        let is_another = earlier
            .is_some_and(|it| it.last_len.max(len) < SMALL_PIECE && it.since + SEPARATE <= at);
        let overlapped = earlier.is_some_and(|it| it.overlaps);
        let overlaps = overlapped || is_another || is_crossed;
        self.habits.disorder = self.habits.disorder.saturating_sub(earlier.is_none().into())
            + OVERLAP * u8::from(overlaps && !overlapped);
        let is_out_of_order = earlier.map_or(is_crossed, |it| it.is_out_of_order);
        self.turn = Some(Turn {
            since: earlier.map_or(at, |it| it.since.max(at)),
            last_len: len,
            has_more_pieces: earlier.is_some(),
            is_out_of_order,
            overlaps,
            gave_up: false,
        });
        if is_out_of_order {
            return Marks::UNTIMED;
        }
        if let Some(earlier) = earlier {
            if earlier.since + GOES_ON_AFTER <= at {
                self.habits.answering.note_silence(ports);
            }
            return if self.habits.answering.is_due(ports) { Marks::ASKED } else { Marks::DROPPED };
        }
        let weight = f32::from(shift).exp2();
        self.habits.counted = (self.habits.counted + weight).min(weight * f32::from(DISORDERLY));
        if self.habits.answering.is_due(ports) { marks | Marks::BEGUN } else { Marks::DROPPED }
    }

    fn answer(&mut self, event: &Event, lore: &mut Lore, coverage: &mut Coverage) -> Marks {
        let is_encrypted = event.marks.has(Marks::ENCRYPTED);
        if let Some(turn) = self.turn.take().filter(|turn| !turn.is_out_of_order) {
            let is_sure = is_encrypted && !self.habits.first_records.is_in_doubt();
            self.habits.answering.note_answer(is_sure, &mut lore.ports);
            if is_encrypted {
                let wait = event.at.saturating_sub(turn.since);
                (self.habits.may_go_on, self.later_part) =
                    (true, event.at + LATER_PART.max(2 * wait));
                coverage.note_encrypted_answer();
            }
        }
        Marks::ANSWERING
    }

    fn close(&mut self, &Event { at, marks, .. }: &Event, ports: &mut Ports) -> Marks {
        let mut meant =
            [Marks::GAVE_UP, Marks::CANCELLED, Marks::CLOSED, Marks::LOST, Marks::DROPPED]
                .into_iter()
                .fold(Marks::FAILED.when(marks.has(Marks::FAILED)), |all, it| {
                    all | it.when(marks.has(it))
                });
        if marks.has(Marks::GAVE_UP | Marks::CANCELLED)
            && let Some(turn) = self.turn.as_mut().filter(|turn| !turn.gave_up)
        {
            turn.gave_up = true;
            let is_short = !turn.has_more_pieces && turn.last_len <= GOODBYE_LEN;
            if is_short && at < turn.since + GOODBYE_WITHIN {
                self.habits.answering.note_goodbye(ports);
                meant = Marks::DROPPED;
            }
        }
        if meant.has(Marks::CANCELLED | Marks::CLOSED) && self.turn.take().is_some() {
            self.habits.answering.note_silence(ports);
        }
        if meant.has(Marks::LOST | Marks::DROPPED) {
            self.turn = None;
        }
        meant
    }
}
