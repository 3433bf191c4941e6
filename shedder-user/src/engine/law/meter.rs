//! Turning a rate into the settings of the kernel's token bucket.

use shedder_common::{Tier, gate::Meter};

use super::{ceiling::Limit, decision::Situation};
use crate::engine::tuning::*;

/// The bucket's clock moves in steps, so even the lowest tier's burst must cover this many.
const CLOCK_STEPS: Times = 2.0;
/// P3's retransmissions get this share of its burst, and so stand behind its first attempts.
const RETRY_SHARE: Share = 0.25;

fn nanos(seconds: Seconds) -> u32 {
    (seconds * 1e9).clamp(1.0, 4e9) as u32
}

/// Spends `rate` on the tiers down to `keep`, the higher first. Those down to `assured` always get in.
pub(super) fn rationing(
    rate: PerSecond,
    (assured, keep): (Tier, Tier),
    situation: &Situation,
    clock_step: Seconds,
) -> Meter {
    if assured == keep {
        return Meter::default();
    }
    let demand = &situation.signals.demand;
    let rate = rate - demand.gated()[assured.index()];
    let token = 1.0 / rate.max(LEAST_RATE);
    let base = (CLOCK_STEPS * clock_step).max(token);
    // P0 waits behind what the others take at once.
    let longest_lead = situation.max_wait() / 2.0;
    let lead = (CLOCK_STEPS * clock_step).max(TIER_LEAD * token);
    // A tier's quiet sources stand before its heavy ones, and still behind the next tier up.
    let quiet_lead = f64::from(situation.service.fair_share) * (2.0 * lead).min(longest_lead);
    let lead = lead.min(longest_lead) + quiet_lead;
    let mut allowance_ns = [nanos(RETRY_SHARE * base); 5];
    for tier in Tier::ALL {
        let leads = keep.index().saturating_sub(tier.index()) as f64;
        allowance_ns[tier.index()] =
            if tier <= assured { Meter::UNLIMITED } else { nanos(base + leads * lead) };
    }
    let metered_above = (keep.index() - assured.index() - 1) as f64;
    let pays = |tier: usize| u32::from(tier > assured.index());
    let costs = situation.signals.requests.costs();
    let completions = demand.completions();
    Meter {
        cost_ns: std::array::from_fn(|tier| {
            pays(tier) * nanos(token * costs[tier] * completions[tier])
        }),
        turn_cost_ns: std::array::from_fn(|tier| pays(tier) * nanos(token * costs[tier])),
        quiet_lead_ns: (quiet_lead * 1e9) as u32,
        allowance_ns,
        max_debt_ns: nanos(base + token * costs[keep.index()] + metered_above * lead + quiet_lead),
        ..Meter::default()
    }
}

/// Admits everything below a ceiling. A first attempt pays only with its handshake, so a flood cannot reach it.
pub(super) fn capping(
    Limit { rate, burst }: Limit,
    costs: [Times; 4],
    clock_step: Seconds,
) -> Meter {
    let base = (burst / rate).max(CLOCK_STEPS * clock_step);
    // What a stall dammed up comes at once too, so P1 has far more room.
    let allowance_ns =
        [FEW, SPIKE, 1.0 + ALIKE_SHARE, 1.0, RETRY_SHARE].map(|bursts| nanos(bursts * base));
    let cost_ns = costs.map(|cost| nanos(cost.round() / rate));
    Meter {
        cost_ns,
        turn_cost_ns: cost_ns,
        allowance_ns,
        max_debt_ns: allowance_ns[0],
        pays_on_completion: 1,
        ..Meter::NONE
    }
}
