//! A backlog as the law sees it: with the limits that the signals set for it.

use super::decision::Situation;
use crate::{
    config::SignalKind,
    engine::{measure::Backlog, reading::Reading, tuning::*},
};

#[derive(Clone, Copy)]
pub(super) struct Subject<'a> {
    pub backlog: &'a Backlog,
    /// The signal that speaks for it.
    pub signal: &'a Reading,
    /// The wait at which the law engages, and the wait that it then holds.
    pub trigger: Seconds,
    pub target: Seconds,
    /// The most that may wait before requests are lost, or a limit is broken.
    pub room: Option<Requests>,
    /// Whether requests that have not changed are being delayed,
    pub is_late: bool,
    /// and whether they would be, were it not that a surging tier's may be long polls.
    pub seems_late: bool,
    /// Whether requests are known to be neither delayed nor lost.
    pub is_prompt: bool,
    /// Whether some wait while later ones are answered.
    pub is_starving: bool,
    /// What one worker manages.
    pub least_capacity: PerSecond,
    /// Whether the server has yet to read most of it.
    pub is_unread: bool,
    /// Whether the kernel's queue shrinks meanwhile. Work for clients that have left does not show in it.
    pub is_catching_up: bool,
    /// Whether it can only stand for want of capacity: it is before the server, or a resource has run out.
    pub is_conclusive: bool,
    /// Whether the time in it with no queue is known.
    pub has_baseline: bool,
    /// Whether it is in the kernel, where its room is exact and nothing is worked on.
    pub is_in_kernel: bool,
}

impl<'a> Subject<'a> {
    /// The queue to hold, if the line drains at this rate.
    pub fn target_queue(&self, drain_rate: PerSecond) -> Requests {
        let wanted = (drain_rate * self.target).max(FEW * self.backlog.request_weight);
        // A server's room is only a guess.
        let least = if self.is_in_kernel { 1.0 } else { (wanted / 4.0).max(1.0) };
        self.room.map_or(wanted, |room| wanted.min(ROOM_SHARE * room).max(least))
    }

    /// What waits to be accepted or read.
    pub fn in_kernel(situation: &'a Situation) -> Option<Self> {
        let (queue, depth) = (
            situation.reading(|kind| *kind == SignalKind::Queue),
            situation.reading(|kind| *kind == SignalKind::QueueDepth),
        );
        let backlog = &situation.signals.unread;
        let over = depth.filter(|depth| depth.pressure() > queue.and_then(Reading::pressure));
        let most = depth.map(|depth| depth.signal.limit / NEARLY_FULL);
        let limit = queue.map_or(f64::MAX, |queue| queue.signal.limit);
        Some(Self {
            backlog,
            signal: over.or(queue)?,
            trigger: queue.map_or(f64::MAX, |_| limit.max(TRIGGER_SHARE * situation.max_wait())),
            target: (TARGET_SHARE * limit).min(LONGEST_STALL),
            room: backlog.room.into_iter().chain(most).reduce(f64::min),
            is_late: true,
            least_capacity: 0.0,
            is_prompt: false,
            is_starving: false,
            seems_late: true,
            is_unread: true,
            is_catching_up: false,
            is_conclusive: true,
            has_baseline: true,
            is_in_kernel: true,
        })
    }

    /// What the server has yet to answer.
    pub fn in_server(situation: &'a Situation) -> Option<Self> {
        let (signals, requests) = (situation.signals, &situation.signals.requests);
        let slowdown = situation.reading(|kind| *kind == SignalKind::Slowdown);
        let latency = situation.reading(|kind| matches!(kind, SignalKind::Latency { .. }));
        let exhausted = situation.reading(|kind| signals.is_exhausted(kind));
        let resource = situation.reading(SignalKind::is_resource);
        let over = latency.filter(|it| it.pressure() >= Some(1.0));
        let usual = requests.response_time();
        let limits = [
            slowdown.map(|it| SLOWDOWN_TARGET * it.signal.limit * slow_time(usual)),
            latency.map(|it| TARGET_SHARE * it.signal.limit),
        ];
        let held = limits.into_iter().flatten().reduce(f64::min);
        let target = (held.unwrap_or(SLOWDOWN_TARGET * slow_time(usual)) - usual).max(usual / 4.0);
        // A usual time that was learnt during the cut has the queue of that moment in it.
        let target = if requests.is_rebased { target / 4.0 } else { target };
        // Timed requests that the server has yet to read are counted here, and not in the kernel's backlog.
        let queue = situation.reading(|kind| *kind == SignalKind::Queue);
        let is_unread = signals.unread_share > 0.5;
        let is_watched = slowdown.or(over).or(exhausted).or(queue.filter(|_| is_unread)).is_some();
        let trigger = TRIGGER_SHARE * situation.max_wait();
        let trigger = over.map_or(trigger, |it| trigger.min(it.signal.limit - usual).max(target));
        let is_crowded_out = signals.demand.is_crowded_out();
        let trigger = if is_crowded_out { trigger.min(SPIKE * target) } else { trigger };
        let is_timed = requests.visibility.sees_requests() || signals.unanswered.len == 0.0;
        let backlog = if is_timed { &requests.backlog } else { &signals.unanswered };
        Some(Self {
            backlog,
            signal: over.or(exhausted).or(slowdown).or(latency).or(resource).or(queue)?,
            trigger: if is_watched && (is_timed || exhausted.is_some()) {
                trigger
            } else {
                f64::MAX
            },
            target: target.min(trigger),
            room: backlog.room,
            seems_late: requests.seems_late(),
            is_prompt: is_timed
                && requests.are_prompt()
                && backlog.room.is_none()
                && !backlog.is_stalled(),
            is_starving: requests.is_starving(),
            least_capacity: requests.least_capacity(),
            is_late: requests.is_late() || !is_timed,
            is_unread,
            is_catching_up: signals.unread.window(TREND_WINDOW).whole.excess()
                < -RATE_SAMPLE * signals.unread.request_weight,
            is_conclusive: exhausted.is_some() || is_unread,
            is_in_kernel: false,
            has_baseline: usual > 0.0 || !is_timed,
        })
    }
}
