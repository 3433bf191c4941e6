//! Port specs: `PORT[-PORT][/tcp|/quic|/udp][=TIER]`.

use std::{fmt, ops::RangeInclusive, str::FromStr};

use shedder_common::{Tier, rules::Protocol};

use super::{decode::deserialize_from_text, value::TierName};

/// SSH and BGP: losing either takes away the means to fix things.
pub const LIFELINES: [u16; 2] = [22, 179];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortSpec {
    first: u16,
    last: u16,
    /// Whether it was written as a range, whatever is left of it.
    is_range: bool,
    pub protocol: Protocol,
    pub tier: Option<Tier>,
}

deserialize_from_text!(PortSpec);

pub fn protocol_name(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Tcp => "tcp",
        Protocol::Quic => "quic",
        Protocol::Udp => "udp",
    }
}

impl PortSpec {
    pub fn is_tcp(&self) -> bool {
        self.protocol == Protocol::Tcp
    }

    pub fn is_range(&self) -> bool {
        self.is_range
    }

    pub fn bounds(&self) -> RangeInclusive<u16> {
        self.first..=self.last
    }

    pub fn covers(&self, tcp: bool, port: u16) -> bool {
        tcp == self.is_tcp()
            && self.bounds().contains(&port)
            && !(tcp && self.is_range && LIFELINES.contains(&port))
    }

    /// The lowest port that both cover.
    pub fn overlap(&self, other: &Self) -> Option<u16> {
        let tcp = self.is_tcp();
        let common = self.first.max(other.first)..=self.last.min(other.last);
        // Past a lifeline, the next port decides.
        common.take(2).find(|&port| self.covers(tcp, port) && other.covers(tcp, port))
    }

    /// What is left of this spec without the ports of `other`.
    pub(super) fn without(self, other: &Self) -> Vec<Self> {
        if self.overlap(other).is_none() {
            return vec![self];
        }
        let below = (self.first < other.first).then(|| Self { last: other.first - 1, ..self });
        let above = (self.last > other.last).then(|| Self { first: other.last + 1, ..self });
        below.into_iter().chain(above).collect()
    }
}

impl FromStr for PortSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (text, tier) = match text.split_once('=') {
            Some((text, tier)) => (text, Some(tier.parse::<TierName>()?.0)),
            None => (text, None),
        };
        let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        let protocol = [Protocol::Tcp, Protocol::Quic, Protocol::Udp]
            .into_iter()
            .find(|known| protocol_name(*known).eq_ignore_ascii_case(protocol.trim()))
            .ok_or("unknown protocol; use /tcp, /quic or /udp")?;
        let port = |text: &str| {
            text.trim().parse().ok().filter(|port| *port != 0).ok_or(
                "a port is 1 to 65535; write PORT[-PORT][/tcp|/quic|/udp][=TIER], like 8443=P1",
            )
        };
        let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
        let (first, last): (u16, u16) = (port(first)?, port(last)?);
        if first > last {
            return Err(format!("the range runs backwards; write {last}-{first}"));
        }
        Ok(Self { first, last, is_range: first < last, protocol, tier })
    }
}

impl fmt::Display for PortSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.first)?;
        if self.is_range {
            write!(f, "-{}", self.last)?;
        }
        write!(f, "/{}", protocol_name(self.protocol))?;
        self.tier.map_or(Ok(()), |tier| write!(f, "={tier}"))
    }
}
