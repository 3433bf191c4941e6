//! One signal on one tick.

use super::Known;
use crate::config::Signal;

#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    pub signal: Signal,
    /// In the signal's unit.
    pub value: Known<f64>,
}

impl Reading {
    pub fn pressure(&self) -> Option<f64> {
        self.value.as_ref().ok().map(|value| (value / self.signal.limit).min(1e9))
    }
}
