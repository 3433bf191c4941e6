//! What the engine answers.

use std::{fmt, sync::Arc};

use shedder_common::{Tier, gate::Meter};

use super::{
    Blindness, Cause, Episode, Headroom, Known, Load, Warning, observation::Connection,
    tally::Tallies,
};
use crate::{
    config::{Rate, Signal, SignalKind},
    histogram::Histogram,
};

/// What to do after a step.
#[derive(Clone, Debug, Default)]
pub struct Output {
    /// To be written under a fresh lease: it has changed, or its lease is running down.
    pub gate: Option<Gate>,
    pub evictions: Option<EvictionOrder>,
    /// Connections whose state the next observation should have.
    pub probes: Vec<Connection>,
    pub events: Vec<Event>,
    /// A spike may be starting, and the next observation should come after a quick tick.
    pub hurry: bool,
    /// The next observation can wait for a calm tick, or the kernel's alarm.
    pub is_calm: bool,
}

/// What the kernel program lets through.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gate {
    pub keep: Tier,
    pub meter: Meter,
}

impl Default for Gate {
    fn default() -> Self {
        Self::OPEN
    }
}

impl Gate {
    pub const OPEN: Self = Self::keeping(Tier::P3);

    /// Admits all of `keep` and the tiers above it, and nothing else.
    pub const fn keeping(keep: Tier) -> Self {
        Self { keep, meter: Meter::NONE }
    }
}

/// Close `count` connections of `tier`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EvictionOrder {
    pub tier: Tier,
    pub count: usize,
}

/// Something to announce.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Shedding has begun or ended, or the keep-tier has moved.
    Changed {
        shedding: bool,
        dry_run: bool,
        keep: Tier,
        cause: Cause,
    },
    /// The first shedding for a while.
    Began(Box<Episode>),
    /// Nothing has been shed for a while.
    Ended(Box<Episode>),
    SignalLost(SignalKind, Arc<str>),
    SignalBack(SignalKind),
    Warning(Warning),
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Changed { shedding, dry_run, keep, cause } => {
                write!(f, "{}: {cause}", cause.stance(*shedding, *dry_run, *keep))
            }
            Self::Began(episode) => {
                let Episode { dry_run, lowest_keep, cause, .. } = &**episode;
                write!(f, "{}: {cause}", cause.stance(true, *dry_run, *lowest_keep))
            }
            Self::Ended(episode) => episode.fmt(f),
            Self::SignalLost(kind, why) => write!(f, "signal {kind} is unknown: {why}"),
            Self::SignalBack(kind) => write!(f, "signal {kind} can be read now"),
            Self::Warning(warning) => warning.fmt(f),
        }
    }
}

/// How things stand, for `status`.
#[derive(Clone, Debug)]
pub struct Summary {
    pub keep: Tier,
    pub shedding: bool,
    pub cause: Cause,
    /// `None` when every signal is unknown.
    pub pressure: Option<f64>,
    /// The connections a second being admitted, and what the service is thought to manage.
    pub rate: Option<Rate>,
    pub capacity: Option<Rate>,
    pub headroom: Option<Headroom>,
    pub load: Option<Load>,
    /// Since the start.
    pub tallies: Tallies,
    pub responses: [Histogram; 4],
    pub untimed_requests: u64,
    pub p0_overload: bool,
    pub blind: Option<Blindness>,
    pub signals: Vec<(Signal, Known<f64>)>,
    pub warnings: Vec<Warning>,
}
