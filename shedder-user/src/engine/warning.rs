//! What the operator should know about a service, each with its fix.

use std::{fmt, sync::Arc};

use super::tuning::Seconds;
use crate::config::SignalKind;

/// What holds for less is not worth an operator's time.
pub(super) const WARNING_DELAY: Seconds = 3.0;

/// Why no signal could show an overload.
#[derive(Clone, Debug, PartialEq)]
pub enum Blindness {
    AllUnknown,
    Untimed(Arc<str>),
    Multiplexed,
    InParts,
    NoRequests,
    Quic,
    MostlyExempt,
    Unasked,
    NoBackend,
}

impl fmt::Display for Blindness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match self {
            Self::AllUnknown => return f.write_str("no signal can be read; their own warnings say why"),
            Self::MostlyExempt => return f.write_str(
                "most connections come from the node itself to the port of a health probe, and those are never shed; give the probes a port of their own",
            ),
            Self::Unasked => return f.write_str(
                "connections arrive, but the proxy asks about no request, so none could be shed; check that it has the snippet, and may connect to `decide.listen`",
            ),
            Self::NoBackend => "shedder hears from the proxy when a request begins but not when it ends",
            Self::Untimed(why) => &format!("requests cannot be timed ({why})"),
            Self::Multiplexed => "most requests cannot be told apart, as in HTTP/2 under TLS",
            Self::InParts => "answers under TLS begin at once and go on later, which hides how long they take",
            Self::NoRequests => "connections arrive, but no request can be timed on them",
            Self::Quic => "QUIC does not show its requests",
        };
        write!(f, "{cause}, so a queue inside the server would go unseen; ")?;
        f.write_str(match self {
            Self::NoBackend => "name the backend in `observe-ports` or `observe-sockets`",
            _ => "have the application report its queue, as an `app` signal",
        })
    }
}

/// Why refusing did not help.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReleaseReason {
    Stalled,
    NoFaster,
}

/// Why a dry run cannot tell what enforcement would refuse.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Doubt {
    ClientsWait,
    Retries,
    Mixed,
    Unanswered,
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a dry run cannot tell how much would be refused here, since ")?;
        f.write_str(match self {
            Self::ClientsWait => "the queue is long but does not grow, as when clients wait for each answer; once refused they would ask at another pace",
            Self::Mixed => "requests differ much in cost or are not served in order, so capacity depends on which are refused",
            Self::Retries => "P0 and P1 ask more once they fail, which may be retries that enforcement would have spared them",
            Self::Unanswered => "the server stopped answering before its capacity could be measured",
        })
    }
}

/// Why nothing is refused, although requests of P0 or P1 fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Inaction {
    NotEnforced,
    Unproven,
    NoSurge,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Warning {
    SignalUnknown(SignalKind, Arc<str>),
    AllUnknown,
    P0Overload,
    Unrelieved,
    Failing(Inaction),
    Unpredictable(Doubt),
    LetGo(ReleaseReason),
    Stalled,
    LatencyOutOfReach,
    /// A listener, by where it listens, and the inode of its socket if others do so too.
    Stuck(String, Option<u32>),
    Blind(Blindness),
    MarksMissing,
    /// The load comes over open connections, whose requests are not shed.
    OpenConnections,
    Untracked,
    HeldChannels,
}

impl Warning {
    /// Whether the service suffers, or could without shedder noticing.
    pub fn is_trouble(&self) -> bool {
        !matches!(
            self,
            Self::SignalUnknown(..) | Self::MarksMissing | Self::Untracked | Self::Unpredictable(_)
        )
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match self {
            Self::SignalUnknown(kind, why) => return write!(f, "signal {kind} is unknown: {why}"),
            Self::Blind(why) => return write!(f, "an overload could go unnoticed: {why}"),
            Self::Unpredictable(doubt) => {
                return write!(f, "{doubt}; enforce on one host to find out");
            }
            Self::Stuck(place, inode) => {
                write!(f, "the listener on {place}")?;
                inode.map_or(Ok(()), |inode| write!(f, " with socket inode {inode}"))?;
                " is stuck while the others work, which refusing would not help; `ss -lpe` shows its process"
            }
            Self::Stalled => {
                "requests wait and none is answered; the server has stalled, which refusing would not help; look at it and at what it waits for"
            }
            Self::LetGo(ReleaseReason::Stalled) => {
                "stopped shedding, since the server answers nothing however little is admitted; look at the server and what it waits for"
            }
            Self::LetGo(ReleaseReason::NoFaster) => {
                "stopped shedding, since it did not shorten the wait; look for load that does not come through the protected ports"
            }
            Self::Failing(Inaction::NotEnforced) => {
                "requests of P0 or P1 fail or are late, and a dry run, a pause or an override keeps shedder from refusing the lower tiers; end that to shed"
            }
            Self::Failing(Inaction::Unproven) => {
                "requests of P0 or P1 fail or are late while demand is up, but their wait does not grow as it would in an overload; try `shedder override` to see if refusing helps"
            }
            Self::Failing(Inaction::NoSurge) => {
                "requests of P0 or P1 fail or are late, with no rise in demand and no queue that refusing would shorten; look at the server and what it depends on"
            }
            Self::LatencyOutOfReach => {
                "latency is over its limit although requests do not queue, so shedding would not meet it; raise the limit, or lower `percentile` below the share of long polls"
            }
            Self::AllUnknown => "no signal can be read, so everything is admitted",
            Self::P0Overload => {
                "P0 alone is more than the service can take, and P0 is never shed; add capacity or a quota"
            }
            Self::Unrelieved => {
                "shedding is not relieving the service; look at the server and what it depends on, and for load that does not come through the protected ports"
            }
            Self::OpenConnections => {
                "requests wait, and most come over connections that are already open, which refusing new ones does not touch; set `shed = \"requests\"` or `evict`"
            }
            Self::HeldChannels => {
                "requests share connections, as in HTTP/2, so holding one back holds many, which then come at once; set `action = \"reset\"`"
            }
            Self::Untracked => {
                "some open connections are untracked, so their requests always pass: the table is full, or they use MPTCP; spread them over more hosts"
            }
            Self::MarksMissing => {
                "sources are trusted but nothing from them arrives marked; something on the path may be clearing DSCP"
            }
        };
        f.write_str(text)
    }
}
