//! What the estimators make of an observation, and the laws go by.

use std::time::Duration;

use super::{Known, tuning::NEARLY_FULL};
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
}

/// What a signal knows beside its value. The adaptive law steers by it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evidence {
    /// Nothing more.
    Level,
    /// The value is how long this backlog waits.
    Wait(Backlog),
    /// The value is this backlog's length.
    Depth(Backlog),
    /// The value is a percentile of the latency of which this backlog is the unanswered part.
    Latency(Backlog),
    /// The value is the use of a resource, which matters only if it runs out while requests wait.
    Resource { exhausted: bool, unanswered: Backlog, wait: Duration },
}

/// Connections that have arrived and not been dealt with.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Backlog {
    pub len: f64,
    /// How many the kernel holds before it drops any, P0 included.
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
