//! Showing on a terminal how far through a file the reader is.

use std::{
    fs::File,
    io::{self, IsTerminal, Seek, Write},
    time::{Duration, Instant},
};

pub struct Progress<'a> {
    file: Option<&'a File>,
    shown_at: Instant,
}

impl<'a> Progress<'a> {
    pub fn new(file: Option<&'a File>) -> Self {
        Self { file, shown_at: Instant::now() }
    }

    pub fn show(&mut self, frames: u64) -> io::Result<()> {
        if frames.is_multiple_of(1 << 14)
            && self.shown_at.elapsed() > Duration::from_millis(250)
            && io::stderr().is_terminal()
        {
            let done = self.file.and_then(|mut file| {
                (100 * file.stream_position().ok()?).checked_div(file.metadata().ok()?.len())
            });
            let percent = done.map(|percent| format!(", {percent}%")).unwrap_or_default();
            self.shown_at = Instant::now();
            // The cursor stays at the start of the line, so whatever comes next writes over it.
            write!(io::stderr(), "{frames} frames{percent}\x1b[K\r")?;
        }
        Ok(())
    }
}
