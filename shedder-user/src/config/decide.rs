//! `decide`: where a proxy asks about each request.

use std::{fmt, net::SocketAddr, path::PathBuf, str::FromStr};

use serde::Deserialize;
use toml::Spanned;

use super::{
    Prefix, SocketName,
    decode::deserialize_from_text,
    error::{Problem, problem},
    route::{self, Route, RouteFile},
    value::{Count, Name},
};

/// What `sockaddr_un` has room for.
const MAX_PATH_BYTES: usize = 107;

#[derive(Clone, Debug, PartialEq)]
pub struct Decide {
    pub listen: Listen,
    pub group: Option<String>,
    pub refuse_status: u16,
    pub trust_priority: Vec<Prefix>,
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Listen {
    Unix(PathBuf),
    Loopback(SocketAddr),
}

deserialize_from_text!(Listen);

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = text.trim().to_lowercase().replace("localhost:", "127.0.0.1:");
        match (address.parse::<SocketAddr>(), text.parse()) {
            (Ok(address), _) if address.ip().is_loopback() && address.port() != 0 => Ok(Self::Loopback(address)),
            (Ok(_), _) => Err("whoever can ask can spend the service's capacity, so give a loopback address and a port, like \"127.0.0.1:9474\"".into()),
            (_, Ok(SocketName::Path(path))) if path.as_os_str().len() <= MAX_PATH_BYTES => Ok(Self::Unix(path)),
            (_, Ok(SocketName::Path(_))) => Err(format!("a socket's path has at most {MAX_PATH_BYTES} bytes")),
            _ => Err("give a socket's whole path, like \"/run/shedder/shop.sock\", or a loopback address, like \"127.0.0.1:9474\"".into()),
        }
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => path.display().fmt(f),
            Self::Loopback(address) => address.fmt(f),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct DecideFile {
    pub listen: Spanned<Listen>,
    group: Option<Spanned<Name>>,
    refuse_status: Option<Spanned<Count>>,
    #[serde(default)]
    pub trust_priority: Vec<Prefix>,
}

pub(super) fn check(
    file: Option<DecideFile>,
    routes: Vec<RouteFile>,
) -> Result<Option<Decide>, Problem> {
    let Some(file) = file else {
        let message = "only a proxy can see routes; add `decide = { listen = \"/run/shedder/NAME.sock\" }` to the service";
        return routes.first().map_or(Ok(None), |route| Err(problem(&route.tier, message)));
    };
    if let (Some(group), Listen::Loopback(_)) = (&file.group, file.listen.get_ref()) {
        return Err(problem(
            group,
            "only a Unix socket has a group; remove this, or listen at a path",
        ));
    }
    let refuse_status = match &file.refuse_status {
        None => 503,
        Some(status) => match status.get_ref().0 {
            // Those answer a question that cannot be read.
            400.0 | 414.0 | 431.0 => None,
            code => (code.fract() == 0.0 && (401.0..600.0).contains(&code)).then_some(code as u16),
        }
        .ok_or_else(|| {
            problem(
                status,
                "refuse-status is from 401 to 599, but not 414 or 431; use 503, 429 or 403",
            )
        })?,
    };
    Ok(Some(Decide {
        listen: file.listen.into_inner(),
        group: file.group.map(|group| group.into_inner().0),
        refuse_status,
        trust_priority: file.trust_priority,
        routes: route::check(routes)?,
    }))
}
