//! Log lines on standard error, through a bounded queue so that a stuck reader stalls nothing.

use std::{
    io::Write,
    sync::{
        Mutex, OnceLock, PoisonError,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
    time::{Duration, SystemTime},
};

use log::{Level, LevelFilter, Metadata, Record};

use crate::text::printable;

const QUEUED_LINES: usize = 1024;

enum Entry {
    Line(String),
    Flush(mpsc::Sender<()>),
}

struct Logger {
    queue: SyncSender<Entry>,
    /// Held here until the writer starts.
    backlog: Mutex<Option<Receiver<Entry>>>,
    dropped: AtomicU64,
}

static LOGGER: OnceLock<Logger> = OnceLock::new();

/// Starts queueing lines. Nothing is written until [`start_writer`] or [`finish`].
pub fn init(level: LevelFilter) {
    let logger = LOGGER.get_or_init(|| {
        let (queue, backlog) = mpsc::sync_channel(QUEUED_LINES);
        Logger { queue, backlog: Mutex::new(Some(backlog)), dropped: AtomicU64::new(0) }
    });
    if log::set_logger(logger).is_ok() {
        log::set_max_level(level);
    }
}

/// Starts the writing thread. It has the capabilities of the caller, so drop those first.
pub fn start_writer() {
    let take =
        |logger: &Logger| logger.backlog.lock().unwrap_or_else(PoisonError::into_inner).take();
    let Some(entries) = LOGGER.get().and_then(take) else { return };
    let write = move || {
        for entry in entries {
            let is_lost = match entry {
                Entry::Line(line) => std::io::stderr().write_all(line.as_bytes()).is_err(),
                Entry::Flush(done) => done.send(()).is_err(),
            };
            if let Some(logger) = LOGGER.get() {
                logger.dropped.fetch_add(is_lost.into(), Ordering::Relaxed);
            }
        }
    };
    // Without the thread the queue fills and lines are counted as dropped.
    let _ = thread::Builder::new().name("log".into()).spawn(write);
}

/// Lines lost because standard error would not take them.
pub fn dropped_lines() -> u64 {
    LOGGER.get().map_or(0, |logger| logger.dropped.load(Ordering::Relaxed))
}

impl log::Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        // aya's own lines are about its internals.
        metadata.level() <= log::max_level()
            && (!metadata.target().starts_with("aya") || log::max_level() >= Level::Trace)
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let time = humantime::format_rfc3339_millis(SystemTime::now());
        let line =
            format!("{time} {:5} {}\n", record.level(), printable(&record.args().to_string()));
        if self.queue.try_send(Entry::Line(line)).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// aya-log calls this after every line, so it must not wait.
    fn flush(&self) {}
}

/// Waits for what is queued to be written, but not for long on a reader that is stuck.
pub fn finish() {
    start_writer();
    let (done, flushed) = mpsc::channel();
    if LOGGER.get().is_some_and(|logger| logger.queue.try_send(Entry::Flush(done)).is_ok()) {
        let _ = flushed.recv_timeout(Duration::from_millis(500));
    }
}
