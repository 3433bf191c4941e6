//! Where an `app` signal is read from: a metric on the application's Prometheus page.

use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
};

use super::decode::deserialize_from_text;

deserialize_from_text!(Page, MetricName, LabelName, LabelValue);

#[derive(Clone, Debug, PartialEq)]
pub struct Scrape {
    /// The signal's name, without `app.`.
    pub signal: String,
    pub page: Page,
    pub series: Series,
}

/// The series of one metric that have these labels, whatever others they have.
#[derive(Clone, Debug, PartialEq)]
pub struct Series {
    pub metric: String,
    pub labels: BTreeMap<String, String>,
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let labels = self.labels.iter().map(|(name, value)| format!("{name}={value:?}"));
        match crate::text::list(labels) {
            none if none.is_empty() => f.write_str(&self.metric),
            labels => write!(f, "{}{{{labels}}}", self.metric),
        }
    }
}

/// A plain HTTP URL that needs no name to be looked up.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Page {
    /// To be tried in turn.
    pub addresses: Vec<SocketAddr>,
    pub authority: String,
    /// With any query.
    pub path: String,
}

impl FromStr for Page {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let fail = |cause| format!("{cause}; write it like \"http://127.0.0.1:9090/metrics\"");
        let rest = match text.trim().split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => rest,
            _ => return Err(fail("only plain http is read")),
        };
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        if !path.bytes().all(|byte| byte.is_ascii_graphic() && !b"#<>`\"".contains(&byte)) {
            return Err(fail("the path has a character that needs percent-encoding"));
        }
        let with_port = authority.rsplit_once(':').filter(|(_, port)| !port.ends_with(']'));
        let (host, port) = with_port.unwrap_or((authority, "80"));
        let literal = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            Some(inside) => inside.parse().map(IpAddr::V6),
            None => host.parse().map(IpAddr::V4),
        };
        let hosts = match literal {
            Ok(address) => vec![address],
            Err(_) if host.eq_ignore_ascii_case("localhost") => {
                vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]
            }
            Err(_) => return Err(fail("the host must be an IP address or localhost")),
        };
        let port = port.parse().ok().filter(|port| *port != 0);
        let port = port.ok_or_else(|| fail("the port must be 1 to 65535"))?;
        Ok(Self {
            addresses: hosts.into_iter().map(|host| SocketAddr::new(host, port)).collect(),
            authority: authority.to_lowercase(),
            path: if path.is_empty() { "/" } else { path }.into(),
        })
    }
}

impl fmt::Display for Page {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http://{}{}", self.authority, self.path)
    }
}

fn identifier(text: &str) -> Option<String> {
    let text = text.trim();
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | ':');
    (text.starts_with(|c: char| !c.is_ascii_digit()) && text.chars().all(is_allowed))
        .then(|| text.into())
}

pub(super) struct MetricName(pub String);

impl FromStr for MetricName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let cause = "not a metric's name; write it as the page does, like \"db_pool_waiting\", and \
                     put any labels in `labels = { pool = \"main\" }`";
        identifier(text).map(Self).ok_or_else(|| cause.into())
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LabelName(pub String);

impl FromStr for LabelName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        identifier(text)
            .map(Self)
            .ok_or_else(|| "a label's name has only letters, digits and _".into())
    }
}

/// Any text, or a number such as a status code.
pub(super) struct LabelValue(pub String);

impl FromStr for LabelValue {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self(text.into()))
    }
}
