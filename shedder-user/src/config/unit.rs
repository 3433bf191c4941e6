//! What a signal is measured in.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Unit {
    Seconds,
    Share,
    Count,
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        let tenths = |value: f64| (value * 10.0).round() / 10.0;
        match self {
            Self::Seconds if value < 0.1 => format!("{}ms", tenths(value * 1e3)),
            Self::Seconds if value < 10.0 => format!("{:.0}ms", value * 1e3),
            Self::Seconds => format!("{}s", tenths(value)),
            Self::Share => format!("{}%", tenths(value * 100.0)),
            Self::Count if value < 1e9 => format!("{}", (value * 1e3).round() / 1e3),
            Self::Count => format!("{value:.2e}"),
        }
    }
}
