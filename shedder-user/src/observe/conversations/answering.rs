//! Learning where an answer is due, in protocols that cannot be read. To a port that never gives one, such as syslog's or Graphite's,
//! nothing is a request: timed, it would look like a server that has collapsed.
//!
//! Each connection votes on its port, so that one talkative client cannot speak for the others.

use std::collections::BTreeMap;

/// The answers after which a connection speaks for itself. The first few may be a login.
const OWN_PROOF: u8 = 4;
/// The lead at which a port counts as answering.
const ANSWERING: i32 = 3;
/// From this lead on, an answered connection counts for many. An overload also leaves most clients
/// unanswered, and must not soon undo what was learnt before it.
const SETTLED: i32 = 32;
const SETTLED_VOTE: i8 = 16;
/// The least is beyond a minority's luck. The most outlasts 15 s in which no timed request is answered.
const LEADS: (i32, i32) = (-64, 30_000);
/// This many more silences than answers after a first answer show that it is a login's, or a ticket.
const LOGINS: i8 = 8;

#[derive(Clone, Copy, Default)]
struct Port {
    /// How far the answered connections lead the unanswered.
    lead: i32,
    /// Of those that asked again after one answer, how far the unanswered lead.
    logins: i8,
}

/// What a service's ports have shown.
#[derive(Clone, Default)]
pub struct Ports(BTreeMap<u16, Port>);

impl Ports {
    fn at(&mut self, port: u16) -> &mut Port {
        self.0.entry(port).or_default()
    }
}

/// What one connection has shown.
#[derive(Clone, Copy, Default)]
pub struct Answering {
    port: u16,
    answers: u8,
    vote: i8,
}

impl Answering {
    pub fn new(port: u16) -> Self {
        Self { port, ..Self::default() }
    }

    pub fn is_due(&self, ports: &Ports) -> bool {
        self.is_proven() || ports.0.get(&self.port).is_some_and(|it| it.lead >= ANSWERING)
    }

    fn is_proven(&self) -> bool {
        self.answers >= OWN_PROOF
    }

    /// Unless it `is_sure`, a first answer counts only where more tend to follow.
    pub fn note_answer(&mut self, is_sure: bool, ports: &mut Ports) {
        let port = ports.at(self.port);
        if self.answers == 1 {
            port.logins = (port.logins - 1).max(-LOGINS);
        }
        if self.vote <= 0 && (is_sure || self.answers > 0 || port.logins < LOGINS) {
            self.cast(if port.lead >= SETTLED { SETTLED_VOTE } else { 1 }, ports);
        }
        self.answers = self.answers.saturating_add(1);
    }

    /// The client has gone on, or the connection has ended, without an answer.
    pub fn note_silence(&mut self, ports: &mut Ports) {
        if self.answers == 1 && self.vote >= 0 {
            let logins = &mut ports.at(self.port).logins;
            *logins = (*logins + 1).min(2 * LOGINS);
        }
        self.cast(-1, ports);
    }

    /// A last few bytes went unanswered, which after an answer is only a goodbye.
    pub fn note_goodbye(&mut self, ports: &mut Ports) {
        if self.answers == 0 {
            self.note_silence(ports);
        }
    }

    /// Replaces its vote, unless that is final.
    fn cast(&mut self, vote: i8, ports: &mut Ports) {
        if !self.is_proven() && vote != self.vote {
            let change = i32::from(vote - std::mem::replace(&mut self.vote, vote));
            let lead = &mut ports.at(self.port).lead;
            *lead = (*lead + change).clamp(LEADS.0, LEADS.1);
        }
    }
}
