//! Single values as people write them, in the file or as flags.

use std::{fmt, net::SocketAddr, str::FromStr, time::Duration};

use shedder_common::{Tier, rules::Action};

use super::decode::deserialize_from_text;

deserialize_from_text!(TierName, Span, Share, Count, Rate, QuotaLimit, InterfaceName, Name);

/// An enum that is written as one of a few words, in any letter case.
macro_rules! keywords {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $word:literal),+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($variant),+ }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                match text.trim().to_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(format!("use one of: {}", [$($word),+].join(", "))),
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $word),+ })
            }
        }

        deserialize_from_text!($name);
    };
}

keywords!(Law { Adaptive = "adaptive", Ladder = "ladder" });
keywords!(Combine { Highest = "max", Weighted = "weighted" });
keywords!(
    /// What needs a token.
    Shed { Auto = "auto", Connections = "connections", Requests = "requests" }
);
keywords!(
    /// Where a service's packets are judged: on `interfaces`, or in each of its containers.
    Attach { Host = "host", Inside = "inside" }
);
keywords!(Untrusted { Ignore = "ignore", Lower = "lower" });
keywords!(ActionName { Drop = "drop", Reset = "reset", Http503 = "http-503" });
keywords!(
    /// Where the verdict runs: in the driver, or after the kernel has built a socket buffer.
    Mode { Auto = "auto", Native = "native", Tc = "tc", Generic = "generic" }
);

impl From<ActionName> for Action {
    fn from(name: ActionName) -> Self {
        match name {
            ActionName::Drop => Self::Drop,
            ActionName::Reset => Self::Reset,
            ActionName::Http503 => Self::Http503,
        }
    }
}

impl From<Action> for ActionName {
    fn from(action: Action) -> Self {
        match action {
            Action::Drop => Self::Drop,
            Action::Reset => Self::Reset,
            Action::Http503 => Self::Http503,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TierName(pub Tier);

impl FromStr for TierName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self).map_err(|error| error.to_string())
    }
}

/// Parses a duration with a unit, of more than zero and at most a year.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let Span(duration) = text.parse()?;
    if duration.is_zero() { Err("must be more than zero".into()) } else { Ok(duration) }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Span(pub Duration);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Lower case also keeps "5M" from meaning five months.
        match humantime::parse_duration(&text.trim().to_lowercase()) {
            Ok(duration) if duration <= Duration::from_hours(24 * 366) => Ok(Self(duration)),
            Ok(_) => Err("longer than the limit of a year".into()),
            Err(_) => Err("not a duration; give a number and a unit, like 20ms, 5s or 10m".into()),
        }
    }
}

fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
}

/// A fraction from 0 to 1, written so or as a percentage.
#[derive(Clone, Copy, Debug)]
pub(super) struct Share(pub f64);

impl FromStr for Share {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let fraction = match text.trim().strip_suffix('%') {
            Some(percent) => number(percent).map(|percent| percent / 100.0),
            None => number(text),
        };
        let share = fraction.filter(|fraction| *fraction <= 1.0).map(Self);
        share.ok_or_else(|| "not a share from 0 to 100%; write it like \"30%\" or 0.3".into())
    }
}

/// A finite number that is not negative.
#[derive(Clone, Copy, Debug)]
pub(super) struct Count(pub f64);

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        number(text).map(Self).ok_or_else(|| "not a number of zero or more, like 64 or 0.5".into())
    }
}

/// Events per second.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Rate(pub f64);

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rate = text.split_once('/').and_then(|(count, unit)| {
            let seconds = match unit.trim().to_lowercase().as_str() {
                "s" | "sec" | "second" => 1.0,
                "m" | "min" | "minute" => 60.0,
                "h" | "hour" => 3600.0,
                _ => return None,
            };
            Some(Self(number(count)? / seconds))
        });
        rate.ok_or_else(|| "not a rate; write it like \"5/s\", \"100/min\" or \"10/h\"".into())
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimals = if self.0 >= 100.0 { 1.0 } else { 1000.0 };
        f.pad(&format!("{}/s", (self.0 * decimals).round() / decimals))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QuotaLimit {
    Rate(Rate),
    /// A fraction of the group's new connections.
    Share(f64),
}

impl FromStr for QuotaLimit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('%') {
            text.parse().map(|Share(share)| Self::Share(share))
        } else {
            let cause = "not a quota; give a rate like \"5/s\" or a share like \"10%\"";
            text.parse().map(Self::Rate).map_err(|_| cause.into())
        }
    }
}

impl fmt::Display for QuotaLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rate(rate) => rate.fmt(f),
            Self::Share(share) => f.pad(&super::Unit::Share.show(*share)),
        }
    }
}

/// The name of a service, quota group or application signal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Name(pub String);

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.is_empty() || text.len() > 128 || !text.chars().all(crate::text::is_printable) {
            return Err("a name has 1 to 128 bytes and no control characters".into());
        }
        Ok(Self(text.into()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InterfaceName(String);

impl InterfaceName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for InterfaceName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let is_allowed = |c: char| crate::text::is_printable(c) && !matches!(c, '/' | ' ' | ',');
        if text.is_empty() || text.len() > 127 || !text.chars().all(is_allowed) {
            return Err("not an interface name; `ip link` lists them".into());
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for InterfaceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Where metrics are served, if anywhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MetricsAddress(pub Option<SocketAddr>);

impl FromStr for MetricsAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("off") {
            return Ok(Self(None));
        }
        let cause = "give an address and port like 127.0.0.1:9473 or [::]:9473, or `off`";
        // A template cannot know which kind of address it puts in brackets.
        let address = text.trim().parse().or_else(|_| text.trim().replace(['[', ']'], "").parse());
        address.map(|address| Self(Some(address))).map_err(|_| cause.into())
    }
}
