//! The server's listeners and sockets, around its workers.

use shedder_common::packet::{ACK, FIN, PSH, RST, SYN};

use super::{Event, Simulation};
use crate::workload::{
    Kind, Listeners, Queue, Seconds,
    http::{ANSWER, CHUNK, CHUNK_GAP, HEAD, LAST_CHUNK, PING, PING_GAP, REJECTION, UPGRADED},
    workers::{Job, Progress},
};

impl Simulation<'_> {
    fn listener(&self, id: usize) -> usize {
        let connection = &self.connections[self.attempts[id].connection];
        match self.workload.network.listeners {
            Listeners::PortByTier => connection.tier,
            _ => {
                (connection.number.wrapping_mul(0x9e37_79b1) >> 16) as usize % self.listeners.len()
            }
        }
    }

    pub(super) fn has_room(&self, id: usize) -> bool {
        self.listeners[self.listener(id)].len() <= self.workload.backlog
    }

    pub(super) fn enqueue(&mut self, id: usize) {
        let listener = self.listener(id);
        self.listeners[listener].push_back(self.attempts[id].connection);
        self.connection(id).is_established = true;
    }

    /// Schedules what the server's process does, which a pause puts off.
    fn server_at(&mut self, time: Seconds, event: Event) {
        self.at(self.workload.speed.resumes(time), event);
    }

    fn is_paused(&self) -> bool {
        self.workload.speed.at(self.now + 1e-9) == 0.0
    }

    /// Does all that the server can at this instant.
    pub(super) fn run_server(&mut self) {
        loop {
            while let Some((id, progress)) = self.workers.poll(self.now) {
                match progress {
                    Progress::Started => self.connection(id).unread = 0,
                    Progress::Finished => self.finish_work(id),
                    Progress::Rejected => self.reject(id),
                }
            }
            if self.accept().is_none() {
                return;
            }
        }
    }

    fn accept(&mut self) -> Option<()> {
        let is_stuck =
            matches!(self.workload.network.listeners, Listeners::OneStuck(_, at) if self.now >= at);
        let working = self.listeners.iter().enumerate().skip(is_stuck.into());
        let (_, oldest) =
            working.filter_map(|(index, queue)| Some((queue.front()?, index))).min()?;
        if self.is_paused() || self.workload.queue == Queue::Kernel && !self.workers.is_idle() {
            return None;
        }
        let number = self.listeners[oldest].pop_front()?;
        let connection = &mut self.connections[number];
        connection.is_accepted = true;
        self.daemon.iter_mut().for_each(|daemon| daemon.note_accepted(number, connection.tier));
        if let (id, 1..) = (connection.attempt, connection.unread) {
            self.read(id);
        }
        Some(())
    }

    /// A request has got through to its socket.
    pub(super) fn receive(&mut self, id: usize, len: usize) {
        let connection = self.connection(id);
        (connection.unread, connection.is_serving) = (len as u32, true);
        match (self.connection(id).is_accepted, self.is_paused()) {
            (false, _) => {}
            (true, true) => self.server_at(self.now, Event::Read(id)),
            (true, false) => self.read(id),
        }
    }

    pub(super) fn read(&mut self, id: usize) {
        let request = self.request(id);
        if self.workload.queue != Queue::Unread || request.work == 0.0 {
            self.connection(id).unread = 0;
        }
        if self.has_head_first(id) {
            self.reply(id, PSH | ACK, HEAD);
        }
        if request.work == 0.0 {
            self.finish_work(id);
        } else {
            let way_back = request.wait + self.workload.network.round_trip;
            let due_by = self.attempts[id].gives_up_at - way_back;
            self.workers.add(self.now, Job { id, work: request.work, tier: request.tier, due_by });
        }
        if self.connection(id).client_has_closed {
            self.hear_close(id);
        }
    }

    fn has_head_first(&self, id: usize) -> bool {
        self.workload.sends_head_first && self.request(id).work > 0.0
    }

    fn finish_work(&mut self, id: usize) {
        let (request, attempt) = (self.request(id), self.attempts[id]);
        let delay = self.delay(&request);
        let queued_for = &mut self.outcome.fates[attempt.fate].queued_for;
        *queued_for = queued_for.min(delay);
        if request.wait == 0.0 {
            self.answer(id);
        } else {
            self.server_at(self.now + request.wait, Event::Answer(id));
        }
    }

    fn reject(&mut self, id: usize) {
        if self.has_head_first(id) {
            self.reset(self.attempts[id].connection);
        } else if self.write(id, REJECTION) {
            self.hear_rejection(id);
        }
    }

    pub(super) fn answer(&mut self, id: usize) {
        let request = self.request(id);
        let parts: &[&[u8]] = match self.has_head_first(id) {
            _ if request.kind == Kind::WebSocket => &[UPGRADED],
            true => &[CHUNK],
            false if request.streams_for > 0.0 => &[HEAD, CHUNK],
            false => &[ANSWER],
        };
        if !parts.iter().all(|part| self.write(id, part)) {
            return;
        }
        self.hear_answer(id);
        if parts == [ANSWER] { self.release(id) } else { self.go_on_streaming(id, 1) }
    }

    fn go_on_streaming(&mut self, id: usize, parts: u32) {
        let request = self.request(id);
        let gap = if request.kind == Kind::WebSocket { PING_GAP } else { CHUNK_GAP };
        if f64::from(parts) * gap <= request.streams_for {
            self.server_at(self.now + gap, Event::Stream(id, parts));
        } else if self.write(id, LAST_CHUNK) {
            self.release(id);
        }
    }

    pub(super) fn stream(&mut self, id: usize, parts: u32) {
        let is_websocket = self.request(id).kind == Kind::WebSocket;
        if self.write(id, if is_websocket { PING } else { CHUNK }) {
            if is_websocket {
                self.at(self.now + self.workload.network.round_trip, Event::Pong(id));
            }
            self.go_on_streaming(id, parts + 1);
        }
    }

    /// Returns whether the client is there to read it. One that has left answers with a reset.
    fn write(&mut self, id: usize, payload: &[u8]) -> bool {
        if self.connection(id).server_has_closed {
            return false;
        }
        self.reply(id, PSH | ACK, payload);
        let has_left = self.connection(id).client_has_closed;
        if has_left {
            self.transmit(id, RST, &[]);
            self.connection(id).server_has_closed = true;
        }
        !has_left
    }

    pub(super) fn reply(&mut self, id: usize, flags: u8, payload: &[u8]) {
        let (now, connection) = (self.now, &mut self.connections[self.attempts[id].connection]);
        if let Some(daemon) = self.daemon.as_mut().filter(|_| now >= self.workload.daemon_starts) {
            daemon.kernel.egress(now, connection, flags, payload);
        }
        if flags & SYN == 0 {
            connection.sent += payload.len() as u32;
            connection.sent_at = now;
        }
    }

    /// The client's FIN has come. Only a proxy notices that while a request is being served.
    pub(super) fn hear_close(&mut self, id: usize) {
        let connection = *self.connection(id);
        let notices = !connection.is_serving || self.workload.queue == Queue::BehindProxy;
        if notices
            && connection.is_accepted
            && connection.unread == 0
            && !connection.server_has_closed
        {
            self.reply(id, FIN | ACK, &[]);
            self.connection(id).server_has_closed = true;
        }
    }

    /// Destroys the server's socket. Any work for it stays queued.
    pub(super) fn reset(&mut self, connection: usize) {
        let id = self.connections[connection].attempt;
        if !std::mem::replace(&mut self.connections[connection].server_has_closed, true) {
            self.reply(id, RST | ACK, &[]);
            self.hear_reset(id);
        }
    }
}
