//! What is usual for the requests to one port.

use std::collections::VecDeque;

use crate::engine::{estimators::average::fade, tuning::*};

/// What happened at the port since the last was closed, in timed requests.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Period {
    seconds: Seconds,
    pub asked: f64,
    /// Those that left the line, in whatever way.
    pub left: f64,
    /// The requests that those answered in turn stand for, if their client still waited.
    served_weight: f64,
    /// Sums of the powers of their latencies.
    latencies: [f64; 3],
    /// Those that were overtaken, and their time in line.
    overtaken: [f64; 2],
}

impl Period {
    pub fn add_overtaken(&mut self, time: Seconds) {
        self.overtaken = [self.overtaken[0] + 1.0, self.overtaken[1] + time];
        self.left += 1.0;
    }

    pub fn add_served(&mut self, latency: Seconds, weight: f64) {
        let [count, sum, squares] = self.latencies;
        self.latencies = [count + 1.0, sum + latency, squares + latency * latency];
        self.served_weight += weight;
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Usual {
    pub period: Period,
    was_steady: bool,
    /// The mean time in line in each of the last steady periods.
    times: VecDeque<f32>,
    /// A low one of those: what a request takes with no queue to speak of.
    pub time: Option<Seconds>,
    /// The requests a second that are answered in turn.
    pub rate: PerSecond,
    /// Fading sums like a period's.
    latencies: [f64; 3],
    /// Fading sums of the answers, of those that took longer than [`INSTANT`], and of their latencies.
    kinds: [f64; 3],
    /// The latency under which an answer is instant, if there are such.
    instant: Option<Seconds>,
}

impl Usual {
    pub fn resumed(time: Seconds, rate: PerSecond) -> Self {
        Self { times: [time as f32; 2].into(), time: Some(time), rate, ..Self::default() }
    }

    /// Learns from any answer, in turn or not, whether the port has a class of instant ones.
    pub fn take_answer(&mut self, latency: Seconds) {
        if latency >= LONG_POLL {
            return;
        }
        let (is_slow, kept) = (f64::from(latency > INSTANT), 1.0 - fade(1.0, KINDS_SAMPLE));
        let [all, slow, time] = self.kinds.map(|sum| sum * kept);
        self.kinds = [all + 1.0, slow + is_slow, time + is_slow * latency];
        let share = if self.instant.is_some() { SLOW_SHARE / 2.0 } else { SLOW_SHARE };
        let instant = (slow > share * all).then(|| INSTANT.min(time / slow / INSTANT_RATIO));
        // What was learnt from the other class of answers does not hold for this one.
        if self.time.is_some_and(|time| instant.map_or(self.instant.is_some(), |it| time < it)) {
            *self = Self { kinds: self.kinds, ..Self::default() };
        } else if instant.is_some() != self.instant.is_some() {
            self.period = Period::default();
        }
        self.instant = instant;
    }

    /// Whether an answer came too soon to have stood in line: a static file, a health check, an error.
    pub fn is_instant(&self, latency: Seconds) -> bool {
        let [all, slow, _] = self.kinds;
        // Where many come at once, a busy host delays some of them, and those stood in no line either.
        let is_class = self.instant == Some(INSTANT) && all - slow > INSTANT_SHARE * all;
        let delayed = self.time.filter(|_| is_class).map_or(0.0, |time| time / DELAYED_RATIO);
        self.instant.is_some_and(|instant| latency < instant.max(delayed))
    }

    /// How long the first in line may wait for enough later ones to overtake it.
    pub fn lag(&self) -> Seconds {
        let lag = self.unevenness().min(1.0) * OVERTAKERS / self.rate;
        lag.min(self.time.unwrap_or(0.0))
    }

    /// The variance of a request's latency over the square of its mean.
    pub fn unevenness(&self) -> Times {
        let [count, sum, squares] = self.latencies;
        if count < USUAL_SAMPLE {
            return ASSUMED_UNEVENNESS;
        }
        (count * squares / (sum * sum) - 1.0).clamp(0.0, GREATEST_UNEVENNESS)
    }

    /// `is_held` says that the law is holding the line at a length of its own choosing.
    pub fn advance(&mut self, elapsed: Seconds, is_standing: bool, is_held: bool) {
        self.period.seconds += elapsed;
        let Period { seconds, left, latencies: [served, time, _], .. } = self.period;
        // A line is steady only if it stays so for longer than it takes. With hardly anything
        // served, a period ends all the same, and is discarded.
        if seconds < USUAL_PERIOD.max(2.0 * time / served.max(1.0))
            || served < USUAL_SAMPLE && left < CAPACITY_SAMPLE
        {
            return;
        }
        let period = std::mem::take(&mut self.period);
        let time = (period.latencies[1] + period.overtaken[1]) / (served + period.overtaken[0]);
        let is_steady = (period.asked - period.left).abs()
            <= STEADY_SIGMAS * (period.asked + period.left).sqrt() + STEADY_SHARE * period.left;
        let is_first = self.time.is_none();
        let is_steady = is_steady && 2.0 * served >= USUAL_SAMPLE;
        // The first steady period under the law may hold the end of a backlog.
        let was_steady = std::mem::replace(&mut self.was_steady, is_steady);
        if !is_steady || is_held && !(is_first && was_steady) {
            return;
        }
        self.times.truncate(USUAL_PERIODS - 1);
        self.times.push_front(time as f32);
        let mut sorted = Vec::from(self.times.clone());
        let (_, low, _) = sorted.select_nth_unstable_by(self.times.len() / 4, f32::total_cmp);
        self.time = Some((*low).into());
        if is_first || !is_standing {
            let weight = if is_first { 1.0 } else { fade(period.seconds, USUAL_RATE_MEMORY) };
            self.rate += weight * (period.served_weight / period.seconds - self.rate);
            let kept = 1.0 - fade(period.seconds, USUAL_SPREAD_MEMORY);
            let earlier = self.latencies.map(|sum| sum * kept);
            self.latencies = std::array::from_fn(|power| earlier[power] + period.latencies[power]);
        }
    }
}
