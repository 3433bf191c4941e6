//! Counting the requests in flight, a step at a time, and learning what is usual from the calm steps.

use super::{Context, Count, InFlight};
use crate::engine::{
    measure::{history::Flow, utilisation::Step},
    request::RequestEvent,
    tuning::*,
};

/// Enough for the longest calm tick.
const MOST_STEPS: f64 = 25.0;

impl InFlight {
    /// Goes through a long tick in usual ones, so that its length changes nothing.
    pub(super) fn replay(&mut self, events: &[RequestEvent], now: Seconds, elapsed: Seconds) {
        let (mut events, mut whole) = (events.iter().peekable(), Flow::default());
        self.steps.clear();
        let steps = (elapsed / TICK.as_secs_f64()).clamp(1.0, MOST_STEPS).floor();
        for left in (0..steps as u32).rev() {
            let ago = elapsed * f64::from(left) / steps;
            let is_by =
                |end: Seconds, event: &RequestEvent| left == 0 || event.at.as_secs_f64() <= end;
            let is_news_near =
                events.peek().is_some_and(|it| is_by(now - ago + elapsed / steps, it));
            if left > 0 && self.backlog.len == 0.0 && !is_news_near {
                continue;
            }
            self.now = now - ago;
            self.tick = Flow { seconds: elapsed - ago - whole.seconds, ..Flow::default() };
            while let Some(event) = events.next_if(|it| is_by(now - ago, it)) {
                self.hear(event);
            }
            self.record_backlog();
            self.learn();
            whole = whole + self.tick;
            self.steps.push(Step {
                end: self.now,
                seconds: self.tick.seconds,
                len: self.backlog.len,
            });
        }
        self.backlog.last_tick = whole;
    }

    /// Looks at each request that is counted. One that is overdue is a long poll, or its answer comes too late anyway.
    fn count(&mut self) -> Count {
        let (mut count, mut first_counted) = (Count::default(), None);
        let are_waiting = self.overtaking.are_waiting();
        let mut open = std::mem::take(&mut self.open);
        for (id, request) in open.range_mut(self.counted_from..).filter(|(_, it)| it.is_counted) {
            let (tier, age) = (request.tier, self.now - request.asked);
            let own_time = self.own_time(tier);
            self.note_wait(request, age);
            self.overtaking.note_wait(tier, request.asked, &mut request.starvation, &self.baseline);
            if !request.is_passed && self.overtaking.has_passed(request.asked, own_time) {
                request.is_passed = true;
                // A long poll has had its turn.
                let served = f64::from(!are_waiting[tier]) * request.work;
                self.tick.served += served;
                self.tick.stayed += served * age;
                self.usual_time.add(served * age.min(own_time), served, 0.0);
            }
            request.is_parked = request.is_passed && !are_waiting[tier];
            // While the law drains a queue, it must see all of it.
            let is_in_queue = self.context.is_engaged && !request.is_passed;
            if age > own_time + self.max_wait() && !is_in_queue {
                self.drop_out(request, true);
                self.overtaking.note_end(tier);
                self.upper_losses += f64::from(tier < 2 && !request.is_parked && !request.gave_up);
                continue;
            }
            first_counted = first_counted.or(Some(*id));
            *if request.is_passed { &mut count.passed[tier] } else { &mut count.in_line } +=
                request.work;
        }
        let next = open.last_key_value().map_or(self.counted_from, |(id, _)| id + 1);
        (self.open, self.counted_from) = (open, first_counted.unwrap_or(next));
        count
    }

    fn record_backlog(&mut self) {
        let Context { is_surging, is_engaged, .. } = self.context;
        self.overtaking.begin_tick(&self.baseline);
        let (were_waiting, was_starving) =
            (self.overtaking.are_waiting(), self.overtaking.is_starving);
        let count = self.count();
        self.lateness.end_tick();
        let may_judge = self.baseline.seconds > 2.0 * self.longest_stay();
        self.overtaking.end_tick((self.now, self.tick.seconds), may_judge, is_surging, is_engaged);

        let windows = self.tick.seconds / self.backlog.averaging_time();
        self.usual_time.add(0.0, 0.0, windows);
        self.work.add(0.0, 0.0, windows);
        self.backlog.usual_time = self.usual_time.get().unwrap_or(self.baseline.response_time);
        self.backlog.request_weight = self.work.get().unwrap_or(1.0).max(self.sampling_weight());
        // Those that are newly taken to wait add to the backlog's growth, though they did not join on this tick.
        let (len, len_as_before) =
            (count.waiting(self.overtaking.are_waiting()), count.waiting(were_waiting));
        self.backlog.growth = (self.backlog.growth + len - len_as_before).max(0.0);
        if self.overtaking.is_starving && !was_starving {
            self.backlog.moving_for = 0.0;
        }
        let growth =
            len_as_before - std::mem::replace(&mut self.last_count, count).waiting(were_waiting);
        // Where a part of the answers are errors by nature, those are delivered too.
        let undelivered =
            std::mem::take(&mut self.undelivered) - self.baseline.failed_share * self.tick.joined;
        self.tick.bypassed = self.tick.joined - growth - undelivered - self.tick.served;
        self.backlog.record(len, self.tick);
        if self.backlog.silent_for == 0.0 {
            let queued = self.backlog.queued();
            self.backlog.is_swamped =
                is_surging.contains(&true) && self.is_late() && queued > FEW.max(len - queued);
        }
        self.backlog.room = self.room.end_tick(&self.backlog, self.is_late(), self.max_wait());
    }

    fn learn(&mut self) {
        let Context { is_surging, is_engaged, is_exhausted, .. } = self.context;
        self.costs.end_tick();
        self.is_rebased &= is_engaged;
        let has_cause = is_surging.contains(&true) || is_exhausted;
        // A daemon that starts in an overload has nothing better than the short queue that it holds.
        let is_first_calm = !self.baseline.is_known()
            && self.backlog.len < SPIKE * FEW * self.backlog.request_weight;
        let is_troubled = is_engaged && !is_first_calm
            || self.backlog.is_stalled()
            || self.is_late() && has_cause;
        self.baseline.period.exhausted += f64::from(is_exhausted) * self.tick.seconds;
        self.baseline.advance(self.tick.seconds, !is_troubled, self.longest_stay());
    }
}
