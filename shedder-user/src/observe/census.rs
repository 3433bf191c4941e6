//! Counts that take time in proportion to a service's sockets or threads.

use std::{collections::HashSet, net::SocketAddr, path::Path};

use super::Finding;
use crate::{
    config::{Service, SignalKind},
    discovery::{ServiceScope, SocketTables},
    engine::{Known, observation::Census},
    procfs::{Roots, parse, process, read},
    sockets::Socket,
};

/// Connections remembered from one census to the next.
const MAX_REMEMBERED: usize = 1 << 16;

/// What one service's census leaves for the next.
#[derive(Default)]
pub struct CensusTaker {
    /// The cookies of its connections.
    seen: HashSet<u64>,
}

pub struct CensusSubject<'a> {
    pub service: &'a Service,
    pub scope: &'a Known<ServiceScope>,
    pub taker: &'a mut CensusTaker,
}

/// One service's part of a walk over a namespace's connections.
struct Tally<'a> {
    index: usize,
    service: &'a Service,
    scope: &'a ServiceScope,
    earlier: HashSet<u64>,
    seen: &'a mut HashSet<u64>,
    connections: usize,
    local_end: Option<SocketAddr>,
}

impl Tally<'_> {
    /// Returns whether the last census saw it too.
    fn count(&mut self, socket: &Socket) -> bool {
        self.connections += 1;
        if !socket.id.peer().ip().is_loopback() && self.service.replica.is_none() {
            self.local_end = Some(socket.id.local());
        }
        if self.seen.len() < MAX_REMEMBERED {
            self.seen.insert(socket.id.cookie());
        }
        self.earlier.contains(&socket.id.cookie())
    }
}

/// Counts for every service, walking each namespace's connections once. Returns what was found of
/// each, by its index. `on_settled` is shown each connection that the last census saw too.
pub fn take_censuses(
    subjects: Vec<CensusSubject>,
    roots: &Roots,
    tables: &mut SocketTables,
    mut on_settled: impl FnMut(usize, &Socket),
) -> Vec<(usize, Finding)> {
    let (mut censuses, mut tallies) = (Vec::new(), Vec::new());
    for (index, CensusSubject { service, scope, taker }) in subjects.into_iter().enumerate() {
        let wants = |kind: SignalKind| service.has_signal(|wanted| *wanted == kind);
        let known = || scope.as_ref().map_err(Clone::clone);
        censuses.push(Census {
            threads: wants(SignalKind::Threads).then(|| threads(service, known()?, roots)),
            runnable_per_cpu: wants(SignalKind::RunQueue)
                .then(|| runnable_per_cpu(service, known()?, roots)),
            connections: scope.as_ref().err().map(|why| Err(why.clone())),
        });
        if let Some(scope) = scope.as_ref().ok().filter(|scope| needs_connections(service, scope)) {
            let (earlier, seen) = (std::mem::take(&mut taker.seen), &mut taker.seen);
            let (connections, local_end) = Default::default();
            tallies.push(Tally { index, service, scope, earlier, seen, connections, local_end });
        }
    }
    let (ports, mut findings) = (tables.ports(), Vec::new());
    tallies.sort_by_key(|tally| tally.scope.namespace.key());
    for group in tallies.chunk_by_mut(|a, b| a.scope.namespace.key() == b.scope.namespace.key()) {
        let with_info = group.iter().any(|tally| !tally.service.evict.is_empty());
        let walked = tables.diag(&group[0].scope.namespace).and_then(|diag| {
            diag.connections(&ports, with_info, |socket| {
                for tally in group.iter_mut().filter(|it| it.scope.owns(it.service, &socket)) {
                    if tally.count(&socket) {
                        on_settled(tally.index, &socket);
                    }
                }
            })
        });
        for tally in group {
            censuses[tally.index].connections = Some(match &walked {
                Ok(()) => Ok(tally.connections as f64),
                Err(error) => Err(format!("cannot list sockets: {error}").into()),
            });
            findings.extend(tally.local_end.map(|end| (tally.index, Finding::LocalEnd(end))));
        }
    }
    findings.extend(censuses.into_iter().map(Finding::Census).enumerate());
    findings
}

pub fn needs_census(service: &Service, scope: &Known<ServiceScope>) -> bool {
    service.has_signal(|kind| matches!(kind, SignalKind::Threads | SignalKind::RunQueue))
        || scope.as_ref().is_ok_and(|scope| needs_connections(service, scope))
}

fn needs_connections(service: &Service, scope: &ServiceScope) -> bool {
    // Only from outside must it be found what DNAT makes of the local end.
    scope.is_elsewhere() && service.replica.is_none()
        || !service.evict.is_empty()
        || service.has_signal(|kind| *kind == SignalKind::InFlight)
}

fn is_whole_host(service: &Service, scope: &ServiceScope) -> bool {
    scope.pids.is_empty() && service.cgroup.is_none() && service.replica.is_none()
}

fn sum(scope: &ServiceScope, roots: &Roots, count: fn(&Path, u32) -> u64) -> u64 {
    scope.pids.iter().map(|pid| count(&roots.proc, *pid)).sum()
}

fn threads(service: &Service, scope: &ServiceScope, roots: &Roots) -> Known<f64> {
    // The host's total would be far over a limit that is meant for one service.
    if is_whole_host(service, scope) {
        return Err("the service's processes are not known; start it, or set `cgroup`".into());
    }
    Ok(sum(scope, roots, process::threads) as f64)
}

fn runnable_per_cpu(service: &Service, scope: &ServiceScope, roots: &Roots) -> Known<f64> {
    let runnable = if is_whole_host(service, scope) {
        let all = parse::runnable(&read(&roots.proc.join("loadavg"))?);
        // The thread that reads the host's count is in it.
        all.ok_or("cannot parse loadavg")?.saturating_sub(1)
    } else {
        sum(scope, roots, process::runnable_threads)
    };
    let cpus = match scope.cpus.len() {
        0 => parse::cpu_times(&read(&roots.proc.join("stat"))?).count().max(1),
        allowed => allowed,
    };
    Ok(runnable as f64 / cpus as f64)
}
