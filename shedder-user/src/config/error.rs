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

/// What a word processor or a web page puts in, and what was meant.
fn lookalike(c: char) -> Option<(&'static str, &'static str)> {
    Some(match c {
        '\u{201c}'..='\u{201f}' | '«' | '»' | '″' | '＂' => {
            ("a curly quote", "type a plain \" in its place")
        }
        '\u{2018}'..='\u{201b}' | '′' | '´' => ("a curly quote", "type a plain ' in its place"),
        '\u{a0}' | '\u{2007}' | '\u{202f}' => {
            ("a no-break space", "type a plain space in its place")
        }
        '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}' => {
            ("an invisible character", "delete it")
        }
        '\u{2010}'..='\u{2015}' | '−' => ("a typographic dash", "type a plain - in its place"),
        '＝' | '，' | '［' | '］' | '：' => {
            ("a full-width sign", "type the ASCII one in its place")
        }
        _ if c.is_whitespace() && !c.is_ascii() => {
            ("an unusual space", "type a plain space in its place")
        }
        _ => return None,
    })
}

impl Problem {
    /// Names a character on the faulty line that only looks right, since the parser's message will not.
    pub fn or_lookalike(self, text: &str) -> Self {
        let Some(before) =
            self.span.as_ref().filter(|span| span.end > 0).and_then(|span| text.get(..span.start))
        else {
            return self;
        };
        let mark = text.len() - text.trim_start_matches('\u{feff}').len();
        let start = before.rfind('\n').map_or(mark, |at| at + 1);
        let code = text[start..].split(['\n', '#']).next().unwrap_or_default();
        match code.char_indices().find_map(|(at, c)| Some((start + at, c, lookalike(c)?))) {
            Some((at, c, (name, fix))) => Self {
                span: Some(at..at + 1),
                message: format!(
                    "this is {name} (U+{:04X}); {fix} ({})",
                    u32::from(c),
                    self.message
                ),
            },
            None => self,
        }
    }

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
