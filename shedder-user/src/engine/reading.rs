//! What the estimators make of an observation, and the laws go by.

use super::{
    Known,
    tuning::{NEARLY_FULL, Seconds, Share},
};
use crate::config::Signal;

/// One signal on one tick.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    pub signal: Signal,
    /// In the signal's unit.
    pub value: Known<f64>,
    pub evidence: Evidence,
}

impl Reading {
    pub fn pressure(&self) -> Option<f64> {
        self.value.as_ref().ok().map(|value| (value / self.signal.limit).min(1e9))
    }

    /// The backlog of the `queue` signal.
    pub fn queue(&self) -> Option<Backlog> {
        if let Evidence::Wait(backlog) = self.evidence { Some(backlog) } else { None }
    }
}

/// What a signal knows beside its value. The adaptive law steers by it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evidence {
    /// Nothing more.
    Level,
    /// The value is how long this backlog waits.
    Wait(Backlog),
    /// The value is this backlog's length, and it has waited this long.
    Depth(Backlog, Seconds),
    /// The value is how much longer than usual this line of requests waits.
    Line(Backlog, Progress),
    /// The value is a percentile of the latency of the requests in this line and out of it.
    Latency(Backlog, Progress),
    /// The value is the use of a resource, which matters only if it runs out while requests wait.
    Resource { exhausted: bool, unanswered: Backlog, wait: Seconds },
}

/// Work that has arrived and not been dealt with.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Backlog {
    pub len: f64,
    /// How much the kernel holds before it drops any, P0 included.
    pub room: Option<f64>,
    /// Whether the kernel counted them. Otherwise they are inferred from samples, and only new
    /// connections can show the inference to be wrong.
    pub counted: bool,
}

impl Backlog {
    pub fn is_nearly_full(&self) -> bool {
        self.room.is_some_and(|room| self.len >= NEARLY_FULL * room)
    }
}

/// How a line of timed requests moves. Amounts are work, on this tick.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Progress {
    /// Whether the first in line has waited longer than it would with no queue, and how long.
    pub is_standing: bool,
    pub wait: Seconds,
    /// The time in line with no queue; zero until that is known.
    pub usual_time: Seconds,
    pub knows_usual: bool,
    /// The part of the work that passes through the line, rather than being answered at once.
    pub share: Share,
    /// The requests that each timed one stands for.
    pub weight: f64,
    /// Answered in turn; and of that, later than usual from a line that stands.
    pub served: f64,
    pub served_late: f64,
    /// Given up by its client, in a line that stands.
    pub abandoned: f64,
    /// Gone from the line without being served.
    pub failed: f64,
    /// The answers that would usually have come while the line has stood.
    pub missing: f64,
}
