//! Turning a rate into the settings of the kernel's token bucket.

use shedder_common::{Tier, gate::Meter};

use super::{ceiling::Limit, decision::Situation};
use crate::engine::{estimators::Traffic, tuning::*};

fn nanos(seconds: Seconds) -> u32 {
    (seconds * 1e9).clamp(1.0, 4e9) as u32
}

/// Spends `rate` on the tiers down to `keep`, the higher first. Those down to `assured` always get in.
/// If all of them fit, even the lowest has room for its chance bursts.
pub(super) fn rationing(
    rate: PerSecond,
    (assured, keep): (Tier, Tier),
    all_fit: bool,
    &Situation { service, traffic, .. }: &Situation,
    clock_step: Seconds,
) -> Meter {
    if assured == keep {
        return Meter::default();
    }
    let token = 1.0 / rate.max(LEAST_RATE);
    let costliest = traffic.timed.costs[..=keep.index()].iter().copied().fold(1.0, f64::max);
    let base = (BURST_CLOCK_STEPS * clock_step).max(token);
    let longest_lead = LONGEST_LEAD.max(2.0 * traffic.timed.response_time);
    let lead = (BURST_CLOCK_STEPS * clock_step).max((TIER_LEAD + costliest) * token);
    // A tier's quiet sources stand before its heavy ones, and still behind the next tier up.
    let quiet_lead = f64::from(service.fair_share) * (QUIET_LEAD * lead).min(longest_lead);
    let lead = lead.min(longest_lead) + quiet_lead;
    let mut allowance_ns = [nanos(RETRY_BURST * base); 5];
    for tier in Tier::ALL {
        let ranks_above_keep = keep.index().saturating_sub(tier.index()) as f64;
        let leads = ranks_above_keep.max(if all_fit { FITTING_LEAD } else { 0.0 });
        allowance_ns[tier.index()] =
            if tier <= assured { Meter::UNLIMITED } else { nanos(base + leads * lead) };
    }
    Meter {
        cost_ns: traffic.attempt_costs().map(|cost| nanos(token * cost)),
        turn_cost_ns: traffic.timed.costs.map(|cost| nanos(token * cost)),
        quiet_lead_ns: (quiet_lead * 1e9) as u32,
        allowance_ns,
        max_debt_ns: nanos(base + Tier::ALL.len() as f64 * lead),
        ..Meter::default()
    }
}

/// Admits everything below a ceiling. Only completed handshakes pay, so a flood cannot reach it.
pub(super) fn capping(
    Limit { rate, burst }: Limit,
    traffic: &Traffic,
    clock_step: Seconds,
) -> Meter {
    let base = (burst / rate).max(BURST_CLOCK_STEPS * clock_step);
    // A share of the burst sets each tier apart from the next.
    let allowance = |ranks_above_p3: f64| nanos(base * (1.0 + CEILING_LEAD * ranks_above_p3));
    let cost_ns = traffic.timed.costs.map(|cost| nanos(cost.round() / rate));
    Meter {
        cost_ns,
        turn_cost_ns: cost_ns,
        quiet_lead_ns: 0,
        allowance_ns: [3.0, 2.0, 1.0, 0.0, 0.0].map(allowance),
        max_debt_ns: allowance(3.0),
        pays_on_completion: 1,
    }
}
