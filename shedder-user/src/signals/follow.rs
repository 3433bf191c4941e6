//! Following a bounded sample of connections, to see where their requests wait.
//!
//! Each stands for the connections that arrived with it, so their weights add up to the backlog.
//! This shows the queue of a server that accepts at once, at a cost that does not grow with it.

use std::{collections::VecDeque, time::Duration};

use super::{
    latency::{Conversation, Finished},
    queue::Queue,
};
use crate::{
    control::{Backlog, Evidence},
    sockets::{Socket, SocketId, State},
};

const MAX_FOLLOWED: usize = 48;
/// A new connection is given up on at this age, or at the next if nothing is waiting on it.
const MAX_AGE: Duration = Duration::from_secs(30);
const SETTLED_AGE: Duration = Duration::from_millis(500);
/// While no long-lived connection has asked anything for the first, they are polled at the second.
const IDLE_AFTER: Duration = Duration::from_secs(1);
const IDLE_POLL: Duration = Duration::from_millis(100);
/// How many connections that moved on decide where the front of the line is.
const PASSERS: usize = 5;

/// How far a connection's first request has got. Only the first is judged: later ones may wait
/// behind a response that a slow client is still reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Unaccepted,
    /// Accepted, with nothing sent either way. The client's turn.
    Silent,
    /// The server has not read a byte of it.
    Unread,
    Unanswered,
    Served,
}

impl Stage {
    fn of(socket: &Socket) -> Self {
        let info = socket.info.unwrap_or_default();
        match socket.state {
            State::SynReceived => Self::Silent,
            State::Closed | State::Closing | State::Listen => Self::Served,
            _ if socket.inode == 0 => Self::Unaccepted,
            _ if info.bytes_sent > 0 => Self::Served,
            State::CloseWait if info.data_segments_in == 0 => Self::Served,
            _ if info.data_segments_in == 0 => Self::Silent,
            _ if u64::from(socket.queued) >= info.bytes_received => Self::Unread,
            _ => Self::Unanswered,
        }
    }
}

#[derive(Clone, Copy)]
struct Followed {
    id: SocketId,
    weight: f64,
    born: Duration,
    polled_at: Duration,
    due_at: Duration,
    stage: Stage,
    /// Since when it has been the server's turn.
    since: Duration,
    conversation: Conversation,
}

impl Followed {
    fn new(
        id: SocketId,
        weight: f64,
        born: Duration,
        stage: Stage,
        conversation: Conversation,
    ) -> Self {
        Self { id, weight, born, polled_at: born, due_at: born, stage, since: born, conversation }
    }
}

#[derive(Default)]
pub struct Follower {
    /// In order of arrival.
    new: Vec<Followed>,
    /// Connections open for longer, followed only to time their requests.
    open: Vec<Followed>,
    /// When the last few connections to be read, and to be answered, had arrived.
    passers: [VecDeque<Duration>; 2],
    finished: Finished,
    times_requests: bool,
}

impl Follower {
    pub fn time_requests(&mut self, wanted: bool) {
        self.times_requests = wanted;
    }

    /// Follows connections, each with when it arrived, that together stand for `arrivals`.
    pub fn follow_new(&mut self, sampled: &[(SocketId, Duration)], arrivals: f64) {
        let weight = arrivals / sampled.len() as f64;
        self.new.extend(sampled.iter().map(|&(id, born)| {
            Followed::new(id, weight, born, Stage::Unaccepted, Conversation::from_the_start())
        }));
        while self.new.len() > MAX_FOLLOWED {
            // Merging the lightest neighbours keeps the sample even over the length of the line.
            let pairs = self.new.array_windows().map(|[older, newer]| {
                (older.weight + newer.weight) * if older.stage == newer.stage { 1.0 } else { 4.0 }
            });
            let lightest = pairs.enumerate().min_by(|left, right| left.1.total_cmp(&right.1));
            let at = lightest.map_or(0, |(at, _)| at);
            // The survivor is the heavier, whatever became of either, so that no outcome is favoured.
            let lighter =
                self.new.remove(at + usize::from(self.new[at].weight >= self.new[at + 1].weight));
            self.new[at].weight += lighter.weight;
        }
    }

    /// Follows a fresh `sample` of the `total` long-lived connections, in place of the last.
    pub fn follow_open(&mut self, now: Duration, sample: &[SocketId], total: usize) {
        let follow = |id: &SocketId| {
            let known = self.open.iter().find(|open| open.id == *id);
            let conversation = known.map_or_else(Conversation::default, |known| known.conversation);
            let weight = total as f64 / sample.len() as f64;
            Followed::new(*id, weight, now, Stage::Served, conversation)
        };
        self.open = sample.iter().filter(|_| self.times_requests).map(follow).collect();
    }

    /// The connections to look up now, for [`Self::update`].
    pub fn due(&self, now: Duration) -> Vec<SocketId> {
        self.new
            .iter()
            .chain(&self.open)
            .filter(|one| one.due_at <= now)
            .map(|one| one.id)
            .collect()
    }

    pub fn update(&mut self, now: Duration, sockets: &[Option<Socket>]) {
        let mut sockets = sockets.iter();
        for (list, is_new) in [(&mut self.new, true), (&mut self.open, false)] {
            list.retain_mut(|one| {
                if one.due_at > now {
                    return true;
                }
                let socket = sockets.next().copied().flatten();
                let stage = socket.as_ref().map_or(Stage::Served, Stage::of);
                for (passers, mark) in
                    self.passers.iter_mut().zip([Stage::Unread, Stage::Unanswered])
                {
                    if one.stage <= mark && stage > mark {
                        passers.truncate(PASSERS - 1);
                        passers.push_front(one.born);
                    }
                }
                let polled_at = std::mem::replace(&mut one.polled_at, now);
                let live =
                    socket.filter(|socket| !matches!(socket.state, State::Closed | State::Closing));
                let finished = match live {
                    Some(socket) => {
                        one.conversation.observe(polled_at, now, socket.info.unwrap_or_default())
                    }
                    None => one.conversation.close(polled_at, now).map(|latency| (latency, 1.0)),
                };
                if let Some((latency, count)) = finished.filter(|_| self.times_requests) {
                    self.finished.add(now, latency, count * one.weight);
                }
                // An upload is the client's turn for as long as it goes on.
                if stage == Stage::Unanswered || stage == Stage::Unread && one.stage < Stage::Unread
                {
                    one.since = one.conversation.asked_at.unwrap_or(now).max(one.born);
                }
                one.stage = if one.stage == Stage::Served { one.stage } else { stage };
                let age = now.saturating_sub(one.born);
                // Older connections are polled less often: their wait is known well enough.
                one.due_at = if one.stage == Stage::Served { now } else { now + age / 16 };
                let may_ask_again = age < SETTLED_AGE || one.conversation.asked_at.is_some();
                let is_of_interest =
                    one.stage != Stage::Served || self.times_requests && may_ask_again;
                live.is_some() && (!is_new || age < MAX_AGE && is_of_interest)
            });
        }
        if self.open.iter().all(|one| one.polled_at == now && one.conversation.is_idle(IDLE_AFTER))
        {
            self.open.iter_mut().for_each(|one| one.due_at = now + IDLE_POLL);
        }
    }

    /// The first requests that have got no further than `stage`, and the longest wait among them.
    /// For [`Stage::Unread`], those still to be accepted are left to the kernel's exact count.
    ///
    /// One that later connections have overtaken is not waiting in line: it is a long poll, a
    /// stalled client, or one that the server holds back on purpose.
    pub fn waiting(&self, now: Duration, stage: Stage) -> (Backlog, Duration) {
        let mut passers: Vec<_> =
            self.passers[usize::from(stage != Stage::Unread)].iter().collect();
        passers.sort_unstable();
        let front = passers.get(passers.len() / 2).map_or(Duration::ZERO, |born| **born);
        let in_line = self.new.iter().filter(|one| {
            let counts = one.stage == stage
                || stage != Stage::Unread && one.stage < stage && one.stage != Stage::Silent;
            counts && one.born >= front
        });
        let (len, since) =
            in_line.fold((0.0, now), |(len, since), one| (len + one.weight, since.min(one.since)));
        (Backlog { len, room: None, counted: false }, now - since)
    }

    /// The `queue` signal: the kernel's queues, and the requests that wait to be read after them.
    pub fn add_unread(&self, now: Duration, queue: Queue) -> (f64, Evidence) {
        let (unread, wait) = self.waiting(now, Stage::Unread);
        let len = queue.backlog.len + unread.len;
        let backlog = Backlog {
            len,
            room: queue
                .backlog
                .room
                .filter(|_| queue.backlog.len >= unread.len)
                .map(|room| room + unread.len),
            counted: queue.backlog.len >= unread.len,
        };
        (queue.wait.max(wait).as_secs_f64(), Evidence::Wait(backlog))
    }

    /// The `latency` signal, and how many requests are waiting for an answer.
    pub fn latency(&self, now: Duration, percentile: f64) -> (Duration, f64) {
        let waiting = || {
            let all = self.new.iter().chain(&self.open);
            all.filter_map(|one| Some((now.saturating_sub(one.conversation.asked_at?), one.weight)))
        };
        (
            self.finished.percentile(now, waiting(), percentile),
            waiting().fold(0.0, |len, (_, weight)| len + weight),
        )
    }
}
