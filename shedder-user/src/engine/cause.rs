//! Why the gate is as it is. The log, `status` and the metrics all render this.

use std::fmt;

use crate::config::{Rate, Signal};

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
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cause {
    pub authority: Authority,
    pub rule: Option<Rule>,
    /// The signal that the law goes by, and its reading.
    pub signal: Option<(Signal, f64)>,
    /// What the law admits, while it sheds by rate.
    pub admitting: Option<Rate>,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.authority {
            Authority::Law => "",
            Authority::Override => "override; ",
            Authority::Pause => "paused; ",
        })?;
        match &self.signal {
            Some((Signal { kind, limit, .. }, value)) => {
                let [value, limit] = [value, limit].map(|number| kind.unit().show(*number));
                write!(f, "{kind} is {value}, limit {limit}")?;
            }
            None => f.write_str("no signal is known")?,
        }
        self.admitting.map_or(Ok(()), |rate| write!(f, "; admitting {:.0}/s", rate.0))?;
        self.rule.map_or(Ok(()), |rule| write!(f, "; rule: {}", rule.name()))
    }
}
