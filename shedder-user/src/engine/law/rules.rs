//! Telling an overload from what looks like one.
//!
//! A backlog alone proves nothing: a stall, a slow dependency, long polls and chance all make one.

use super::subject::Subject;
use crate::engine::{
    Rule,
    measure::{Backlog, Demand, Flow, Window},
    tuning::*,
};

/// The first rule that holds. `capacity` is the most that the service is known to manage.
pub(super) fn overload(
    subject: &Subject,
    demand: &Demand,
    capacity: Option<PerSecond>,
) -> Option<Rule> {
    let backlog = subject.backlog;
    if backlog.standing_for == 0.0 || subject.trigger == f64::MAX {
        return None;
    }
    let is_surge = demand.surging().contains(&true);
    let is_answering = backlog.is_swamped
        || backlog.silent_for * demand.usual() < FEW * backlog.request_weight
            && !backlog.is_stalled();
    let expected = capacity.unwrap_or(f64::MAX).min(BEATEN * backlog.proven.max(demand.usual()));
    let (share, arriving, draining) =
        (backlog.line_share(), arrival_rate(subject), drain_rate(subject, expected));
    // The rate at which the line would drain at best, and at worst if nothing is wrong but the load.
    let at_best = capacity.map_or(f64::MAX, |capacity| draining.max(share * capacity));
    let at_worst = draining.max(share * (demand.usual() / SPIKE).max(subject.least_capacity));

    let is_spike = arriving > SPIKE * at_best && is_too_long(subject, at_best, subject.trigger);
    let is_late = subject.is_late || subject.seems_late && arriving > STEEP * at_worst;
    // A queue that grows slowly may be chance, and there is time to see.
    let longest = subject.trigger / if arriving > SURGE * draining { 1.0 } else { TRIGGER_SHARE };
    let rules = [
        (Rule::Spike, is_surge && is_spike),
        (
            Rule::Surge,
            is_surge && is_answering && is_late && is_too_long(subject, at_worst, subject.trigger),
        ),
        (
            Rule::Backlog,
            is_answering
                && !subject.is_catching_up
                && is_queue(subject)
                && is_too_long(subject, draining, longest),
        ),
        (Rule::Collapse, is_collapse(subject)),
    ];
    rules.into_iter().find_map(|(rule, holds)| holds.then_some(rule))
}

/// Clients are read and give up, and nobody is answered. Only refusing can show whether the server is working for
/// those who left, and it costs these clients nothing.
fn is_collapse(subject: &Subject) -> bool {
    let backlog = subject.backlog;
    let patience = if subject.has_baseline { LONGEST_STALL } else { HORIZON };
    let Flow { joined, lost, .. } = backlog.window(patience).whole;
    !subject.is_unread
        && backlog.silent_for >= patience
        && lost >= (RATE_SAMPLE * backlog.request_weight).max(joined / 2.0)
}

/// The rate at which the line drains. `expected` counts for a few answers, since a queue forms just
/// when answers happen to be slow.
fn drain_rate(&Subject { backlog, .. }: &Subject, expected: PerSecond) -> PerSecond {
    let Window { whole, late, .. } = backlog.episode();
    let prior = RATE_SAMPLE / 2.0 * backlog.request_weight;
    let prior_time = prior / (expected * backlog.line_share()).max(LEAST_RATE);
    let rate = |it: Flow| (it.served.max(0.0) + prior) / (it.seconds + prior_time);
    rate(whole).max(rate(late))
}

/// The least that the rate of arrivals can have been since the queue formed.
fn arrival_rate(&Subject { backlog, .. }: &Subject) -> PerSecond {
    let Window { whole, late, .. } = backlog.episode();
    let least = |it: Flow| {
        let joined = it.joined - it.bypassed;
        (joined - NEARLY_FULL * chance(joined, backlog.request_weight)) / it.seconds
    };
    least(whole).max(least(late))
}

/// Whether a request that comes now will wait longer than `most`, if the line drains at `rate`.
fn is_too_long(subject: &Subject, rate: PerSecond, most: Seconds) -> bool {
    let &Subject { backlog, room, .. } = subject;
    let (growth, weight) = (backlog.growth, backlog.request_weight);
    // What a stall left behind counts only once the queue has clearly grown since.
    let believed = growth + weight + SPIKE * (growth - RATE_SAMPLE * weight).max(0.0);
    let queued = (backlog.wait_at(rate) * rate).min(believed);
    // A steep spike will have queued this much more before a cut can take effect.
    let coming = (HORIZON * (arrival_rate(subject) - SPIKE * rate).max(0.0)).min(SURGE * queued);
    let is_full = room.is_some_and(|room| backlog.queued() + coming >= NEARLY_FULL * room);
    queued >= FEW * weight && queued + coming >= most * rate || is_full && growth >= FEW
}

/// Whether what the service answers has waited long, and it does not catch up. One that has only
/// become slower answers ever more, and requests that hang hold up no others.
pub(super) fn is_queue(&Subject { backlog, is_conclusive, trigger, room, .. }: &Subject) -> bool {
    let Window { whole, early, late } = backlog.window(backlog.moving_for);
    let weight = backlog.request_weight;
    let has_waited = late.mean_stay() - backlog.usual_time >= TELLING_SHARE * trigger
        || room.is_some_and(|room| backlog.queued() >= NEARLY_FULL * room);
    let has_lasted = whole.seconds >= TREND_WINDOW.max(FEW * backlog.usual_time)
        && whole.seconds >= (2.0 * late.mean_stay()).min(LONGEST_AVERAGE + TREND_WINDOW);
    let answers_no_more = early.served.min(late.served) >= 2.0 * FEW * weight
        && late.served - early.served
            <= chance(whole.served, weight).max(ALIKE_SHARE * whole.served) / 2.0;
    let keeps_growing = late.mean_stay() > (1.0 + ALIKE_SHARE) * early.mean_stay()
        && backlog.growth >= RATE_SAMPLE * weight
        && late.excess() >= TELLING_SHARE * early.excess()
        && late.excess() >= chance(late.joined - late.bypassed, weight);
    has_waited
        && late.served >= FEW * weight
        && (is_conclusive && late.excess() > -weight
            || has_lasted && answers_no_more && keeps_growing)
}

/// Whether the backlog has neither grown nor drained for these `seconds`, and they are enough to tell.
pub(super) fn is_settled(&Subject { backlog, .. }: &Subject, seconds: Seconds) -> bool {
    let Window { whole, early, late } = backlog.window(seconds);
    let (answered, weight) = (whole.answered(), backlog.request_weight);
    let noise = chance(answered, weight);
    // Requests that hang hold up no others.
    let is_passed = whole.mean_stay() < backlog.wait_at(backlog.throughput()) / 4.0;
    seconds >= settling_time(backlog)
        && early.answered().min(late.answered()) >= FEW * weight
        && (early.mean_stay() - late.mean_stay()).abs() <= whole.mean_stay() * noise / answered
        && (whole.excess().abs() <= noise || is_passed)
}

/// The least time over which a backlog can be seen to have settled.
pub(super) fn settling_time(backlog: &Backlog) -> Seconds {
    let stay = backlog.window(backlog.averaging_time()).whole.mean_stay();
    TREND_WINDOW.max(backlog.averaging_time()).max(stay) + stay / 4.0
}

/// How far a count of random events may be from its mean.
fn chance(count: Requests, request_weight: Times) -> Requests {
    SIGMAS * (count.max(0.0) * request_weight).sqrt()
}
