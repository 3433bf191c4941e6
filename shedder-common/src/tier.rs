//! Tiers and the DSCP values that stand for them.

use core::{fmt, str::FromStr};

/// How much a connection matters. Ordered by number, so `P0 < P3` although P0 ranks highest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum Tier {
    /// Health checks and payments. Never shed.
    P0,
    /// Traffic that users wait for.
    P1,
    /// The default for unmarked traffic.
    P2,
    /// Background work. Shed first.
    P3,
}

impl Tier {
    /// Every tier, highest first.
    pub const ALL: [Self; 4] = [Self::P0, Self::P1, Self::P2, Self::P3];

    /// The tier numbered by the two lowest bits.
    #[inline(always)]
    pub const fn from_bits(bits: u64) -> Self {
        // SAFETY: 0 to 3 are exactly the discriminants. A `match` would become a lookup whose
        // range the BPF verifier cannot see.
        unsafe { core::mem::transmute::<u8, Self>((bits & 3) as u8) }
    }

    /// The tier's number, 0 to 3.
    #[inline(always)]
    pub const fn index(self) -> usize {
        self as usize
    }

    /// The tier for a retry of work in this tier: one lower, at worst P3.
    #[inline(always)]
    pub const fn for_retry(self) -> Self {
        // Two bits for each tier, P0's lowest.
        Self::from_bits(0b11_11_10_01 >> (2 * self as u64))
    }

    /// The tier for a call made on behalf of work in this tier: `wanted`, but never higher.
    #[inline(always)]
    pub fn for_child(self, wanted: Self) -> Self {
        self.max(wanted)
    }

    /// The mark that shedder writes for this tier: EF, AF31, AF21 or CS1.
    #[inline(always)]
    pub const fn dscp(self) -> Dscp {
        Dscp(u32::from_le_bytes([46, 26, 18, 8]).wrapping_shr(8 * self as u32) as u8)
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["P0", "P1", "P2", "P3"][self.index()])
    }
}

/// The text names no tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParseTierError;

impl fmt::Display for ParseTierError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            "not a tier; use P0, P1, P2 or P3 (or critical-plus, critical, sheddable-plus, sheddable)",
        )
    }
}

impl core::error::Error for ParseTierError {}

impl FromStr for Tier {
    type Err = ParseTierError;

    fn from_str(text: &str) -> Result<Self, ParseTierError> {
        const NAMES: [[&str; 3]; 4] = [
            ["p0", "0", "critical-plus"],
            ["p1", "1", "critical"],
            ["p2", "2", "sheddable-plus"],
            ["p3", "3", "sheddable"],
        ];
        let is_named = |tier: &Self| {
            NAMES[tier.index()].iter().any(|name| name.eq_ignore_ascii_case(text.trim()))
        };
        Self::ALL.into_iter().find(is_named).ok_or(ParseTierError)
    }
}

#[cfg(feature = "std")]
impl serde::Serialize for Tier {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(feature = "std")]
impl<'de> serde::Deserialize<'de> for Tier {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// A six-bit Differentiated Services code point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Dscp(u8);

impl Dscp {
    /// What traffic carries when nobody marked it.
    pub const UNMARKED: Self = Self(0);

    /// The code point with this value, if it is below 64.
    pub const fn new(value: u8) -> Option<Self> {
        if value < 64 { Some(Self(value)) } else { None }
    }

    /// The code point in an IPv4 TOS or IPv6 traffic class byte, whose two ECN bits are ignored.
    #[inline(always)]
    pub const fn from_traffic_class(byte: u8) -> Self {
        Self(byte >> 2)
    }

    /// The TOS or traffic class byte with this code point and no ECN bits.
    #[inline(always)]
    pub const fn traffic_class(self) -> u8 {
        self.0 << 2
    }

    /// The value, 0 to 63.
    #[inline(always)]
    pub const fn value(self) -> u8 {
        self.0
    }

    /// The tier in the default table, if it has this code point.
    #[inline(always)]
    pub const fn default_tier(self) -> Option<Tier> {
        match self.0 {
            40 | 44 | 46 | 48 | 56 => Some(Tier::P0),
            24 | 26 | 28 | 30 | 32 | 34 | 36 | 38 => Some(Tier::P1),
            16 | 18 | 20 | 22 => Some(Tier::P2),
            1 | 8 | 10 | 12 | 14 => Some(Tier::P3),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiers_parse_as_people_type_them() {
        for text in ["P1", "p1", "1", " Critical "] {
            assert_eq!(text.parse(), Ok(Tier::P1));
        }
        assert_eq!("sheddable-plus".parse(), Ok(Tier::P2));
        assert_eq!("P4".parse::<Tier>(), Err(ParseTierError));
    }

    #[test]
    fn a_written_mark_reads_back_as_its_tier() {
        for tier in Tier::ALL {
            assert_eq!(tier.dscp().default_tier(), Some(tier));
        }
    }

    #[test]
    fn derived_tiers_never_rank_higher() {
        assert_eq!(Tier::P2.for_child(Tier::P0), Tier::P2);
        assert_eq!(Tier::P1.for_child(Tier::P3), Tier::P3);
        assert_eq!(Tier::ALL.map(Tier::for_retry), [Tier::P1, Tier::P2, Tier::P3, Tier::P3]);
    }
}
