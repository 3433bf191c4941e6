//! One control loop: how a signal's reading is put to its regulator.

use super::{
    regulator::Regulator,
    strain::{Aim, Strain},
};
use crate::{
    config::SignalKind,
    engine::{
        estimators::fade,
        reading::{Backlog, Evidence, Progress, Reading},
        tuning::*,
    },
};

/// A regulator, and what has been learnt of how to aim it.
#[derive(Default)]
pub(super) struct Loop {
    /// `None` for the loop on the weighted mean.
    pub kind: Option<SignalKind>,
    pub regulator: Regulator,
    /// For a resource: how long requests wait while it is not exhausted.
    usual_wait: Seconds,
    /// For latency: the mean to aim at, as a share of the limit on the percentile.
    mean_share: Option<Share>,
}

fn of_line(pressure: f64, backlog: Backlog, progress: Progress) -> Strain {
    Strain {
        is_standing: progress.is_standing,
        is_conclusive: false,
        progress: Some(progress),
        ..Strain::of(pressure, backlog, Aim::Busy(0.0), progress.wait)
    }
}

impl Loop {
    pub fn new(kind: Option<SignalKind>) -> Self {
        Self { kind, ..Self::default() }
    }

    /// Names the loop across restarts. It is never zero.
    pub fn key(&self) -> u64 {
        let name = self.kind.as_ref().map(ToString::to_string).unwrap_or_default();
        name.bytes().fold(1, |hash: u64, byte| hash.wrapping_mul(257).wrapping_add(byte.into()))
            | 1 << 63
    }

    pub fn strain(&mut self, reading: &Reading, elapsed: Seconds) -> Option<Strain> {
        let (limit, pressure) = (reading.signal.limit, reading.pressure()?);
        Some(match reading.evidence {
            Evidence::Level => Strain::of(pressure, Backlog::default(), Aim::Limit, 0.0),
            Evidence::Wait(backlog) => {
                Strain::of(pressure, backlog, Aim::Wait(AIM_SHARE * limit), pressure * limit)
            }
            Evidence::Depth(backlog, wait) => {
                Strain::of(pressure, backlog, Aim::Len(AIM_SHARE * limit), wait)
            }
            // A limit above 1 puts up with that much more.
            Evidence::Line(backlog, progress) if limit > 1.0 => Strain {
                is_standing: progress.is_standing && pressure >= 1.0,
                aim: Aim::Busy(AIM_SHARE * limit * slow_time(progress.usual_time)),
                ..of_line(pressure, backlog, progress)
            },
            Evidence::Line(backlog, progress) => of_line(pressure, backlog, progress),
            Evidence::Latency(backlog, progress) => Strain {
                is_standing: progress.is_standing && pressure >= 1.0,
                is_conclusive: true,
                aim: Aim::Busy(self.trimmed_share(pressure, elapsed) * limit),
                ..of_line(pressure, backlog, progress)
            },
            Evidence::Resource { exhausted: true, unanswered, wait } => {
                let pressure = (wait - self.usual_wait).max(0.0) / RESOURCE_WAIT;
                let aim = Aim::Wait(self.usual_wait + AIM_SHARE * RESOURCE_WAIT);
                Strain::of(pressure, unanswered, aim, wait)
            }
            Evidence::Resource { unanswered, wait, .. } => {
                // Learning only outside overload keeps a long one from becoming the usual.
                if self.regulator.hold.is_none() && pressure < USUAL_PRESSURE {
                    self.usual_wait += fade(elapsed, USUAL_WAIT_MEMORY) * (wait - self.usual_wait);
                }
                Strain::of(0.0, unanswered, Aim::Nothing, wait)
            }
        })
    }

    /// A percentile lags by its window, so it only trims the aim of the fast loop, and only while
    /// that is on target.
    fn trimmed_share(&mut self, pressure: f64, elapsed: Seconds) -> Share {
        let share = self.mean_share.get_or_insert(AIM_SHARE);
        if self.regulator.hold.and_then(|hold| hold.fill).is_some_and(|fill| {
            fill > 1.0 - ON_TARGET && (fill < 1.0 + ON_TARGET || pressure < LATENCY_TARGET)
        }) {
            let error = (LATENCY_TARGET / pressure).clamp(1.0 / LATENCY_TRIM, LATENCY_TRIM);
            *share = (*share * error.powf(elapsed / LATENCY_TRIM_TIME))
                .clamp(LATENCY_MARGIN, 1.0 - LATENCY_MARGIN);
        }
        *share
    }
}
