//! DSCP values by name or number, and the tiers that the file gives them.

use std::{collections::BTreeMap, fmt, str::FromStr};

use shedder_common::{Dscp, Tier};
use toml::Spanned;

use super::{
    decode::deserialize_from_text,
    error::{Problem, problem},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NamedDscp(pub Dscp);

deserialize_from_text!(NamedDscp);

fn name(value: u8) -> Option<String> {
    let (class, low) = (value / 8, value % 8);
    match (value, class, low) {
        (1, ..) => Some("LE".into()),
        (44, ..) => Some("VA".into()),
        (46, ..) => Some("EF".into()),
        (_, _, 0) => Some(format!("CS{class}")),
        (_, 1..=4, 2 | 4 | 6) => Some(format!("AF{class}{}", low / 2)),
        _ => None,
    }
}

impl FromStr for NamedDscp {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_uppercase();
        let value = match text.strip_prefix("0X") {
            Some(hex) => u8::from_str_radix(hex, 16).ok(),
            None => text.parse().ok(),
        };
        let value = value
            .or_else(|| (0..64).find(|value| name(*value).is_some_and(|name| name == text)))
            .ok_or("not a DSCP; use a name like EF, AF31 or CS1, or a number from 0 to 63")?;
        Dscp::new(value).map(Self).ok_or_else(|| {
            format!(
                "a DSCP is 0 to 63, and this looks like a TOS byte: did you mean {}?",
                value >> 2
            )
        })
    }
}

impl fmt::Display for NamedDscp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&name(self.0.value()).unwrap_or_else(|| self.0.value().to_string()))
    }
}

/// The default table with the file's `[dscp]` merged into it.
pub(super) fn table(
    written: &BTreeMap<Spanned<String>, Vec<Spanned<NamedDscp>>>,
) -> Result<[Option<Tier>; 64], Problem> {
    let mut table = std::array::from_fn(|value| Dscp::new(value as u8)?.default_tier());
    let mut given = BTreeMap::new();
    for (key, values) in written {
        let tier = key.get_ref().parse().ok();
        if tier.is_none() && !key.get_ref().trim().eq_ignore_ascii_case("ignore") {
            let message =
                format!("unknown key {:?} in [dscp]; use P0 to P3 or ignore", key.get_ref());
            return Err(problem(key, message));
        }
        for value in values {
            let named = value.get_ref();
            if given.insert(named.0, tier).is_some_and(|earlier| earlier != tier) {
                return Err(problem(
                    value,
                    format!("DSCP {named} is listed under two keys; keep one"),
                ));
            }
            table[usize::from(named.0.value())] = tier;
        }
    }
    Ok(table)
}
