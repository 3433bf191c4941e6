//! Counts that take time in proportion to a service's sockets or threads.

use std::{collections::HashSet, net::SocketAddr};

use super::{Host, Known, host::read, parse, process, site::Site};
use crate::{
    config::{Service, SignalKind},
    sockets::{Socket, SocketId},
};

/// Long-lived connections whose requests are timed.
const SAMPLE: usize = 32;
/// Connections remembered from one census to the next.
pub const MAX_REMEMBERED: usize = 1 << 16;

/// Each part is `None` unless the service needs it.
#[derive(Clone, Debug, Default)]
pub struct Census {
    pub sockets: Option<Known<Sockets>>,
    pub threads: Option<Known<f64>>,
    pub run_queue: Option<Known<f64>>,
}

#[derive(Clone, Debug, Default)]
pub struct Sockets {
    pub open: usize,
    /// Those that the last census saw too, and a random sample of them.
    pub settled: usize,
    pub sample: Vec<SocketId>,
    /// The local end of one that a remote client made.
    pub local_end: Option<SocketAddr>,
}

impl Census {
    pub(super) fn update(&mut self, mut newer: Self) {
        if let Some(Ok(sockets)) = &mut newer.sockets {
            sockets.local_end = sockets.local_end.or(self.local_end());
        }
        *self = newer;
    }

    pub(super) fn local_end(&self) -> Option<SocketAddr> {
        self.sockets.as_ref()?.as_ref().ok()?.local_end
    }

    pub(super) fn in_flight(&self) -> Option<Known<f64>> {
        Some(
            self.sockets
                .as_ref()?
                .as_ref()
                .map(|sockets| sockets.open as f64)
                .map_err(Clone::clone),
        )
    }
}

/// Takes one service's censuses.
#[derive(Default)]
pub struct Counter {
    /// The cookies of the connections in the last one.
    seen: HashSet<u64>,
    run_queue: Option<f64>,
}

impl Counter {
    /// `on_settled` is shown each connection that the last census saw too.
    pub fn count(
        &mut self,
        service: &Service,
        site: &Site,
        host: &mut Host,
        on_settled: impl FnMut(&Socket),
    ) -> Census {
        let wants = |kind: SignalKind| service.has_signal(|wanted| *wanted == kind);
        let wants_sockets = site.is_elsewhere()
            || !service.evict.is_empty()
            || service.has_signal(|kind| {
                matches!(kind, SignalKind::InFlight | SignalKind::Latency { .. })
            });
        let proc = host.roots.proc.clone();
        let host_runnable = || {
            parse::runnable(&read(&proc.join("loadavg"))?)
                .ok_or_else(|| "cannot parse loadavg".to_owned())
        };
        let is_host = site.pids.is_empty() && service.cgroup.is_none();
        let sum = |count: fn(&std::path::Path, u32) -> u64| {
            site.pids.iter().map(|pid| count(&proc, *pid)).sum()
        };
        // The host's total would be far over a limit that is meant for one service.
        let threads = || match is_host {
            true => Err("the service's processes are not known; start it, or set `cgroup`".into()),
            false => Ok(sum(process::threads) as f64),
        };
        let run_queue = || {
            // The thread that reads the host's count is in it.
            let runnable = if is_host {
                host_runnable()?.saturating_sub(1)
            } else {
                sum(process::runnable_threads)
            };
            let cpus = match site.cpus.len() {
                0 => parse::cpu_times(&read(&proc.join("stat"))?).count().max(1),
                allowed => allowed,
            };
            // One look is chance, so each counts for half.
            let now = runnable as f64 / cpus as f64;
            Ok(*self
                .run_queue
                .insert(self.run_queue.map_or(now, |before| f64::midpoint(before, now))))
        };
        Census {
            threads: wants(SignalKind::Threads).then(threads),
            run_queue: wants(SignalKind::RunQueue).then(run_queue),
            sockets: wants_sockets.then(|| self.sockets(service, site, host, on_settled)),
        }
    }

    fn sockets(
        &mut self,
        service: &Service,
        site: &Site,
        host: &mut Host,
        mut on_settled: impl FnMut(&Socket),
    ) -> Known<Sockets> {
        let (earlier, mut sockets) = (std::mem::take(&mut self.seen), Sockets::default());
        let visit = |socket: Socket| {
            if !site.owns(service, &socket) {
                return;
            }
            sockets.open += 1;
            if !socket.id.peer().ip().is_loopback() {
                sockets.local_end = Some(socket.id.local());
            }
            if self.seen.len() < MAX_REMEMBERED {
                self.seen.insert(socket.id.cookie());
            }
            if earlier.contains(&socket.id.cookie()) {
                on_settled(&socket);
                sockets.settled += 1;
                if sockets.sample.len() < SAMPLE {
                    sockets.sample.push(socket.id);
                } else if let Some(replaced) =
                    sockets.sample.get_mut(fastrand::usize(..sockets.settled))
                {
                    *replaced = socket.id;
                }
            }
        };
        let ports = host.ports();
        let diag = host.namespaces.diag(&site.namespace);
        diag.and_then(|diag| diag.connections(&ports, !service.evict.is_empty(), visit))
            .map_err(|error| format!("cannot list sockets: {error}"))?;
        Ok(sockets)
    }
}
