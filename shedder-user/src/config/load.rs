//! Reading the configuration from its source.

use std::{fmt, fs, io::Read, path::Path};

use super::{Config, ConfigError, Source, check, error::Problem};

pub const DEFAULT_PATH: &str = "/etc/shedder/shedder.toml";
pub const MAX_FILE_BYTES: u64 = 1 << 20;

impl Source {
    pub fn file(path: &Path) -> Self {
        Self { config: Some(path.to_owned()), ..Self::default() }
    }

    /// The file to read, if any.
    pub fn path(&self) -> Option<&Path> {
        let default = Path::new(DEFAULT_PATH);
        let is_needed = || self.ports.is_empty() && (!self.kubernetes || default.exists());
        self.config.as_deref().or_else(|| is_needed().then_some(default))
    }

    pub fn load(&self) -> Result<Config, ConfigError> {
        let text = self.path().map_or(Ok(String::new()), read)?;
        self.parse(&text)
    }

    /// Checks `text` as the file's content, with the flags applied.
    pub fn parse(&self, text: &str) -> Result<Config, ConfigError> {
        toml::from_str(text)
            .map_err(Problem::from)
            .and_then(|file| check::config(file, self))
            .map_err(|problem| problem.or_lookalike(text).locate(self.path(), text))
    }
}

fn read(path: &Path) -> Result<String, ConfigError> {
    let fail = |cause: &dyn fmt::Display| ConfigError(format!("{}: {cause}", path.display()));
    let mut bytes = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| fail(&format!("{error}; give the path of a readable TOML file")))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(fail(&"larger than the limit of 1 MiB; merge prefixes or remove comments"));
    }
    String::from_utf8(bytes).map_err(|error| fail(&format!("{error}; save the file as UTF-8")))
}
