//! How long the head of a service's accept queues and UDP receive buffers has waited.
//!
//! The kernel gives only their length. They are first in, first out, so the head arrived when the
//! last that many arrivals began, and the XDP counters say when that was.

use std::{collections::VecDeque, time::Duration};

use super::demand::Demand;
use crate::engine::{
    Known, Unknown,
    observation::Endpoint,
    tuning::{FEW, NEARLY_FULL, Requests},
};

/// Ticks of arrivals kept to date the head of a queue: longer than any client waits.
const ARRIVAL_HISTORY: usize = 512;

/// The buffer space that the kernel charges for a datagram of ordinary size, and for the smallest.
const DATAGRAM_BYTES: f64 = 2048.0;
const LEAST_DATAGRAM_BYTES: f64 = 512.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Queue {
    pub wait: Duration,
    /// Connections in the accept queues.
    pub depth: f64,
    /// Those and the datagrams, and how many the kernel holds before it drops any, P0's too.
    pub len: Requests,
    pub room: Option<Requests>,
}

#[derive(Clone, Copy)]
struct Tick {
    start: Duration,
    end: Duration,
    /// Connections, and bytes of datagrams.
    arrived: [f64; 2],
    /// The mean cost of those connections.
    cost: f64,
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
        Self { history: VecDeque::new(), spells: Default::default(), queue: Err(Unknown::Pending) }
    }
}

impl QueueMeter {
    pub fn note_arrivals(&mut self, now: Duration, demand: &Demand) {
        let start = self.history.front().map_or(now, |last| last.end);
        self.history.truncate(ARRIVAL_HISTORY - 1);
        self.history.push_front(Tick {
            start,
            end: now,
            arrived: [demand.connections, demand.datagram_bytes as f64],
            cost: (demand.connected / demand.connections).max(1.0),
        });
    }

    pub fn observe(&mut self, now: Duration, endpoints: &Known<Vec<Endpoint>>) {
        if endpoints.is_err() {
            self.spells = Default::default();
        }
        self.queue = endpoints.as_ref().map_err(Clone::clone).map(|endpoints| {
            let [depth, bytes] = [true, false].map(|tcp| {
                endpoints
                    .iter()
                    .filter(|endpoint| endpoint.tcp == tcp)
                    .fold(0.0, |sum, endpoint| sum + f64::from(endpoint.queued))
            });
            let (accept_wait, datagram_wait) = (self.wait(now, 0, depth), self.wait(now, 1, bytes));
            // Datagrams are weighed as the connections that arrived with them, and at least by the packet.
            let since = now.saturating_sub(datagram_wait);
            let alongside: f64 =
                self.history.iter().map_while(|tick| share_after(tick, since)).sum();
            let len = self.work_of_last(depth)
                + alongside
                    .max((bytes / DATAGRAM_BYTES).min(2.0 * FEW))
                    .min(bytes / LEAST_DATAGRAM_BYTES);
            let fullest = fullest(endpoints);
            let listeners_room = endpoints
                .iter()
                .filter(|endpoint| endpoint.tcp)
                .map(|endpoint| f64::from(endpoint.room));
            let room =
                if fullest > 0.0 { Some(len / fullest) } else { listeners_room.reduce(f64::min) };
            Queue { wait: accept_wait.max(datagram_wait), depth, len, room }
        });
    }

    /// The work of the connections that arrived last.
    fn work_of_last(&self, connections: f64) -> f64 {
        let mut rest = connections;
        let extra = self.history.iter().map_while(|tick| {
            let part = (rest > 0.0).then(|| rest.min(tick.arrived[0]))?;
            rest -= part;
            Some(part * (tick.cost - 1.0))
        });
        connections + extra.sum::<f64>()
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

    /// Whether the kernel may have been dropping SYNs for want of room, since the last look.
    pub fn is_overflowing(&self, endpoints: &[Endpoint]) -> bool {
        fullest(endpoints) >= NEARLY_FULL
            || self
                .queue
                .as_ref()
                .is_ok_and(|queue| queue.room.is_some_and(|room| queue.len >= NEARLY_FULL * room))
    }

    pub fn reading(&self) -> Known<Queue> {
        self.queue.clone()
    }
}

fn fullest(endpoints: &[Endpoint]) -> f64 {
    endpoints.iter().map(|it| f64::from(it.queued) / f64::from(it.room.max(1))).fold(0.0, f64::max)
}

/// How many of a tick's connections arrived after `since`, or `None` if it ended before.
fn share_after(tick: &Tick, since: Duration) -> Option<f64> {
    let within = tick.end.checked_sub(since).filter(|within| !within.is_zero())?;
    Some(tick.arrived[0] * within.div_duration_f64(tick.end - tick.start).min(1.0))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::engine::{TICK, observation::Place};

    fn look(meter: &mut QueueMeter, tick: u32, arrivals: u32, queued: &[u32]) -> Queue {
        let mut demand = Demand::default();
        demand.connections = arrivals.into();
        meter.note_arrivals(TICK * tick, &demand);
        let endpoint =
            |(&queued, id)| Endpoint { id, place: Place::Port(80), tcp: true, queued, room: 100 };
        meter.observe(TICK * tick, &Ok(queued.iter().zip(1..).map(endpoint).collect()));
        meter.reading().unwrap()
    }

    #[test]
    fn connections_that_the_program_did_not_see_wait_from_when_they_were_first_seen() {
        let mut meter = QueueMeter::default();
        look(&mut meter, 0, 0, &[0]);
        let waits = [1, 2, 3].map(|tick| look(&mut meter, tick, 0, &[2]).wait);
        assert_eq!(waits, [Duration::ZERO, TICK, TICK * 2]);
    }

    #[test]
    fn the_fullest_listener_decides_whether_the_kernel_may_be_dropping() {
        let mut meter = QueueMeter::default();
        assert_eq!(look(&mut meter, 0, 0, &[50, 50]).depth, 100.0);
        assert!(!meter.is_overflowing(&[]));
        look(&mut meter, 1, 0, &[90, 80]);
        assert!(meter.is_overflowing(&[]));
    }

    proptest! {
        #![proptest_config(crate::engine::seeded())]

        #[test]
        fn the_wait_is_the_true_heads_to_within_a_tick(
            ticks in prop::collection::vec((0_u32..20, 0_usize..20), 1..200)
        ) {
            let (mut meter, mut line) = (QueueMeter::default(), VecDeque::new());
            look(&mut meter, 0, 0, &[0]);
            for (tick, (arrivals, departures)) in (1..).zip(ticks) {
                line.extend((0..arrivals).map(|_| tick));
                line.drain(..departures.min(line.len()));
                let wait = look(&mut meter, tick, arrivals, &[line.len() as u32]).wait;
                let least = line.front().map_or(Duration::ZERO, |head| TICK * (tick - head));
                prop_assert!(least <= wait && wait <= least + TICK, "{wait:?} for {least:?}");
            }
        }
    }
}
