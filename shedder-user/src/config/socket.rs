//! The name of a Unix socket.

use std::{fmt, path::PathBuf, str::FromStr};

use super::decode::deserialize_from_text;

/// What `sockaddr_un` has room for, after the zero that marks a name as abstract.
const MAX_ABSTRACT_BYTES: usize = 107;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SocketName {
    Path(PathBuf),
    Abstract(String),
}

deserialize_from_text!(SocketName);

impl FromStr for SocketName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        // As nginx and gunicorn write it.
        let text = text.strip_prefix("unix:").unwrap_or(text);
        match text.strip_prefix('@') {
            _ if !text.chars().all(crate::text::is_printable) => {
                Err("a socket's name has no control characters".into())
            }
            Some(name) if (1..=MAX_ABSTRACT_BYTES).contains(&name.len()) => {
                Ok(Self::Abstract(name.into()))
            }
            Some(_) => Err(format!("an abstract name has 1 to {MAX_ABSTRACT_BYTES} bytes")),
            None if text.starts_with('/') => Ok(Self::Path(text.into())),
            None => {
                Err("not a Unix socket; give its whole path, like \"/run/php/php-fpm.sock\", or \
                         \"@name\" for an abstract one; ports go in `observe-ports`"
                    .into())
            }
        }
    }
}

impl fmt::Display for SocketName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Abstract(name) => write!(f, "@{name}"),
        }
    }
}
