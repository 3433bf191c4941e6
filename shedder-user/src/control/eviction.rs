//! When to close open connections, of which tier, and how many.

use std::time::Duration;

use shedder_common::Tier;

use super::TICK;
use crate::config::Rate;

/// Strain that must add up before the first connection is closed.
const SUSTAINED: Duration = Duration::from_millis(400);
/// The time between rounds, each of which closes this share of what the tier had at first.
const ROUND: Duration = Duration::from_millis(100);
const ROUND_SHARE: f64 = 0.1;
/// Strain with nothing left to close, after which higher tiers may be refused.
const EXHAUSTED: Duration = Duration::from_millis(800);

/// After a round, the tier's new connections are refused for this long. Then they are let back in at a
/// rate that starts here and doubles at this interval, until none has been refused for a while.
const EMBARGO: Duration = Duration::from_secs(1);
const FIRST_RETURNS: Rate = Rate(2.0);
const DOUBLING: Duration = Duration::from_secs(2);
const ALL_BACK: Duration = Duration::from_secs(3);

/// What eviction asks of the control law.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The lowest tier that must not be refused, because lower ones have connections left to close.
    pub shield: Tier,
    /// The tier being closed, and how fast it may come back. All at once, it would undo the closing.
    pub returns: Option<(Tier, Rate)>,
}

impl Terms {
    pub const NONE: Self = Self { shield: Tier::P0, returns: None };
}

/// Close `count` connections of `tier`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Order {
    pub tier: Tier,
    pub count: usize,
}

#[derive(Default)]
pub struct Eviction {
    /// Rises with strain and falls without it.
    strain: Duration,
    fruitless: Duration,
    /// The tier being closed and its round size.
    round: Option<Order>,
    last_round: Duration,
    /// The lowest tier that was last seen to have connections to close.
    victim: Option<Tier>,
    /// The tier last closed, and when something was last refused since.
    returning: Option<(Tier, Duration)>,
}

impl Eviction {
    /// Called on every tick. `candidates` counts the open connections of each tier that may be closed.
    pub fn step(
        &mut self,
        now: Duration,
        strained: bool,
        refused: bool,
        candidates: [usize; 4],
    ) -> Option<Order> {
        self.strain = if strained {
            (self.strain + TICK).min(SUSTAINED * 2)
        } else {
            self.strain.saturating_sub(TICK)
        };
        let lowest = Tier::ALL[1..].iter().copied().rfind(|tier| candidates[tier.index()] > 0);
        self.fruitless =
            if strained && lowest.is_none() { self.fruitless + TICK } else { Duration::ZERO };
        // Closed connections tend to come back, so the shield outlasts them while all is well.
        self.victim = lowest.or(self.victim.filter(|_| self.fruitless < EXHAUSTED));
        let returning =
            self.returning.map(|(tier, refused_at)| (tier, if refused { now } else { refused_at }));
        self.returning = returning
            .filter(|(_, refused_at)| now - *refused_at < ALL_BACK && self.victim.is_some());
        if self.strain.is_zero() {
            self.round = None;
        }
        if !strained || self.strain < SUSTAINED || now - self.last_round < ROUND {
            return None;
        }
        let tier = lowest?;
        let count = (candidates[tier.index()] as f64 * ROUND_SHARE).ceil() as usize;
        let earlier = self.round.filter(|round| round.tier == tier).map_or(0, |round| round.count);
        self.round = Some(Order { tier, count: count.max(earlier) });
        (self.last_round, self.returning) = (now, Some((tier, now)));
        self.round
    }

    pub fn terms(&self, now: Duration) -> Terms {
        let rate = match (now - self.last_round).checked_sub(EMBARGO) {
            Some(since) => FIRST_RETURNS.0 * since.div_duration_f64(DOUBLING).min(30.0).exp2(),
            None => 0.0,
        };
        Terms {
            shield: self.victim.map_or(Tier::P0, |victim| Tier::ALL[victim.index() - 1]),
            returns: self.returning.map(|(tier, _)| (tier, Rate(rate))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn closes_the_lowest_tier_first_and_gradually_and_then_drops_the_shield() {
        let (mut eviction, mut open) = (Eviction::default(), [9, 0, 20, 100]);
        let mut orders = Vec::new();
        for tick in 1..300 {
            if let Some(order) = eviction.step(TICK * tick, true, false, open) {
                assert!(TICK * tick >= SUSTAINED);
                let Terms { shield, returns } = eviction.terms(TICK * tick);
                assert!(
                    shield < order.tier
                        && shield > Tier::P0
                        && returns == Some((order.tier, Rate(0.0)))
                );
                open[order.tier.index()] -= order.count;
                orders.push((order.tier, order.count));
            }
        }
        assert_eq!(orders, [[(Tier::P3, 10); 10], [(Tier::P2, 2); 10]].concat());
        assert_eq!(eviction.terms(TICK * 300).shield, Tier::P0);
    }

    #[test]
    fn brief_strain_closes_nothing() {
        let mut eviction = Eviction::default();
        assert!(
            (1..1000).all(|tick| eviction
                .step(TICK * tick, tick % 30 < 10, false, [0, 0, 0, 5])
                .is_none())
        );
    }
}
