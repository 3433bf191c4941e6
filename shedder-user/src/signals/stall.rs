//! The pressure stall (PSI) signals: the share of time in which some task waited for a resource.

use std::{collections::VecDeque, path::PathBuf, time::Duration};

use super::{Host, Known, not_yet, parse, site::Site};
use crate::config::SignalKind;

pub(super) const RESOURCES: [(SignalKind, &str); 3] = [
    (SignalKind::MemoryStall, "memory"),
    (SignalKind::CpuStall, "cpu"),
    (SignalKind::IoStall, "io"),
];

/// Readings kept. The kernel's own averages span ten seconds or more, too slow to act on.
const WINDOW: usize = 6;

type Totals = Vec<(PathBuf, Duration)>;

pub(super) fn read(now: Duration, resource: &str, site: &Site, host: &mut Host) -> Known<Totals> {
    let mut paths: Vec<_> = site
        .pressure_cgroups
        .iter()
        .map(|cgroup| cgroup.join(format!("{resource}.pressure")))
        .collect();
    if paths.is_empty() {
        paths.push(host.roots.proc.join("pressure").join(resource));
    }
    let total = |path: PathBuf| {
        let text = host
            .file(now, path.clone())
            .map_err(|why| format!("{why}; PSI may need psi=1 at boot"))?;
        let stalled = parse::stalled(text)
            .ok_or_else(|| format!("{} has no `some` total", path.display()))?;
        Ok((path, stalled))
    };
    paths.into_iter().map(total).collect()
}

pub(super) struct StallMeter {
    history: Known<VecDeque<(Duration, Totals)>>,
}

impl Default for StallMeter {
    fn default() -> Self {
        Self { history: not_yet() }
    }
}

impl StallMeter {
    pub fn observe(&mut self, now: Duration, totals: Known<Totals>) {
        let mut history =
            std::mem::replace(&mut self.history, Ok(VecDeque::new())).unwrap_or_default();
        self.history = totals.map(|totals| {
            history.push_front((now, totals));
            history.truncate(WINDOW);
            history
        });
    }

    /// That of the cgroup that stalls most.
    pub fn share(&self) -> Known<f64> {
        let history = self.history.as_ref().map_err(Clone::clone)?;
        let (Some((now, new)), Some((then, old)), 3..) =
            (history.front(), history.back(), history.len())
        else {
            return not_yet();
        };
        let growth = new.iter().filter_map(|(path, total)| {
            Some(total.saturating_sub(old.iter().find(|(known, _)| known == path)?.1))
        });
        growth
            .max()
            .map_or_else(not_yet, |stalled| Ok(stalled.div_duration_f64(*now - *then).min(1.0)))
    }
}
