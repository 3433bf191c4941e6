//! Address prefixes.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
    str::FromStr,
};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use shedder_common::packet::Address;

use super::decode::deserialize_from_text;

deserialize_from_text!(Prefix);

/// An address prefix; a bare address is a prefix of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefix(IpNet);

impl From<IpAddr> for Prefix {
    fn from(address: IpAddr) -> Self {
        Self(address.into())
    }
}

impl Prefix {
    pub const ALL: [Self; 2] = [
        Self(IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, 0))),
        Self(IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::UNSPECIFIED, 0))),
    ];

    /// The addresses covered, numbered as [`Address`] does. An IPv6 prefix never covers IPv4.
    pub fn ranges(self) -> impl Iterator<Item = RangeInclusive<u128>> {
        const MAPPED: RangeInclusive<u128> = 0xffff << 32..=(1 << 48) - 1;
        let [first, last] =
            [self.0.network(), self.0.broadcast()].map(|end| Address::from(end).to_bits());
        let around_ipv4 = first < *MAPPED.start() && last >= *MAPPED.end();
        let (below, above) = if around_ipv4 {
            (first..=MAPPED.start() - 1, Some(MAPPED.end() + 1..=last))
        } else {
            (first..=last, None)
        };
        [below].into_iter().chain(above).filter(|range| !range.is_empty())
    }

    pub fn first(self) -> Address {
        self.0.network().into()
    }

    pub fn contains(self, address: IpAddr) -> bool {
        let bits = Address::from(address).to_bits();
        self.ranges().any(|range| range.contains(&bits))
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.contains(other.0.broadcast()) || other.contains(self.0.broadcast())
    }
}

impl FromStr for Prefix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text: String = text.split('/').map(str::trim).collect::<Vec<_>>().join("/");
        // The standard parser refuses leading zeroes, which some tools read as octal.
        let address: Option<IpAddr> = text.split('/').next().and_then(|first| first.parse().ok());
        let net = address.and_then(|address| {
            if text.contains('/') { text.parse().ok() } else { Some(IpNet::from(address)) }
        });
        net.map(|net| Self(net.trunc())).ok_or_else(|| {
            "not an address or prefix; write it like 10.0.9.7, 10.0.0.0/8 or 2001:db8::/32".into()
        })
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
