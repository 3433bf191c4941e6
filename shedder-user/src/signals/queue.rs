//! How long the head of a service's accept queues and UDP receive buffers has waited.
//!
//! The kernel gives only their length. They are first in, first out, so the head arrived when the
//! last that many arrivals began, and the XDP counters say when that was.

use std::{collections::VecDeque, time::Duration};

use super::{Known, not_yet};
use crate::{
    control::{Backlog, Traffic},
    sockets::Socket,
};

/// Ticks of arrivals kept: about ten seconds.
const HISTORY: usize = 512;

#[derive(Clone, Copy, Debug, Default)]
pub struct Queue {
    pub wait: Duration,
    /// Connections in the accept queues.
    pub depth: f64,
    pub backlog: Backlog,
}

/// A listener, or a UDP socket.
#[derive(Clone, Copy, Debug)]
pub struct Door {
    pub tcp: bool,
    /// Connections, or bytes of buffer space.
    pub queued: u32,
    pub room: u32,
}

impl From<Socket> for Door {
    fn from(Socket { tcp, queued, room, .. }: Socket) -> Self {
        Self { tcp, queued, room }
    }
}

#[derive(Clone, Copy)]
struct Tick {
    start: Duration,
    end: Duration,
    /// Connections, and bytes of datagrams.
    arrived: [f64; 2],
}

/// When a queue was last seen empty, and first seen not to be.
#[derive(Clone, Copy, Default)]
struct Spell {
    empty_at: Option<Duration>,
    filled_at: Option<Duration>,
}

pub struct QueueMeter {
    history: VecDeque<Tick>,
    spells: [Spell; 2],
    queue: Known<Queue>,
}

impl Default for QueueMeter {
    fn default() -> Self {
        Self { history: VecDeque::new(), spells: Default::default(), queue: not_yet() }
    }
}

impl QueueMeter {
    pub fn note_arrivals(&mut self, now: Duration, traffic: &Traffic) {
        let start = self.history.front().map_or(now, |last| last.end);
        self.history.truncate(HISTORY - 1);
        self.history.push_front(Tick {
            start,
            end: now,
            arrived: [traffic.arrivals, traffic.datagram_bytes as f64],
        });
    }

    pub fn observe(&mut self, now: Duration, doors: Known<Vec<Door>>) {
        if doors.is_err() {
            self.spells = Default::default();
        }
        self.queue = doors.map(|doors| {
            let [depth, bytes] = [true, false].map(|tcp| {
                doors
                    .iter()
                    .filter(|door| door.tcp == tcp)
                    .fold(0.0, |sum, door| sum + f64::from(door.queued))
            });
            let (accept_wait, datagram_wait) = (self.wait(now, 0, depth), self.wait(now, 1, bytes));
            // Datagrams are weighed as the connections that arrived with them, and at least by the packet.
            let since = now.saturating_sub(datagram_wait);
            let alongside: f64 =
                self.history.iter().map_while(|tick| share_after(tick, since)).sum();
            let len = depth + alongside.max((bytes / 2048.0).min(8.0)).min(bytes / 512.0);
            let fullness = |door: &Door| f64::from(door.queued) / f64::from(door.room.max(1));
            let fullest = doors.iter().map(fullness).fold(0.0, f64::max);
            let listeners_room =
                doors.iter().filter(|door| door.tcp).map(|door| f64::from(door.room));
            let room =
                if fullest > 0.0 { Some(len / fullest) } else { listeners_room.reduce(f64::min) };
            Queue {
                wait: accept_wait.max(datagram_wait),
                depth,
                backlog: Backlog { len, room, counted: true },
            }
        });
    }

    fn wait(&mut self, now: Duration, kind: usize, queued: f64) -> Duration {
        let spell = &mut self.spells[kind];
        if queued == 0.0 {
            *spell = Spell { empty_at: Some(now), filled_at: None };
            return Duration::ZERO;
        }
        let filled_at = *spell.filled_at.get_or_insert(now);
        let mut rest = queued;
        let head_arrived = self.history.iter().find_map(|tick| {
            let share = rest / tick.arrived[kind];
            rest -= tick.arrived[kind];
            (share <= 1.0).then(|| tick.end - (tick.end - tick.start).mul_f64(share))
        });
        // Arrivals that XDP did not see, such as over loopback, leave only the spell to go by.
        let since_empty =
            head_arrived.filter(|at| spell.empty_at.is_some_and(|empty_at| *at >= empty_at));
        now.saturating_sub(
            since_empty.or(head_arrived.filter(|at| *at >= filled_at)).unwrap_or(filled_at),
        )
    }

    /// Whether the kernel may be dropping SYNs for want of room.
    pub fn is_overflowing(&self) -> bool {
        self.queue.as_ref().is_ok_and(|queue| queue.backlog.is_nearly_full())
    }

    pub fn has_backlog(&self) -> bool {
        self.spells.iter().any(|spell| spell.filled_at.is_some())
    }

    pub fn reading(&self) -> Known<Queue> {
        self.queue.clone()
    }
}

/// How many of a tick's connections arrived after `since`, or `None` if it ended before.
fn share_after(tick: &Tick, since: Duration) -> Option<f64> {
    let within = tick.end.checked_sub(since).filter(|within| !within.is_zero())?;
    Some(tick.arrived[0] * within.div_duration_f64(tick.end - tick.start).min(1.0))
}
