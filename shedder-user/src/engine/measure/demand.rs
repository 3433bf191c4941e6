//! How many requests each tier asks of a service, and whether that is more than it used to.
//!
//! A connection counts as one request, but only as often as those in its tier complete their handshake.

use std::{array::from_fn, time::Duration};

use shedder_common::{
    classify::Marking,
    counters::{ServiceCounters, TierCounters, TierTurns, zip_words},
};

use super::average::{ArrivalRate, Ratio};
use crate::engine::tuning::*;

/// The requests of one tick that came over open connections, by tier.
#[derive(Clone, Copy, Debug, Default)]
pub struct OnOpen {
    /// Those that needed no token, and those that did.
    pub ungated: [Requests; 4],
    pub turns: [TierTurns; 4],
}

#[derive(Clone, Copy, Debug, Default)]
struct TierDemand {
    attempts: ArrivalRate,
    turns: ArrivalRate,
    ungated: ArrivalRate,
    load: ArrivalRate,
    /// The completed handshakes, over those that were watched.
    handshakes: Ratio,
    /// What it asked on the last tick for the first time, admitted or not, and what it usually does.
    asked: Requests,
    usual: Ratio,
    /// What it has asked beyond a clear rise.
    surplus: Requests,
    cost: Times,
}

impl TierDemand {
    /// The share of admitted attempts that become connections. With nothing known it is 1.
    fn completion(&self) -> Share {
        ((self.handshakes.above + 1.0) / (self.handshakes.below + 1.0)).min(1.0)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Demand {
    tiers: [TierDemand; 4],
    /// The last totals.
    counted: Option<ServiceCounters>,
    mean_cost: Ratio,
    /// What P0 and P1 have asked less than they used to, beyond a clear fall.
    shortfall: Requests,
    /// What was due in a silence, and has yet to come.
    withheld: Requests,
    /// When a trusted source was last seen with a mark, and without one.
    pub marked_at: Option<Duration>,
    pub unmarked_at: Option<Duration>,
    // The rest is of the last tick.
    pub elapsed: Seconds,
    /// The connections that reached the service.
    pub connections: Requests,
    /// Their work.
    pub connected: Requests,
    /// That, and the work of the requests that came over open ones.
    pub arrived: Requests,
    /// The part of that which only a dry run let in.
    pub spared: Requests,
    /// The work asked for the first time, admitted or not: by new connections, and over open ones.
    pub asked_work: [Requests; 2],
    /// What the gate turned down, dry-run or not.
    pub refused: u64,
    /// Attempts from exempt sources.
    pub exempt: u64,
    /// Receive buffer space that datagrams took.
    pub datagram_bytes: u64,
}

impl Demand {
    /// Takes in the counters' totals, and averages over `window`. `is_overflowing` says that the
    /// kernel was dropping SYNs itself, which must not be mistaken for a flood.
    pub fn observe(
        &mut self,
        (now, elapsed, window): (Duration, Seconds, Seconds),
        totals: &ServiceCounters,
        (on_open, costs): (OnOpen, [Times; 4]),
        is_overflowing: bool,
    ) {
        let earlier = self.counted.replace(*totals).unwrap_or(*totals);
        let growth = zip_words(*totals, &earlier, u64::saturating_sub);
        let seen = |marking: Marking| (growth.markings[marking as usize] > 0).then_some(now);
        self.marked_at = seen(Marking::Trusted).or(self.marked_at);
        self.unmarked_at = seen(Marking::Missing).or(self.unmarked_at);
        (self.elapsed, self.exempt, self.datagram_bytes) =
            (elapsed, growth.exempt, growth.datagram_bytes);
        (self.connections, self.connected, self.arrived, self.refused) = (0.0, 0.0, 0.0, 0);
        (self.spared, self.asked_work) = (0.0, [0.0; 2]);
        for (index, (tier, counts)) in self.tiers.iter_mut().zip(&growth.tiers).enumerate() {
            let TierCounters { admitted, shed, would_shed, retries, watched, completed, .. } =
                *counts;
            let passed = admitted + would_shed + if index == 0 { growth.exempt } else { 0 };
            let (turns, ungated) = (on_open.turns[index], on_open.ungated[index]);
            let (taken, turned_down) =
                (turns.admitted + turns.would_shed, turns.shed + turns.shed_again);
            self.refused += shed + would_shed + turned_down + turns.would_shed;
            tier.turns.add(elapsed, (taken + turned_down) as f64, window);
            tier.attempts.add(elapsed, (passed + shed) as f64, window);
            tier.ungated.add(elapsed, ungated, window);
            if !is_overflowing {
                // Each completed handshake fades the rest too, so that a busy tier follows a flood's start.
                let windows = (completed as f64 / (2.0 * RATE_SAMPLE))
                    .clamp(elapsed / LONGEST_AVERAGE, elapsed / HORIZON);
                tier.handshakes.add(completed as f64, watched as f64, windows);
            }
            // Watched handshakes are counted; the rest, and datagrams, are estimated.
            let got_in = if is_overflowing && growth.datagram_bytes == 0 {
                (completed as f64 / watched.max(1) as f64).min(1.0)
            } else {
                tier.completion()
            };
            let connections = completed as f64 + passed.saturating_sub(watched) as f64 * got_in;
            tier.cost = costs[index];
            self.connections += connections;
            self.connected += connections * tier.cost;
            self.arrived += (connections + taken as f64 + ungated) * tier.cost;
            let spared = would_shed as f64 * got_in;
            self.spared += (spared + turns.would_shed as f64) * tier.cost;
            let count = connections + taken as f64 + ungated;
            self.mean_cost.add(count * tier.cost, count, elapsed / window / 4.0);
            let new = (passed + shed).saturating_sub(retries) as f64 * tier.completion();
            tier.asked = new + (taken + turned_down).saturating_sub(turns.again) as f64 + ungated;
            self.asked_work[0] += new * tier.cost;
            self.asked_work[1] += (tier.asked - new) * tier.cost;
            tier.load.add(elapsed, tier.asked, window);
        }
        self.note_surges();
        let missing = self.tiers[..2]
            .iter()
            .map(|tier| NEARLY_FULL * tier.usual.get().unwrap_or(0.0) * elapsed - tier.asked);
        self.shortfall = (self.shortfall + missing.sum::<f64>()).clamp(0.0, 2.0 * RATE_SAMPLE);
    }

    /// What only makes up for a silence is no surge: a stall on the way, or of this host, dammed it up.
    fn note_surges(&mut self) {
        let (elapsed, asked) = (self.elapsed, self.asked());
        let usual: PerSecond = self.tiers.iter().filter_map(|tier| tier.usual.get()).sum();
        let made_up = if self.withheld > SURGE_EVIDENCE { asked.min(self.withheld) } else { 0.0 };
        let kept = if asked == 0.0 { 1.0 } else { (-elapsed / HORIZON).exp() };
        self.withheld =
            (kept * (self.withheld + usual * elapsed - asked)).clamp(0.0, TREND_WINDOW * usual);
        let new_share = 1.0 - made_up / asked.max(f64::MIN_POSITIVE);
        for tier in &mut self.tiers {
            let allowed = SURGE * (tier.usual.above + tier.usual.above.sqrt() + 1.0)
                / tier.usual.below.max(elapsed);
            let most = SURGE_EVIDENCE + SURGE_EVIDENCE.max(allowed * HORIZON);
            tier.surplus =
                (tier.surplus + new_share * tier.asked - allowed * elapsed).clamp(0.0, most);
        }
    }

    /// Whether P0 and P1 get fewer requests in as a lower tier surges. Clients with a pool do that when answers
    /// are slow: their queue is on their own side.
    pub fn is_crowded_out(&self) -> bool {
        self.shortfall > RATE_SAMPLE && self.surging()[2..].contains(&true)
    }

    /// Takes the last tick for a usual one.
    pub fn learn(&mut self) {
        for tier in &mut self.tiers {
            tier.usual.add(tier.asked, self.elapsed, self.elapsed / BASELINE_WINDOW);
        }
    }

    /// For each tier, whether it asks clearly more than it used to.
    pub fn surging(&self) -> [bool; 4] {
        self.tiers.each_ref().map(|tier| tier.surplus >= SURGE_EVIDENCE)
    }

    /// Likewise, but not where that is dwarfed by the rise of the whole. Such a tier is part of a rush,
    /// and has not begun to ask for something else.
    pub fn surging_alone(&self) -> [bool; 4] {
        let usual = self.tiers.map(|tier| tier.usual.get().unwrap_or(0.0) + LEAST_RATE);
        let load = self.tiers.map(|tier| tier.load.get());
        let (rise, surging) =
            (load.iter().sum::<f64>() / usual.iter().sum::<f64>(), self.surging());
        from_fn(|tier| surging[tier] && SPIKE * load[tier] > rise * usual[tier])
    }

    pub fn usual(&self) -> PerSecond {
        self.tiers.iter().filter_map(|tier| Some(tier.usual.get()? * tier.cost)).sum()
    }

    /// Carries on from a usual rate, which the tiers share in these proportions.
    pub fn resume(&mut self, usual: PerSecond, shares: [f64; 4]) {
        for (tier, share) in self.tiers.iter_mut().zip(shares) {
            let rate = usual * share / shares.iter().sum::<f64>().max(f64::MIN_POSITIVE);
            tier.usual = Ratio { above: rate * LONGEST_AVERAGE, below: LONGEST_AVERAGE };
        }
    }

    /// The mean cost of the requests admitted of late.
    pub fn mean_cost(&self) -> Times {
        self.mean_cost.get().unwrap_or(1.0).max(1.0)
    }

    pub fn asked(&self) -> Requests {
        self.tiers.iter().map(|tier| tier.asked).sum()
    }

    /// For each tier, the requests that one admitted attempt brings.
    pub fn completions(&self) -> [Share; 4] {
        self.tiers.each_ref().map(TierDemand::completion)
    }

    /// For each tier, the requests a second that it and all higher tiers ask of the gate.
    pub fn gated(&self) -> [PerSecond; 4] {
        self.cumulative(|tier| tier.attempts.get() * tier.completion() + tier.turns.get())
    }

    /// Likewise, of those that do not pass the gate.
    pub fn ungated(&self) -> [PerSecond; 4] {
        self.cumulative(|tier| tier.ungated.get())
    }

    /// Both together, leaving out retransmissions.
    pub fn load(&self) -> [PerSecond; 4] {
        self.cumulative(|tier| tier.load.get())
    }

    fn cumulative(&self, rate: impl Fn(&TierDemand) -> PerSecond) -> [PerSecond; 4] {
        from_fn(|tier| self.tiers[..=tier].iter().map(|it| rate(it) * it.cost).sum())
    }
}
