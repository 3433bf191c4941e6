//! Probing a bounded sample of connections, to see where their requests wait.
//!
//! Each stands for the connections that arrived with it, so their weights add up to the backlog.
//! This shows the queue of a server that accepts at once, at a cost that does not grow with it.

use std::{collections::VecDeque, time::Duration};

use crate::engine::{
    TICK,
    observation::{Connection, ConnectionState, Phase},
    tuning::{Requests, Seconds, Times},
};

/// New connections probed at a time, which bounds a tick's cost.
const MAX_PROBED: usize = 48;
/// A connection is given up on at this age, when its client has too.
const MAX_PROBED_AGE: Seconds = 30.0;
/// A connection is probed this often within its age: an old one's wait is known well enough.
const PROBES_PER_AGE: Times = 16.0;
/// How many connections that moved on decide where the front of the line is. One may be chance.
const PASSERS: usize = 5;
/// How much less readily two probed connections merge if they are at different stages.
const UNLIKE_MERGE_COST: Times = 4.0;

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
    fn of(&ConnectionState { phase, bytes_unread, exchange }: &ConnectionState) -> Self {
        match phase {
            Phase::Handshaking => Self::Silent,
            Phase::Unaccepted => Self::Unaccepted,
            _ if exchange.bytes_sent > 0 => Self::Served,
            Phase::HalfClosed if exchange.data_segments_in == 0 => Self::Served,
            _ if exchange.data_segments_in == 0 => Self::Silent,
            _ if u64::from(bytes_unread) >= exchange.bytes_received => Self::Unread,
            _ => Self::Unanswered,
        }
    }
}

#[derive(Clone, Copy)]
struct Subject {
    id: Connection,
    weight: f64,
    born: Duration,
    due_at: Duration,
    stage: Stage,
    /// Since when it has been the server's turn.
    since: Duration,
}

#[derive(Default)]
pub struct Probed {
    /// In order of arrival.
    new: Vec<Subject>,
    /// When the last few connections to be read, and to be answered, had arrived.
    passers: [VecDeque<Duration>; 2],
}

impl Probed {
    /// Adds connections, each with when it arrived, that together stand for this much work.
    pub fn add_new(&mut self, sampled: &[(Connection, Duration)], work: f64) {
        let weight = work / sampled.len() as f64;
        self.new.extend(sampled.iter().map(|&(id, born)| Subject {
            id,
            weight,
            born,
            due_at: born,
            stage: Stage::Unaccepted,
            since: born,
        }));
        while self.new.len() > MAX_PROBED {
            // Merging the lightest neighbours keeps the sample even over the length of the line.
            let pairs = self.new.array_windows().map(|[older, newer]| {
                (older.weight + newer.weight)
                    * if older.stage == newer.stage { 1.0 } else { UNLIKE_MERGE_COST }
            });
            let lightest = pairs.enumerate().min_by(|left, right| left.1.total_cmp(&right.1));
            let at = lightest.map_or(0, |(at, _)| at);
            // The survivor is the heavier, whatever became of either, so that no outcome is favoured.
            let lighter =
                self.new.remove(at + usize::from(self.new[at].weight >= self.new[at + 1].weight));
            self.new[at].weight += lighter.weight;
        }
    }

    /// The connections to look up by the next tick, for [`Self::update`].
    pub fn due(&self, now: Duration) -> Vec<Connection> {
        self.new.iter().filter(|one| one.due_at <= now + TICK).map(|one| one.id).collect()
    }

    pub fn update(&mut self, now: Duration, states: &[(Connection, Option<ConnectionState>)]) {
        self.new.retain_mut(|one| {
            let Some(&(_, live)) = states.iter().find(|(id, _)| *id == one.id) else { return true };
            let stage = live.as_ref().map_or(Stage::Served, Stage::of);
            for (passers, mark) in self.passers.iter_mut().zip([Stage::Unread, Stage::Unanswered]) {
                if one.stage <= mark && stage > mark {
                    passers.truncate(PASSERS - 1);
                    passers.push_front(one.born);
                }
            }
            // An upload is the client's turn for as long as it goes on.
            if let Some(state) = live
                && (stage == Stage::Unanswered || stage == Stage::Unread && one.stage < stage)
            {
                one.since = now.saturating_sub(state.exchange.since_data_received).max(one.born);
            }
            let age = now.saturating_sub(one.born);
            (one.stage, one.due_at) = (stage, now + age.div_f64(PROBES_PER_AGE));
            stage != Stage::Served && age.as_secs_f64() < MAX_PROBED_AGE
        });
    }

    /// The first requests that have got no further than `stage`, and the longest wait among them.
    /// For [`Stage::Unread`], those still to be accepted are left to the kernel's exact count.
    ///
    /// One that later connections have overtaken is not waiting in line: it is a long poll, a
    /// stalled client, or one that the server holds back on purpose.
    pub fn waiting(&self, now: Duration, stage: Stage) -> (Requests, Duration) {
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
        (len, now - since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::observation::Exchange;

    fn connection(port: u16) -> Connection {
        let [local, peer] = [1, port].map(|port| ([127, 0, 0, 1], port).into());
        Connection { local, peer, interface: 0 }
    }

    /// Adds a connection every 10 ms for two seconds; `state` gives each one's bytes unread and sent by age.
    fn probe(state: impl Fn(u16, Duration) -> (u32, u64)) -> (Probed, Duration) {
        let (mut probed, born) =
            (Probed::default(), |port: u16| Duration::from_millis(10) * port.into());
        for port in 1..=200 {
            let now = born(port);
            probed.add_new(&[(connection(port), now)], 5.0);
            let look_up = |id: Connection| {
                let age = now - born(id.peer.port());
                let (bytes_unread, bytes_sent) = state(id.peer.port(), age);
                let exchange = Exchange {
                    since_data_received: age,
                    bytes_received: 40,
                    data_segments_in: 1,
                    bytes_sent,
                    ..Exchange::default()
                };
                (id, Some(ConnectionState { phase: Phase::Open, bytes_unread, exchange }))
            };
            let states: Vec<_> = probed.due(now).into_iter().map(look_up).collect();
            assert!(states.len() <= MAX_PROBED);
            probed.update(now, &states);
        }
        (probed, born(200))
    }

    #[test]
    fn a_bounded_sample_measures_a_long_line() {
        let (probed, now) =
            probe(|_, age| if age < Duration::from_secs(1) { (40, 0) } else { (0, 1) });
        let (backlog, wait) = probed.waiting(now, Stage::Unread);
        assert!(
            (450.0..=560.0).contains(&backlog) && (900..=1100).contains(&wait.as_millis()),
            "{backlog:?} {wait:?}"
        );
    }

    #[test]
    fn requests_that_others_overtake_are_not_in_line() {
        for (held, stage) in [((40, 0), Stage::Unread), ((0, 0), Stage::Unanswered)] {
            let (probed, now) = probe(|port, _| if port % 3 == 0 { held } else { (0, 1) });
            assert!(probed.waiting(now, stage).1 <= Duration::from_millis(50));
        }
    }
}
