//! Faults in the configuration, and where in the file they are.

use std::{fmt, ops::Range, path::Path};

use toml::Spanned;

/// A fault in the configuration, with the place in the file if it has one.
pub(super) struct Problem {
    pub span: Option<Range<usize>>,
    pub message: String,
}

pub(super) fn problem<T>(at: &Spanned<T>, message: impl Into<String>) -> Problem {
    Problem { span: Some(at.span()), message: message.into() }
}

impl From<toml::de::Error> for Problem {
    fn from(error: toml::de::Error) -> Self {
        Self { span: error.span(), message: error.message().to_owned() }
    }
}

impl Problem {
    pub fn locate(self, path: Option<&Path>, text: &str) -> ConfigError {
        let path = path.map(|path| path.display().to_string());
        let before = self.span.filter(|span| span.end > 0).and_then(|span| text.get(..span.start));
        let place = match before {
            Some(before) => {
                let line = before.matches('\n').count() + 1;
                let column = before.rsplit('\n').next().map_or(0, |line| line.chars().count()) + 1;
                Some(format!("{}, line {line}, column {column}", path.as_deref().unwrap_or("file")))
            }
            None => path,
        };
        ConfigError(match place {
            Some(place) => format!("{place}: {}", self.message),
            None => self.message,
        })
    }
}

/// Bad configuration or bad usage: exit status 2.
#[derive(Debug)]
pub struct ConfigError(pub String);

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ConfigError {}
