//! What the command line and the daemon say to each other.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use shedder_common::Tier;

use crate::{
    explain::{Explanation, Question},
    incidents::Incident,
    status::Status,
};

pub const MAX_REQUEST_BYTES: usize = 64 << 10;
/// The longest that an override, a pause or a report may last.
const MAX_DURATION: Duration = Duration::from_hours(24 * 366);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub enum Request {
    Status,
    Incidents,
    Override {
        keep_tier: Tier,
        lasting: Duration,
        service: Option<String>,
        #[serde(default)]
        replica: Option<String>,
    },
    ClearOverride {
        service: Option<String>,
        #[serde(default)]
        replica: Option<String>,
    },
    Pause {
        lasting: Option<Duration>,
    },
    Resume,
    Reload,
    Report {
        name: String,
        value: f64,
        lasting: Duration,
        service: Option<String>,
        #[serde(default)]
        replica: Option<String>,
    },
    Explain(Question),
}

impl Request {
    pub fn parse(line: &[u8]) -> Result<Self, String> {
        if line.len() > MAX_REQUEST_BYTES {
            return Err("the message is larger than the limit of 64 KiB".into());
        }
        let request = serde_json::from_slice(line).map_err(|error| {
            format!(
                "not a control message ({error}); use the `shedder` command of the daemon's release"
            )
        })?;
        match request {
            Self::Override { lasting, .. }
            | Self::Pause { lasting: Some(lasting) }
            | Self::Report { lasting, .. }
                if lasting > MAX_DURATION =>
            {
                Err("the duration is longer than the limit of a year".into())
            }
            Self::Report { value, .. } if !(value.is_finite() && value >= 0.0) => {
                Err("the value must be a number of zero or more".into())
            }
            request => Ok(request),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Response {
    Status(Box<Status>),
    Incidents(Vec<Incident>),
    Explanation(Explanation),
    Done(String),
    /// The request or the configuration is at fault: exit status 2.
    Refused(String),
    Failed(String),
}
