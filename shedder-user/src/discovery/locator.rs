//! Finding where a service runs, from its `cgroup` or from who holds its listeners.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::Duration,
};

use super::{ServiceScope, SocketTables, Usage, unix::SocketIdentity};
use crate::{
    config::{Replica, Service},
    engine::{Known, Unknown},
    procfs::{
        Roots,
        cgroup::{self, Hierarchies},
        parse, process, read,
    },
    sockets::Namespace,
};

/// Processes whose CPU clocks are read one by one. Beyond this only a cgroup's total will do.
const MAX_CLOCKS: usize = 256;
/// How often the listeners' processes are searched for again, to find new workers.
const SEARCH_PERIOD: Duration = Duration::from_secs(30);

/// Finds one service's scope, remembering what is costly to find.
#[derive(Default)]
pub struct Locator {
    /// The listeners that were last searched for, and the processes found.
    inodes: Vec<u32>,
    holders: Vec<u32>,
    /// Their cgroup, if the processes could not be seen.
    cgroup: Option<PathBuf>,
    /// The number of the search period, which all services share so that they share the search.
    period: u64,
}

impl Locator {
    pub fn locate(
        &mut self,
        now: Duration,
        service: &Service,
        roots: &Roots,
        tables: &mut SocketTables,
    ) -> Known<ServiceScope> {
        let hierarchies = Hierarchies::under(&roots.cgroup);
        let sockets = |namespace: &Namespace| {
            service.observe_sockets.iter().map(|name| SocketIdentity::of(name, namespace)).collect()
        };
        let scope = match (&service.replica, &service.cgroup) {
            (Some(replica), _) => Some(of_replica(replica, &hierarchies, roots)?),
            (None, Some(pattern)) => Some(in_cgroups(pattern, &hierarchies, roots)?),
            (None, None) => None,
        };
        if let Some(scope) = scope {
            return Ok(ServiceScope { sockets: sockets(&scope.namespace), ..scope });
        }
        let here = ServiceScope { sockets: sockets(&Namespace::Own), ..ServiceScope::default() };
        let endpoints = tables.endpoints(now, service, &here).unwrap_or_default();
        let proc = &roots.proc;
        let mut inodes: Vec<_> = endpoints.iter().map(|endpoint| endpoint.inode).collect();
        inodes.extend(tables.unix_endpoints(now, &here).iter().flatten().map(|it| it.id));
        let has_exited = |pid: &u32| !proc.join(pid.to_string()).exists();
        let period = now.as_secs() / SEARCH_PERIOD.as_secs();
        if inodes != self.inodes || period != self.period || self.holders.iter().any(has_exited) {
            self.holders =
                if inodes.is_empty() { Vec::new() } else { tables.holders(now, proc, &inodes) };
            let by_id =
                || cgroup::named_by_id(hierarchies.unified.as_ref()?, endpoints.first()?.cgroup?);
            self.cgroup =
                self.holders.is_empty().then(by_id).flatten().filter(|name| !is_root(name));
            (self.inodes, self.period) = (inodes, period);
        }
        // A socket unit's cgroup is empty, and says nothing of the service.
        let by_cgroup = self.cgroup.as_ref().and_then(|name| {
            in_cgroups(&glob::Pattern::escape(&name.to_string_lossy()), &hierarchies, roots).ok()
        });
        let scope = match by_cgroup.filter(|scope| !scope.pids.is_empty()) {
            Some(scope) => scope,
            None => of_processes(self.holders.clone(), &hierarchies, proc),
        };
        Ok(ServiceScope { namespace: Namespace::Own, sockets: here.sockets, ..scope })
    }
}

fn is_root(name: &Path) -> bool {
    name.as_os_str().is_empty()
}

fn clocks(pids: &[u32]) -> Vec<Usage> {
    if pids.len() > MAX_CLOCKS {
        Vec::new()
    } else {
        pids.iter().copied().map(Usage::Process).collect()
    }
}

/// The sum of the quotas on these cgroups, if every one has one.
fn quota(names: &[PathBuf], pids: &[u32], hierarchies: &Hierarchies) -> Option<(f64, Vec<Usage>)> {
    let quotas: BTreeMap<_, _> =
        names.iter().map(|name| hierarchies.quota(name)).collect::<Option<_>>()?;
    let files: Option<Vec<_>> =
        quotas.keys().map(|name| hierarchies.usage_file(name).map(Usage::File)).collect();
    (!quotas.is_empty()).then(|| (quotas.values().sum(), files.unwrap_or_else(|| clocks(pids))))
}

fn of_processes(pids: Vec<u32>, hierarchies: &Hierarchies, proc: &Path) -> ServiceScope {
    let memberships: Vec<_> =
        pids.iter().filter_map(|pid| read(&proc.join(format!("{pid}/cgroup"))).ok()).collect();
    let names_in = |controller| -> Vec<PathBuf> {
        let names = memberships.iter().filter_map(|text| parse::membership(text, controller));
        names.map(PathBuf::from).collect::<BTreeSet<_>>().into_iter().collect()
    };
    let unified = names_in("");
    let pressure_cgroups = match &hierarchies.unified {
        Some(root) if !unified.iter().any(|name| is_root(name)) => {
            unified.iter().map(|name| root.join(name)).filter(|path| path.exists()).collect()
        }
        _ => Vec::new(),
    };
    ServiceScope {
        namespace: Namespace::Own,
        cpus: process::allowed_cpus(proc, &pids),
        usage: clocks(&pids),
        quota: quota(
            &if hierarchies.cpu.is_some() { names_in("cpu") } else { unified },
            &pids,
            hierarchies,
        ),
        pressure_cgroups,
        pids,
        sockets: Vec::new(),
    }
}

fn of_replica(replica: &Replica, hierarchies: &Hierarchies, roots: &Roots) -> Known<ServiceScope> {
    let present = |root: &Path| {
        replica.cgroups.iter().filter(|name| root.join(name).exists()).cloned().collect()
    };
    let is_its = |namespace: &Namespace| namespace.key() == replica.namespace;
    // It is about to be dropped, which is no fault.
    let scope = in_found(present, is_its, hierarchies, roots).filter(ServiceScope::is_elsewhere);
    scope.ok_or(Unknown::Pending)
}

fn in_cgroups(pattern: &str, hierarchies: &Hierarchies, roots: &Roots) -> Known<ServiceScope> {
    in_found(|root| cgroup::matching(root, pattern), |_| true, hierarchies, roots).ok_or_else(
        || format!("no cgroup matches {pattern:?} under {}", roots.cgroup.display()).into(),
    )
}

/// The scope of the cgroups that `find` names under each root, in the first namespace that `is_wanted`.
fn in_found(
    find: impl Fn(&Path) -> Vec<PathBuf>,
    is_wanted: impl Fn(&Namespace) -> bool,
    hierarchies: &Hierarchies,
    roots: &Roots,
) -> Option<ServiceScope> {
    let mut found =
        hierarchies.all().map(|root| (root, find(root))).filter(|(_, names)| !names.is_empty());
    let (root, names) = &found.next()?;
    let members = |root: &Path, names: &[PathBuf]| {
        let pids: BTreeSet<_> =
            names.iter().flat_map(|name| cgroup::processes(&root.join(name))).collect();
        (!pids.is_empty()).then(|| Vec::from_iter(pids))
    };
    // The hierarchies mirror one another, so the first that has the processes will do.
    let pids = members(root, names)
        .or_else(|| found.find_map(|(root, names)| members(root, &names)))
        .unwrap_or_default();

    let namespaces =
        pids.iter().map(|pid| Namespace::of_process(&roots.proc.join(pid.to_string())));
    let files: Option<_> =
        names.iter().map(|name| hierarchies.usage_file(name).map(Usage::File)).collect();
    let by_processes = of_processes(pids.clone(), hierarchies, &roots.proc);
    let pressure_cgroups = if Some(*root) == hierarchies.unified.as_ref() {
        names.iter().filter(|name| !is_root(name)).map(|name| root.join(name)).collect()
    } else {
        by_processes.pressure_cgroups
    };
    Some(ServiceScope {
        namespace: namespaces.flatten().find(is_wanted).unwrap_or_default(),
        usage: files.unwrap_or(by_processes.usage),
        quota: quota(names, &pids, hierarchies).or(by_processes.quota),
        pressure_cgroups,
        cpus: by_processes.cpus,
        pids,
        sockets: Vec::new(),
    })
}
