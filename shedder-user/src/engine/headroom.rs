//! How close a service is to its capacity.

use super::tuning::{BEATEN, PerSecond, Seconds, Share, Times};
use crate::config::Rate;

/// The capacity that an overload showed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Capacity {
    pub rate: Rate,
    pub age: Seconds,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Headroom {
    pub share: Share,
    pub of: Capacity,
}

/// The work that is asked for, refused or not, over capacity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Load {
    pub times: Times,
    /// Whether capacity is only what the CPUs would allow, so that the load may be higher.
    pub is_bound: bool,
}

/// A service that has delivered clearly more was measured in a slow spell, or has been given more since.
pub(super) fn is_beaten(capacity: PerSecond, calm_peak: PerSecond) -> bool {
    calm_peak > BEATEN * capacity
}
