//! The clients, and their side of TCP as Linux has it.
//!
//! Their segments reach the server at once, and the whole round trip is spent on the way back.

use std::sync::LazyLock;

use shedder_common::{
    packet::{ACK, FIN, PSH, SYN},
    verdict::Verdict,
};

use super::{Attempt, Event, Simulation, connection::Connection};
use crate::workload::{
    Crowd, Fate, Judged, Kind, Listeners, PORT, Request, Seconds,
    http::{PONG, UPGRADE, get},
};

static GET: LazyLock<String> = LazyLock::new(|| get("/", ""));
static GET_WEBSOCKET: LazyLock<String> = LazyLock::new(|| get("/", UPGRADE));

/// From an answer to the same client's next request. With none, a crowd would take each place in a
/// bounded queue as it came free, which on real sockets it does not.
const TURNAROUND: Seconds = 0.001;

/// From Linux 6.5 the first five gaps are a second, and only then do they double.
fn syn_gap(transmissions: u8) -> Seconds {
    f64::from(transmissions.saturating_sub(5)).exp2()
}

/// A loss probe, and then timeouts that double.
fn data_gap(transmissions: u8, round_trip: Seconds) -> Seconds {
    (0.204 + round_trip) * f64::from(transmissions.saturating_sub(2)).exp2()
}

impl Simulation<'_> {
    pub(super) fn begin(&mut self, request: Request) {
        let fate = self.outcome.fates.len();
        self.outcome.fates.push(Fate { queued_for: Seconds::INFINITY, ..Fate::of(request, None) });
        self.is_open.push(true);
        self.awaited += usize::from(request.kind == Kind::Ordinary);
        self.unsent[request.tier].push_back(fate);
        self.send_next(request.tier);
    }

    fn send_next(&mut self, tier: usize) {
        let has_room = tier > 1 || self.under_way[tier] < self.workload.network.upper_pool;
        if let Some(fate) = self.unsent[tier].pop_front_if(|_| has_room) {
            let Request { at, deadline, .. } = self.outcome.fates[fate].request;
            self.under_way[tier] += 1;
            self.attempt(fate, 0, self.now.max(at + deadline));
        }
    }

    pub(super) fn ask_again(&mut self, member: usize) {
        if self.now < self.workload.end {
            self.begin(self.workload.of_crowd(
                member as u16,
                self.asked_by_crowd[member],
                self.now,
            ));
            self.asked_by_crowd[member] += 1;
        }
    }

    fn attempt(&mut self, fate: usize, earlier_tries: u8, gives_up_at: Seconds) {
        let (id, Request { kind, tier, is_kept_alive, .. }) =
            (self.attempts.len(), self.outcome.fates[fate].request);
        let may_reuse = is_kept_alive && kind != Kind::Spare;
        let idle = std::iter::from_fn(|| self.pools[tier].pop_if(|_| may_reuse))
            .find(|it| !self.connections[*it].server_has_closed);
        let connection = idle.unwrap_or_else(|| {
            let has_ports = self.workload.network.listeners == Listeners::PortByTier;
            let (number, port) =
                (self.connections.len(), PORT + u16::from(has_ports) * tier as u16);
            let (received_at, sent_at) = (self.now, self.now);
            self.connections.push(Connection {
                number: number as u32,
                tier,
                port,
                received_at,
                sent_at,
                ..Connection::default()
            });
            number
        });
        self.connections[connection].attempt = id;
        let is_reusing = idle.is_some();
        self.attempts.push(Attempt {
            fate,
            connection,
            gives_up_at,
            earlier_tries,
            transmissions: 0,
            is_reusing,
            is_over: false,
        });
        if kind != Kind::Flood {
            self.at(gives_up_at, Event::Deadline(id));
        }
        if is_reusing { self.send_request(id) } else { self.send_syn(id) }
    }

    /// Sends a segment, and notes what shedder made of it.
    pub(super) fn transmit(&mut self, id: usize, flags: u8, payload: &[u8]) -> Verdict {
        let (now, Attempt { fate, connection, transmissions, .. }) = (self.now, self.attempts[id]);
        let connection = &mut self.connections[connection];
        let offset = if payload.is_empty() { connection.held } else { 0 };
        let daemon = self.daemon.as_mut().filter(|_| now >= self.workload.daemon_starts);
        let outcome = daemon.map(|it| it.kernel.ingress(now, connection, (flags, offset), payload));
        let verdict = outcome.map_or(Verdict::Pass, |it| it.verdict);
        let (is_admitted, fate) = (verdict == Verdict::Pass, &mut self.outcome.fates[fate]);
        let is_judged = flags & SYN != 0
            || !payload.is_empty() && outcome.is_some_and(|it| it.is_turn || !is_admitted);
        if is_judged && fate.request.kind != Kind::Flood {
            fate.was_refused |= !is_admitted;
            let (tier, is_retransmission) = (connection.tier, transmissions > 0);
            self.outcome.verdicts.push(Judged { at: now, tier, is_retransmission, is_admitted });
        }
        if !payload.is_empty() {
            connection.held = if is_admitted { 0 } else { payload.len() as u32 };
        }
        if is_admitted && connection.held == 0 {
            connection.received += payload.len() as u32 + u32::from(flags & FIN);
            if !payload.is_empty() {
                connection.received_at = now;
            }
        }
        verdict
    }

    pub(super) fn send_syn(&mut self, id: usize) {
        if self.attempts[id].is_over {
            return;
        }
        let verdict = self.transmit(id, SYN, &[]);
        self.attempts[id].transmissions += 1;
        match verdict {
            _ if self.request(id).kind == Kind::Flood => {}
            Verdict::Pass if self.has_room(id) => {
                self.reply(id, SYN | ACK, &[]);
                self.at(self.now + self.workload.network.round_trip, Event::Ack(id));
            }
            Verdict::Pass | Verdict::Drop => {
                self.at(self.now + syn_gap(self.attempts[id].transmissions), Event::Syn(id));
            }
            _ => self.fail(id),
        }
    }

    pub(super) fn complete_handshake(&mut self, id: usize) {
        if self.attempts[id].is_over {
            return;
        }
        self.transmit(id, ACK, &[]);
        if !self.has_room(id) {
            return self
                .at(self.now + data_gap(1, self.workload.network.round_trip), Event::Ack(id));
        }
        self.enqueue(id);
        self.attempts[id].transmissions = 0;
        if self.request(id).kind == Kind::Spare {
            self.conclude(id, None);
            self.release(id);
        } else {
            self.send_request(id);
        }
    }

    pub(super) fn send_request(&mut self, id: usize) {
        if self.attempts[id].is_over {
            return;
        }
        let request = if self.request(id).kind == Kind::WebSocket { &GET_WEBSOCKET } else { &GET };
        let verdict = self.transmit(id, PSH | ACK, request.as_bytes());
        self.attempts[id].transmissions += 1;
        match verdict {
            Verdict::Pass => self.receive(id, request.len()),
            Verdict::Drop => {
                let gap =
                    data_gap(self.attempts[id].transmissions, self.workload.network.round_trip);
                self.at(self.now + gap, Event::Ask(id));
            }
            _ => self.hear_reset(id),
        }
    }

    /// One that is held is sent again with the next.
    pub(super) fn send_pong(&mut self, id: usize) {
        if !self.connection(id).server_has_closed {
            self.transmit(id, PSH | ACK, PONG);
        }
    }

    /// An answer's body has begun to leave the server.
    pub(super) fn hear_answer(&mut self, id: usize) {
        let arrives_at = self.now + self.workload.network.round_trip;
        if !self.attempts[id].is_over && arrives_at <= self.attempts[id].gives_up_at {
            self.conclude(id, Some(arrives_at - self.request(id).at));
        }
    }

    pub(super) fn hear_rejection(&mut self, id: usize) {
        if !self.attempts[id].is_over {
            self.attempts[id].is_over = true;
            self.release(id);
            self.fail(id);
        }
    }

    /// A pool takes another connection, since the server may have closed that one while it was idle.
    pub(super) fn hear_reset(&mut self, id: usize) {
        let Attempt { fate, earlier_tries, gives_up_at, is_reusing, is_over, .. } =
            self.attempts[id];
        self.connection(id).client_has_closed = true;
        self.attempts[id].is_over = true;
        match (is_over, is_reusing) {
            (true, _) => {}
            (false, true) => self.attempt(fate, earlier_tries, gives_up_at),
            (false, false) => self.fail(id),
        }
    }

    /// An answer has ended, and its connection is free.
    pub(super) fn release(&mut self, id: usize) {
        let Attempt { connection, is_over, .. } = self.attempts[id];
        let Request { tier, is_kept_alive, .. } = self.request(id);
        self.connections[connection].is_serving = false;
        match (is_over && !self.connections[connection].client_has_closed, is_kept_alive) {
            (false, _) => {}
            (true, true) => self.pools[tier].push(connection),
            (true, false) => self.close(id),
        }
    }

    pub(super) fn give_up(&mut self, id: usize) {
        if !self.attempts[id].is_over {
            self.close(id);
            self.fail(id);
        }
    }

    fn close(&mut self, id: usize) {
        self.connection(id).client_has_closed = true;
        if self.connection(id).is_established && self.transmit(id, FIN | ACK, &[]) == Verdict::Pass
        {
            self.hear_close(id);
        }
    }

    fn fail(&mut self, id: usize) {
        let (Attempt { fate, earlier_tries, .. }, request) = (self.attempts[id], self.request(id));
        let may_retry = request.kind == Kind::Ordinary && self.now < self.workload.end;
        if may_retry && earlier_tries < self.workload.retries {
            self.attempts[id].is_over = true;
            self.attempt(fate, earlier_tries + 1, self.now + request.deadline);
        } else {
            self.conclude(id, None);
        }
    }

    fn conclude(&mut self, id: usize, latency: Option<Seconds>) {
        let fate = self.attempts[id].fate;
        (self.attempts[id].is_over, self.is_open[fate]) = (true, false);
        self.outcome.fates[fate].latency = latency;
        self.under_way[self.request(id).tier] -= 1;
        self.send_next(self.request(id).tier);
        match self.request(id).kind {
            Kind::Ordinary => self.awaited -= 1,
            Kind::Crowd(member) => {
                let round_trip = self.workload.network.round_trip;
                let pause = if latency.is_some() {
                    round_trip + TURNAROUND
                } else {
                    Crowd::PAUSE_AFTER_FAILURE
                };
                self.at(self.now + pause, Event::NextRequest(member.into()));
            }
            _ => {}
        }
    }
}
