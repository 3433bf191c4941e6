//! What is asked, and answered.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use shedder_common::Tier;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    pub from: IpAddr,
    pub to: Option<IpAddr>,
    pub port: u16,
    pub tcp: bool,
    pub dscp: u8,
    #[serde(default)]
    pub request: Option<HttpRequest>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HttpRequest {
    pub method: String,
    pub path: String,
    pub host: Option<String>,
    /// Each like `Name: value`.
    pub headers: Vec<String>,
}

impl Default for HttpRequest {
    fn default() -> Self {
        Self { method: "GET".into(), path: "/".into(), host: None, headers: Vec::new() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    /// How the tier was arrived at, or why there is none.
    pub steps: Vec<String>,
    pub protected: Option<Protected>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Protected {
    pub service: String,
    /// P0 for an exempt source.
    pub tier: Tier,
    pub action: String,
    pub dry_run: bool,
}
