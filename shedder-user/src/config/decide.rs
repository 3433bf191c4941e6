//! `decide`: where a proxy asks about each request.

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    str::FromStr,
};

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
    listen: Option<Spanned<Listen>>,
    port: Option<Spanned<Count>>,
    group: Option<Spanned<Name>>,
    refuse_status: Option<Spanned<Count>>,
    #[serde(default)]
    pub trust_priority: Vec<Prefix>,
}

impl DecideFile {
    pub fn listen(&self) -> Result<Spanned<Listen>, Problem> {
        match (&self.listen, &self.port) {
            (Some(listen), None) => Ok(listen.clone()),
            (Some(_), Some(port)) => {
                Err(problem(port, "`port` is short for `listen`; keep one of them"))
            }
            (None, Some(port)) => {
                let Count(number) = *port.get_ref();
                if number.fract() != 0.0 || !(1.0..65536.0).contains(&number) {
                    return Err(problem(port, "a port is 1 to 65535, like 9474"));
                }
                let address = (Ipv4Addr::LOCALHOST, number as u16).into();
                Ok(Spanned::new(port.span(), Listen::Loopback(address)))
            }
            (None, None) => {
                let message = "`decide` does not say where to listen; add `port = 9474`".into();
                Err(Problem { span: None, message })
            }
        }
    }
}

pub(super) fn check(
    file: Option<DecideFile>,
    routes: Vec<RouteFile>,
) -> Result<Option<Decide>, Problem> {
    let Some(file) = file else {
        let message = "only a proxy can see routes; add `decide = { port = 9474 }` to the service";
        return routes.first().map_or(Ok(None), |route| Err(problem(&route.tier, message)));
    };
    let listen = file.listen()?.into_inner();
    if let (Some(group), Listen::Loopback(_)) = (&file.group, &listen) {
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
        listen,
        group: file.group.map(|group| group.into_inner().0),
        refuse_status,
        trust_priority: file.trust_priority,
        routes: route::check(routes)?,
    }))
}
