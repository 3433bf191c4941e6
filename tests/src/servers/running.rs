//! A server that has been started.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::{
    recipes,
    spec::{Kind, Spec},
    tree::Tree,
};
use crate::{
    host::{Pair, Side},
    load::{Load, raise_descriptor_limit},
    millis, secs, wait_until,
};

/// What a server does when it is saturated.
#[derive(Clone, Copy)]
pub struct Capacity {
    /// Requests a second.
    pub rate: f64,
    /// The share of the server's CPU that is busy.
    pub cpu: f64,
}

pub struct Running {
    /// The program that clients connect to.
    pub front: Tree,
    pub backend: Option<Tree>,
    spec: Spec,
    directory: TempDir,
}

impl Running {
    /// Starts a server on the pair's server host, and returns once it answers and is warm. It dies
    /// with the calling thread.
    pub fn start(spec: Spec, pair: &Pair) -> Result<Self> {
        raise_descriptor_limit()?;
        let directory = tempfile::Builder::new().prefix("shedder-server-").tempdir()?;
        // Workers run as other users.
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o755))?;
        let (front, backend) = recipes::start(spec, pair, directory.path())?;
        let mut running = Self { front, backend, spec, directory };
        running.warm_up(pair).with_context(|| format!("{spec:?}:\n{}", running.log()))?;
        Ok(running)
    }

    fn warm_up(&mut self, pair: &Pair) -> Result<()> {
        let brief = Spec { cost: self.spec.cost.min(millis(5)), ..self.spec };
        wait_until("the server answers", secs(60), || {
            for tree in self.backend.iter_mut().chain([&mut self.front]) {
                ensure!(!tree.has_ended()?, "the server has ended");
            }
            let records = Load { callers: 1, ..brief.saturating(millis(20)) }.run(&pair.client)?;
            Ok(records.0.iter().any(|record| record.latency.is_some()))
        })?;
        // Pools fill, and the JVM compiles.
        let lasting = if self.spec.kind == Kind::Tomcat { secs(3) } else { millis(400) };
        brief.saturating(lasting).run(&pair.client).map(drop)
    }

    /// Saturates it for 2 s, or four requests' cost if that is longer.
    pub fn capacity(&self, pair: &Pair) -> Result<Capacity> {
        let Spec { workers, cost, .. } = self.spec;
        let lasting = secs(2).max(4 * cost);
        let (start, busy) = (Instant::now(), Side::Server.busy_time()?);
        let records = self.spec.saturating(lasting).run(&pair.client)?.0;
        let cpu = (Side::Server.busy_time()? - busy).div_duration_f64(start.elapsed());
        let served: Option<Vec<_>> = records.iter().map(|record| record.served_at()).collect();
        let mut ends = served.with_context(|| format!("a request failed:\n{}", self.log()))?;
        ends.retain(|end| *end < lasting);
        ends.sort();
        // Workers finish in waves, so count whole waves, from the end of the first.
        let waves = ends.len() / workers;
        ensure!(waves > 1, "too few requests were served to tell the capacity");
        let took = ends[waves * workers - 1] - ends[workers - 1];
        Ok(Capacity { rate: ((waves - 1) * workers) as f64 / took.as_secs_f64(), cpu })
    }

    /// Makes the gunicorn workers that start from here on take this long to boot.
    pub fn slow_down_boot(&self, lasting: Duration) -> Result<()> {
        Ok(fs::write(
            self.directory.path().join("boot-seconds"),
            lasting.as_secs_f64().to_string(),
        )?)
    }

    /// Where its files and sockets are.
    pub fn directory(&self) -> &std::path::Path {
        self.directory.path()
    }

    /// The last lines that its programs wrote.
    pub fn log(&self) -> String {
        let log = fs::read_to_string(self.directory.path().join("log")).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(30)..].join("\n")
    }
}
