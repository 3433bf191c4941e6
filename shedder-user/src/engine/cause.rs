//! Why the gate is as it is. The log, `status` and the metrics all render this.

use std::fmt;

use shedder_common::Tier;

use super::tuning::{Seconds, slow_time};
use crate::{
    config::{Rate, Signal, SignalKind, Unit},
    text,
};

/// Whose word holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Authority {
    Law,
    Override,
    Pause,
}

impl Authority {
    pub fn name(self) -> &'static str {
        match self {
            Self::Law => "law",
            Self::Override => "override",
            Self::Pause => "pause",
        }
    }
}

/// What engaged the law.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    Spike,
    Surge,
    Backlog,
    Collapse,
    Limit,
    Ceiling,
}

impl Rule {
    pub fn name(self) -> &'static str {
        match self {
            Self::Spike => "spike",
            Self::Surge => "surge",
            Self::Backlog => "backlog",
            Self::Collapse => "collapse",
            Self::Limit => "limit",
            Self::Ceiling => "ceiling",
        }
    }

    /// What must have been seen for it to hold.
    pub fn finding(self) -> &'static str {
        match self {
            Self::Spike => "demand leapt to over twice what the service manages",
            Self::Surge => "demand rose, and requests began to wait too long",
            Self::Backlog => "a queue kept growing, and the service did not catch up",
            Self::Collapse => "clients were giving up, and nobody was answered",
            Self::Limit => "a signal stayed over its limit",
            Self::Ceiling => "more came at once than the service could do in time",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cause {
    pub authority: Authority,
    pub rule: Option<Rule>,
    /// The signal that the law goes by, and its reading.
    pub signal: Option<(Signal, f64)>,
    /// What the law admits, while it sheds by rate.
    pub admitting: Option<Rate>,
    /// What a request takes with no queue. Zero until that is known.
    pub usual_time: Seconds,
}

impl Cause {
    pub(super) fn stance(&self, shedding: bool, dry_run: bool, keep: Tier) -> String {
        text::stance(shedding, dry_run, keep as u8, self.admitting.is_some())
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.authority {
            Authority::Law => {}
            Authority::Override => return f.write_str("override, set by hand"),
            Authority::Pause => return f.write_str("paused by hand"),
        }
        match &self.signal {
            Some((Signal { kind: SignalKind::Slowdown, .. }, value)) if self.usual_time > 0.0 => {
                let times = [value * slow_time(self.usual_time), self.usual_time];
                let [now, usual] = times.map(|it| Unit::Seconds.show(it));
                write!(f, "requests take {now}, and {usual} is usual")?;
            }
            Some((Signal { kind: SignalKind::Queue, .. }, value)) => {
                write!(
                    f,
                    "requests wait {} for the server to read them",
                    Unit::Seconds.show(*value)
                )?;
            }
            Some((Signal { kind: SignalKind::Cpu, .. }, value))
                if self.admitting.is_some() && self.rule != Some(Rule::Limit) =>
            {
                write!(f, "cpu is {} busy, and requests queue for it", Unit::Share.show(*value))?;
            }
            Some((Signal { kind, limit, .. }, value)) => {
                let [value, limit] = [value, limit].map(|number| kind.unit().show(*number));
                write!(f, "{kind} is {value}, and its limit is {limit}")?;
            }
            None => f.write_str("no signal has been read")?,
        }
        match self.admitting {
            Some(Rate(0.0)) => f.write_str("; no room until the queue is shorter")?,
            Some(Rate(rate)) => write!(f, "; room for {}/s", text::rate(rate))?,
            None => {}
        }
        self.rule.map_or(Ok(()), |rule| write!(f, "; rule: {}", rule.name()))
    }
}
