//! The pressure stall (PSI) signals: the share of time in which some task waited for a resource.

use std::{collections::VecDeque, time::Duration};

use crate::engine::{Known, Unknown, observation::Stalls};

/// Readings in a share. The kernel's own averages span ten seconds, too slow to act on.
const STALL_READINGS: usize = 6;

pub struct StallMeter {
    /// The newest is first.
    history: Known<VecDeque<(Duration, Stalls)>>,
}

impl Default for StallMeter {
    fn default() -> Self {
        Self { history: Err(Unknown::Pending) }
    }
}

impl StallMeter {
    pub fn observe(&mut self, now: Duration, stalls: &Option<Known<Stalls>>) {
        let mut history =
            std::mem::replace(&mut self.history, Err(Unknown::Pending)).unwrap_or_default();
        self.history = stalls.clone().unwrap_or(Err(Unknown::Pending)).map(|stalls| {
            history.push_front((now, stalls));
            history.truncate(STALL_READINGS);
            history
        });
    }

    pub fn is_host_wide(&self) -> bool {
        self.history.iter().flatten().next().is_some_and(|(_, stalls)| stalls.host_wide)
    }

    pub fn share(&self) -> Known<f64> {
        let history = self.history.as_ref().map_err(Clone::clone)?;
        match (history.front(), history.back()) {
            (Some((now, new)), Some((then, old))) if history.len() >= STALL_READINGS / 2 => {
                Ok(new.worst.saturating_sub(old.worst).div_duration_f64(*now - *then).min(1.0))
            }
            _ => Err(Unknown::Pending),
        }
    }
}
