//! The laws, and what holds under either.

use std::time::Duration;

use super::{Decision, Situation, adaptive::Adaptive, ladder::Ladder};
use crate::{
    config,
    engine::{Capacity, memory::Learnt},
};

pub enum Law {
    Adaptive(Box<Adaptive>),
    Ladder(Ladder),
}

impl Law {
    pub fn new(law: config::Law, clock_step: Duration) -> Self {
        match law {
            config::Law::Adaptive => Self::Adaptive(Box::new(Adaptive::new(clock_step))),
            config::Law::Ladder => Self::Ladder(Ladder::default()),
        }
    }

    pub(in crate::engine) fn remember(&self, learnt: &mut Learnt) {
        if let Self::Adaptive(adaptive) = self {
            adaptive.remember(learnt);
        }
    }

    pub fn measured(&self) -> Option<Capacity> {
        match self {
            Self::Adaptive(adaptive) => adaptive.measured(),
            Self::Ladder(_) => None,
        }
    }

    pub(in crate::engine) fn resume(&mut self, learnt: &Learnt) {
        if let Self::Adaptive(adaptive) = self {
            adaptive.resume(learnt);
        }
    }

    pub fn decide(&mut self, now: Duration, situation: &Situation) -> Decision {
        let decision = match self {
            Self::Adaptive(adaptive) => adaptive.decide(situation),
            Self::Ladder(ladder) => ladder.decide(now, situation),
        };
        match situation.eviction.returns {
            Some((tier, rate)) if decision.gate.keep >= tier => {
                decision.pacing(tier, rate, &situation.signals.demand)
            }
            _ => decision,
        }
    }
}
