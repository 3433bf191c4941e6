//! Requests that have come and not been dealt with, in the kernel's queues or inside the server.

use super::{
    average::Ratio,
    history::{Flow, History, Window},
};
use crate::engine::tuning::*;

#[derive(Clone, Debug)]
pub struct Backlog {
    /// Those that wait, and those being worked on.
    pub len: Requests,
    /// The mean time in it with no queue.
    pub usual_time: Seconds,
    /// The queue at which requests are lost, P0's too.
    pub room: Option<Requests>,
    /// The requests that each one seen stands for.
    pub request_weight: Times,
    pub last_tick: Flow,
    /// The highest throughput of late.
    pub proven: PerSecond,
    /// For how long it has had a queue, and for how long that has not moved.
    pub standing_for: Seconds,
    pub silent_for: Seconds,
    /// What it has grown by since it last stalled. What a stall leaves behind is no overload.
    pub growth: Requests,
    pub moving_for: Seconds,
    growth_before_silence: Requests,
    /// Whether a stall further on explains it.
    pub is_held_up: bool,
    /// Whether a surge had filled it by its last answer. Then a silence is hard work, and no pause.
    pub is_swamped: bool,
    answered: Ratio,
    history: History,
}

impl Default for Backlog {
    fn default() -> Self {
        Self {
            len: 0.0,
            usual_time: 0.0,
            room: None,
            request_weight: 1.0,
            last_tick: Flow::default(),
            proven: 0.0,
            standing_for: 0.0,
            silent_for: 0.0,
            growth: 0.0,
            moving_for: 0.0,
            growth_before_silence: 0.0,
            is_held_up: false,
            is_swamped: false,
            answered: Ratio::default(),
            history: History::default(),
        }
    }
}

impl Backlog {
    /// Ends a tick.
    pub fn record(&mut self, len: Requests, tick: Flow) {
        (self.len, self.last_tick) = (len, tick);
        self.history.add(tick);
        // Nothing is learnt of throughput from a stall, or its own silence would excuse it.
        if !self.is_stalled() {
            self.answered.add(tick.answered(), tick.seconds, tick.seconds / self.averaging_time());
        }
        self.proven =
            (self.proven * (-tick.seconds / BASELINE_WINDOW).exp()).max(self.throughput());
        let lasted = |so_far: Seconds, holds| if holds { so_far + tick.seconds } else { 0.0 };
        self.standing_for = lasted(self.standing_for, self.queued() >= self.request_weight);
        self.silent_for =
            lasted(self.silent_for, len >= 1.0 && tick.served.max(tick.answered()) < 0.5);
        let is_moving = self.standing_for > 0.0 && !self.is_stalled();
        self.moving_for = lasted(self.moving_for, is_moving);
        self.growth = (self.growth + tick.excess()).max(0.0) * f64::from(self.standing_for > 0.0);
        if self.is_stalled() && !self.is_swamped {
            // A spike can silence a service too.
            let plausible = 2.0 * SPIKE * self.proven * self.silent_for;
            let beyond = (self.window(self.silent_for).whole.joined - plausible).max(0.0);
            self.growth =
                self.growth.min(self.growth_before_silence + f64::from(!self.is_held_up) * beyond);
        } else if self.silent_for == 0.0 {
            self.growth_before_silence = self.growth;
        }
    }

    /// For a queue of which only the length is known. No timed request was answered in the last `silent` seconds.
    pub fn record_len(&mut self, len: Requests, joined: Requests, [seconds, silent]: [Seconds; 2]) {
        // In a calm tick that part is told apart, or the start of a pause would look like a queue that grows.
        if silent > 0.0 && seconds > silent + TICK.as_secs_f64() {
            let piled_up = len.min(joined * silent / seconds).max(len - self.len);
            self.record_len(len - piled_up, joined - piled_up, [seconds - silent, 0.0]);
            return self.record_len(len, piled_up, [silent, 0.0]);
        }
        let served = joined - (len - self.len);
        self.record(
            len,
            Flow { seconds, joined, served, stayed: len * seconds, ..Flow::default() },
        );
    }

    /// What the service did on the last tick: all that `arrived`, seen here or not, less what piled up.
    pub fn delivered(&self, arrived: Requests) -> Requests {
        arrived - self.last_tick.excess()
    }

    /// The answers a second, of late.
    pub fn throughput(&self) -> PerSecond {
        self.answered.get().unwrap_or(0.0).max(0.0)
    }

    /// Long enough for a rate to be known.
    pub fn averaging_time(&self) -> Seconds {
        let sample = RATE_SAMPLE * self.request_weight / self.throughput();
        sample.min(LONGEST_AVERAGE).max(self.usual_time).max(HORIZON)
    }

    /// Those beyond what is being worked on.
    pub fn queued(&self) -> Requests {
        self.len - self.throughput() * self.usual_time
    }

    pub fn window(&self, seconds: Seconds) -> Window {
        self.history.window(seconds)
    }

    /// Since the queue formed, or the recent part of that.
    pub fn episode(&self) -> Window {
        let least = self.usual_time.max(self.last_tick.seconds);
        self.window(self.moving_for.min(4.0 * self.averaging_time()).max(least))
    }

    /// The part of the requests that stands in line, rather than passing it as static files do.
    pub fn line_share(&self) -> Share {
        let Flow { joined, bypassed, .. } = self.episode().whole;
        // With few requests seen, all are taken to stand in line.
        (1.0 - bypassed / (joined + self.request_weight)).max(LEAST_LINE_SHARE)
    }

    /// How long a request that came now would wait, if the line drains at this rate.
    pub fn wait_at(&self, drain_rate: PerSecond) -> Seconds {
        (self.len / drain_rate.max(f64::MIN_POSITIVE) - self.usual_time / self.line_share())
            .max(0.0)
    }

    /// Whether several answers in a row have failed to come.
    pub fn is_stalled(&self) -> bool {
        let due = 2.0 * FEW * self.request_weight / self.throughput();
        self.is_held_up
            || self.silent_for > due.min(LONGEST_AVERAGE).max(FEW * self.usual_time).max(HORIZON)
    }
}
