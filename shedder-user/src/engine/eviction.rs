//! When to close open connections, of which tier, and how many.

use std::time::Duration;

use shedder_common::Tier;

use super::{
    EvictionOrder, TICK,
    tuning::{PerSecond, Seconds, Share},
};
use crate::config::Rate;

/// Overload that must add up before the first connection is closed. A burst ends sooner.
const EVICTION_PATIENCE: Seconds = 0.4;
/// The time between rounds, in which the last one's effect shows.
pub const EVICTION_ROUND: Seconds = 0.1;
/// What a round closes of what the tier had at first: all of it within a second.
const EVICTION_SHARE: Share = 0.1;
/// Strain with nothing left to close, after which higher tiers may be refused.
const EVICTION_EXHAUSTED: Seconds = 0.8;
/// After a round the tier's new connections are refused for this long, or they would undo it.
const EMBARGO: Seconds = 1.0;
/// They then come back at this rate, which doubles at this interval so that strain has time to show.
const FIRST_RETURNS: PerSecond = 2.0;
const RETURNS_DOUBLE: Seconds = 2.0;
/// All are back once none has been refused for this long.
const ALL_BACK: Seconds = 3.0;

/// What eviction asks of the control law.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The lowest tier that must not be refused, because lower ones have connections left to close.
    pub shield: Tier,
    /// The tier being closed, and how fast it may come back. All at once, it would undo the closing.
    pub returns: Option<(Tier, Rate)>,
}

#[derive(Default)]
pub struct Eviction {
    /// Rises with strain and falls without it.
    strain: Seconds,
    /// Strain with nothing to close.
    fruitless: Seconds,
    /// For each tier, the open connections that could be closed.
    evictable: [usize; 4],
    /// The tier being closed and its round size.
    round: Option<EvictionOrder>,
    last_round: Duration,
    /// The lowest tier that was last seen to have connections to close.
    victim: Option<Tier>,
    /// The tier last closed, and when something was last refused since.
    returning: Option<(Tier, Duration)>,
}

impl Eviction {
    pub fn take_count(&mut self, evictable: [usize; 4]) {
        self.evictable = evictable;
    }

    /// Called on every tick. `kept` and the tiers above it are spared.
    pub fn step(
        &mut self,
        now: Duration,
        strained: bool,
        refused: bool,
        kept: Tier,
    ) -> Option<EvictionOrder> {
        let (tick, since) = (TICK.as_secs_f64(), |then| now.saturating_sub(then).as_secs_f64());
        let change = if strained { tick } else { -tick };
        self.strain = (self.strain + change).clamp(0.0, 2.0 * EVICTION_PATIENCE);
        let candidates =
            Tier::ALL.map(|tier| if tier > kept { self.evictable[tier.index()] } else { 0 });
        let lowest = Tier::ALL[1..].iter().copied().rfind(|tier| candidates[tier.index()] > 0);
        self.fruitless = if strained && lowest.is_none() { self.fruitless + tick } else { 0.0 };
        // Closed connections tend to come back, so the shield outlasts them while all is well.
        self.victim = lowest.or(self.victim.filter(|_| self.fruitless < EVICTION_EXHAUSTED));
        let returning =
            self.returning.map(|(tier, refused_at)| (tier, if refused { now } else { refused_at }));
        self.returning = returning.filter(|(_, refused_at)| since(*refused_at) < ALL_BACK);
        if self.strain == 0.0 {
            self.round = None;
        }
        if !strained || self.strain < EVICTION_PATIENCE || since(self.last_round) < EVICTION_ROUND {
            return None;
        }
        let tier = lowest?;
        let count = (candidates[tier.index()] as f64 * EVICTION_SHARE).ceil() as usize;
        let earlier = self.round.filter(|round| round.tier == tier).map_or(0, |round| round.count);
        self.round = Some(EvictionOrder { tier, count: count.max(earlier) });
        (self.last_round, self.returning) = (now, Some((tier, now)));
        self.round
    }

    pub fn terms(&self, now: Duration) -> Terms {
        let since = now.saturating_sub(self.last_round).as_secs_f64() - EMBARGO;
        let rate = if since < 0.0 { 0.0 } else { FIRST_RETURNS * (since / RETURNS_DOUBLE).exp2() };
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
            eviction.take_count(open);
            if let Some(order) = eviction.step(TICK * tick, true, false, Tier::P0) {
                assert!((TICK * tick).as_secs_f64() >= EVICTION_PATIENCE);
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
        eviction.take_count([0, 0, 0, 5]);
        assert!(
            (1..1000)
                .all(|tick| eviction.step(TICK * tick, tick % 30 < 10, false, Tier::P0).is_none())
        );
    }
}
