//! A signal as a regulator sees it.

use crate::engine::{
    reading::{Backlog, Progress},
    tuning::{Seconds, Share},
};

#[derive(Clone, Copy, Debug)]
pub(super) struct Strain {
    pub pressure: f64,
    pub backlog: Backlog,
    pub aim: Aim,
    /// Whether the backlog waits longer than it should.
    pub is_standing: bool,
    /// How long its oldest part has waited.
    pub wait: Seconds,
    /// Whether it can only stand for want of capacity, or the operator has said that it must not.
    pub is_conclusive: bool,
    /// For a backlog of timed requests.
    pub progress: Option<Progress>,
}

impl Strain {
    /// The part of the work that joins the backlog, rather than being answered at once.
    pub fn share(&self) -> Share {
        self.progress.map_or(1.0, |progress| progress.share)
    }

    /// For a backlog that stands exactly when its signal is over the limit.
    pub fn of(pressure: f64, backlog: Backlog, aim: Aim, wait: Seconds) -> Self {
        let is_standing = pressure >= 1.0 || backlog.is_nearly_full();
        Self { pressure, backlog, aim, is_standing, wait, is_conclusive: true, progress: None }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Aim {
    /// A backlog that takes this many seconds to drain.
    Wait(Seconds),
    /// A backlog of this length.
    Len(f64),
    /// A backlog that includes what is being worked on: as short as keeps the service busy, or
    /// taking this many seconds if that is more.
    Busy(Seconds),
    /// A pressure of 1.
    Limit,
    /// The backlog is not this signal's doing for now.
    Nothing,
}
