//! The kill switch, and the file that carries it over a restart.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};

use crate::{clock::Deadline, status};

#[derive(Clone, Copy, Debug)]
pub struct Pause {
    pub until: Option<Deadline>,
}

impl Pause {
    pub fn lasting(lasting: Option<Duration>) -> Self {
        Self { until: lasting.map(Deadline::after) }
    }

    pub fn describe(pause: Option<Self>) -> String {
        let Some(Self { until }) = pause else { return "resumed".into() };
        let end = until.map_or_else(|| "`shedder resume`".into(), |it| status::timestamp(it.shown));
        format!("paused: admitting everything until {end}")
    }
}

/// Exists while paused. It holds the end as an RFC 3339 time, or nothing for no end.
pub struct PauseFile(PathBuf);

impl PauseFile {
    pub fn beside(socket: &Path) -> Self {
        Self(socket.with_added_extension("paused"))
    }

    pub fn load(&self) -> Option<Pause> {
        // A file that cannot be understood still says that someone wanted a pause.
        let text = self.0.exists().then(|| fs::read_to_string(&self.0).unwrap_or_default())?;
        match humantime::parse_rfc3339(text.trim()) {
            Ok(end) => Some(Pause::lasting(Some(end.duration_since(SystemTime::now()).ok()?))),
            Err(_) => Some(Pause::lasting(None)),
        }
    }

    pub fn store(&self, pause: Option<Pause>) -> Result<()> {
        let removed = fs::remove_file(&self.0).or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => Ok(()),
            _ => Err(error),
        });
        let written = removed.and_then(|()| {
            let Some(Pause { until }) = pause else { return Ok(()) };
            let text = until.map(|until| status::timestamp(until.shown) + "\n").unwrap_or_default();
            // Never through a link that someone else has put there.
            io::Write::write_all(&mut fs::File::create_new(&self.0)?, text.as_bytes())
        });
        written.with_context(|| format!("cannot write {}", self.0.display()))
    }
}
