//! A value that changes in steps over time.

use std::ops::Range;

use shedder::engine::tuning::Seconds;

/// Each value with when it begins, in order. The first begins at 0.
#[derive(Clone, Debug, PartialEq)]
pub struct Steps<T>(Vec<(Seconds, T)>);

impl<T: Copy> Steps<T> {
    pub fn constant(value: T) -> Self {
        Self(vec![(0.0, value)])
    }

    /// It has `value` from `start` on.
    pub fn then(mut self, start: Seconds, value: T) -> Self {
        self.0.retain(|(at, _)| *at < start);
        self.0.push((start, value));
        self
    }

    /// It has `value` for a while, and then the last one again.
    pub fn during(self, span: Range<Seconds>, value: T) -> Self {
        let after = self.at(span.end);
        self.then(span.start, value).then(span.end, after)
    }

    /// It follows `shape`, which is given the share of `span` that has passed.
    pub fn ramp(self, span: Range<Seconds>, shape: impl Fn(f64) -> T) -> Self {
        const STEPS: u32 = 40;
        let shares = (0..=STEPS).map(|step| f64::from(step) / f64::from(STEPS));
        shares.fold(self, |it, share| {
            it.then(span.start + share * (span.end - span.start), shape(share))
        })
    }

    pub fn at(&self, time: Seconds) -> T {
        self.0[self.0.partition_point(|(start, _)| *start <= time) - 1].1
    }

    /// The last never ends.
    pub fn spans(&self) -> impl Iterator<Item = (Range<Seconds>, T)> {
        let ends = self.0[1..].iter().map(|(start, _)| *start).chain([Seconds::INFINITY]);
        self.0.iter().zip(ends).map(|(&(start, value), end)| (start..end, value))
    }

    pub fn map<U>(&self, change: impl Fn(T) -> U) -> Steps<U> {
        Steps(self.0.iter().map(|&(start, value)| (start, change(value))).collect())
    }
}

impl Steps<f64> {
    pub fn integral(&self, until: Seconds) -> f64 {
        let begun = self.spans().take_while(|(span, _)| span.start < until);
        begun.map(|(span, value)| (span.end.min(until) - span.start) * value).sum()
    }

    /// When the integral from `start` reaches `area`, with the value above 0. Infinite if never.
    pub fn reaches(&self, start: Seconds, mut area: f64) -> Seconds {
        for (span, value) in self.spans().filter(|(span, value)| span.end > start && *value > 0.0) {
            let from = span.start.max(start);
            if area <= (span.end - from) * value {
                return from + area / value;
            }
            area -= (span.end - from) * value;
        }
        Seconds::INFINITY
    }

    /// The first moment from `start` at which it is above 0.
    pub fn resumes(&self, start: Seconds) -> Seconds {
        self.reaches(start, 0.0)
    }
}
