//! How much work is asked of a service, from the XDP counters and the timed requests.
//!
//! The unit is one request of the cheapest tier. A connection counts only as often as connections
//! in its tier complete their handshake.

use std::{array::from_fn, time::Duration};

use shedder_common::{
    classify::Marking,
    counters::{ServiceCounters, TierCounters, TierTurns, zip_words},
};

use super::average::{ArrivalRate, fade};
use crate::engine::{TICK, tuning::*};

/// What the timed requests add to the counters on one tick.
#[derive(Clone, Copy, Debug)]
pub struct Timed {
    /// For each tier, the requests that came over open connections and needed no token.
    pub later: [Requests; 4],
    /// Those that did need one.
    pub turns: [TierTurns; 4],
    /// What a request of each tier costs.
    pub costs: [Times; 4],
    /// How long an answer usually takes.
    pub response_time: Seconds,
    /// The variance of a request's cost, over the square of its mean.
    pub unevenness: Times,
    /// Whether requests wait and none is answered.
    pub is_stalled: bool,
    /// The most that capacity can be, going by how requests slow each other down.
    pub capacity_bound: Option<PerSecond>,
}

impl Default for Timed {
    fn default() -> Self {
        Self {
            later: [0.0; 4],
            turns: Default::default(),
            costs: [1.0; 4],
            response_time: 0.0,
            unevenness: ASSUMED_UNEVENNESS,
            is_stalled: false,
            capacity_bound: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct TierTraffic {
    attempts: ArrivalRate,
    turns: ArrivalRate,
    later: ArrivalRate,
    watched: f64,
    completed: f64,
}

impl TierTraffic {
    /// The share of admitted attempts that become connections. With nothing known it is 1.
    fn completion(&self) -> f64 {
        ((self.completed + 1.0) / (self.watched + 1.0)).min(1.0)
    }

    fn note_handshakes(&mut self, elapsed: Seconds, watched: f64, completed: f64) {
        let is_sparse = self.completed < COMPLETION_SAMPLE;
        let memory = if is_sparse { SPARSE_COMPLETION_MEMORY } else { COMPLETION_MEMORY };
        let kept = 1.0 - fade(elapsed, memory);
        self.watched = self.watched * kept + watched;
        self.completed = self.completed * kept + completed;
    }
}

/// The work of the last tick.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    /// The connections that reached the service, by number and by their work.
    pub connections: f64,
    pub connected: f64,
    /// The work that the gate let in: theirs, and that of turns.
    pub arrived: f64,
    /// What came over open connections without passing the gate.
    pub later: f64,
    /// All that was asked for the first time, admitted or not, and its variance by chance.
    pub asked: f64,
    pub variance: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Traffic {
    tiers: [TierTraffic; 4],
    /// The last totals, and when they were read.
    counted: Option<(Duration, ServiceCounters)>,
    /// Fading sums of the connections that reached the service, their costs, and those squared.
    admitted: [f64; 3],
    /// Likewise, of the work that did not pass the gate.
    ungated: f64,
    /// When a trusted source was last seen with a mark, and without one.
    pub marked_at: Option<Duration>,
    pub unmarked_at: Option<Duration>,
    /// The length of the last tick.
    pub elapsed: Seconds,
    pub work: Work,
    pub timed: Timed,
    /// Attempts that the gate turned down in the last tick, dry-run or not.
    pub refused: u64,
    /// Attempts from exempt sources in the last tick.
    pub exempt: u64,
    /// Receive buffer space that datagrams took in the last tick.
    pub datagram_bytes: u64,
}

impl Traffic {
    /// Takes in the counters' totals. `overflowing` says that the kernel was dropping SYNs itself,
    /// which must not be mistaken for a flood.
    pub fn observe(
        &mut self,
        now: Duration,
        totals: &ServiceCounters,
        timed: Timed,
        overflowing: bool,
    ) {
        let (elapsed, earlier) = match self.counted.replace((now, *totals)) {
            Some((then, earlier)) => (now.saturating_sub(then), earlier),
            None => (TICK, *totals),
        };
        let growth = zip_words(*totals, &earlier, u64::saturating_sub);
        let seen = |marking: Marking| (growth.markings[marking as usize] > 0).then_some(now);
        self.marked_at = seen(Marking::Trusted).or(self.marked_at);
        self.unmarked_at = seen(Marking::Missing).or(self.unmarked_at);
        let elapsed = elapsed.as_secs_f64().max(1e-6);
        (self.elapsed, self.timed, self.datagram_bytes) = (elapsed, timed, growth.datagram_bytes);
        (self.work, self.refused, self.exempt) = (Work::default(), 0, growth.exempt);
        let memory = DEMAND_MEMORY_RESPONSES * timed.response_time;
        self.admitted = self.admitted.map(|sum| sum * (1.0 - fade(elapsed, MIX_MEMORY)));
        self.ungated *= 1.0 - fade(elapsed, MIX_MEMORY);
        for (index, (tier, counts)) in self.tiers.iter_mut().zip(&growth.tiers).enumerate() {
            let TierCounters { admitted, shed, would_shed, retries, watched, completed, .. } =
                *counts;
            let passed = admitted + would_shed + if index == 0 { growth.exempt } else { 0 };
            let (cost, later) = (timed.costs[index], timed.later[index]);
            let turns = timed.turns[index];
            let (taken, turned_down) =
                (turns.admitted + turns.would_shed, turns.shed + turns.shed_again);
            self.refused += shed + would_shed + turned_down + turns.would_shed;
            tier.turns.add(elapsed, (taken + turned_down) as f64, memory);
            tier.attempts.add(elapsed, (passed + shed) as f64, memory);
            tier.later.add(elapsed, later, memory);
            if !overflowing {
                tier.note_handshakes(elapsed, watched as f64, completed as f64);
            }
            // Watched handshakes are counted; the rest, and datagrams, are estimated.
            let got_in = if overflowing && growth.datagram_bytes == 0 {
                (completed as f64 / watched.max(1) as f64).min(1.0)
            } else {
                tier.completion()
            };
            let connections = completed as f64 + passed.saturating_sub(watched) as f64 * got_in;
            let arrived = connections + taken as f64;
            let asked = (passed + shed).saturating_sub(retries) as f64 * tier.completion()
                + (taken + turned_down).saturating_sub(turns.again) as f64
                + later;
            self.work.connections += connections;
            self.work.connected += connections * cost;
            self.work.arrived += arrived * cost;
            self.work.later += later * cost;
            self.ungated += later * cost;
            self.work.asked += asked * cost;
            self.work.variance += asked * cost * cost;
            self.admitted = from_fn(|power| self.admitted[power] + arrived * cost.powi(power as _));
        }
    }

    /// For each tier, the work that one admitted attempt brings.
    pub fn attempt_costs(&self) -> [f64; 4] {
        from_fn(|tier| self.tiers[tier].completion() * self.timed.costs[tier])
    }

    /// The mean cost of the connections admitted lately.
    pub fn mean_cost(&self) -> Times {
        (self.admitted[1] / self.admitted[0]).max(1.0)
    }

    /// Whether most of the work that has reached the service lately did not pass the gate.
    pub fn is_mostly_ungated(&self) -> bool {
        self.ungated > self.admitted[1]
    }

    /// The size of the pieces that most of that work came in.
    pub fn grain(&self) -> Times {
        (self.admitted[2] / self.admitted[1]).max(1.0)
    }

    /// For each tier, the work a second that it and all higher tiers ask of the gate.
    pub fn demand(&self) -> [PerSecond; 4] {
        let costs = self.attempt_costs();
        cumulative(from_fn(|tier| {
            let TierTraffic { attempts, turns, .. } = &self.tiers[tier];
            attempts.get() * costs[tier] + turns.get() * self.timed.costs[tier]
        }))
    }

    /// Likewise, with what does not pass the gate.
    pub fn load(&self) -> [PerSecond; 4] {
        let later = from_fn(|tier| self.tiers[tier].later.get() * self.timed.costs[tier]);
        let (later, demand) = (cumulative(later), self.demand());
        from_fn(|tier| demand[tier] + later[tier])
    }
}

fn cumulative(by_tier: [f64; 4]) -> [f64; 4] {
    from_fn(|tier| by_tier[..=tier].iter().sum())
}
