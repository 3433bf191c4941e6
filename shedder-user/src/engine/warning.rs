//! What the operator should know about a service, each with its fix.

use std::{fmt, sync::Arc};

use crate::config::SignalKind;

#[derive(Clone, Debug, PartialEq)]
pub enum Warning {
    SignalUnknown(SignalKind, Arc<str>),
    AllUnknown,
    P0Overload,
    Unrelieved,
    MarksMissing,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SignalUnknown(kind, why) => return write!(f, "signal {kind} is unknown: {why}"),
            Self::AllUnknown => "every signal is unknown, so everything is admitted",
            Self::P0Overload => {
                "P0 alone is more than the service can take, and P0 is never shed; add capacity or a quota"
            }
            Self::Unrelieved => {
                "shedding is not lowering pressure; if the load comes over connections that are already open, set `evict`"
            }
            Self::MarksMissing => {
                "sources are trusted but nothing from them arrives marked; something on the path may be clearing DSCP"
            }
        })
    }
}
