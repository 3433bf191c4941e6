//! Where a service runs: its processes, CPUs, cgroups and network namespace.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    Host, Known, Roots,
    cgroup::{self, Hierarchies},
    host::read,
    parse, process,
};
use crate::{
    config::Service,
    sockets::{Namespace, Socket},
};

/// Processes whose CPU clocks are read one by one. Beyond this only a cgroup's total will do.
const MAX_CLOCKS: usize = 256;
/// How often the listeners' processes are searched for again, to find new workers.
const SEARCH_PERIOD: Duration = Duration::from_secs(30);

/// Where a total of CPU time is read.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Usage {
    File(PathBuf),
    Process(u32),
}

/// The default is the whole host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Site {
    pub namespace: Namespace,
    pub pids: Vec<u32>,
    /// Empty for all.
    pub cpus: BTreeSet<usize>,
    /// What the service itself uses; empty if that is not known.
    pub usage: Vec<Usage>,
    /// Its quota in CPUs, and what counts against that.
    pub quota: Option<(f64, Vec<Usage>)>,
    /// Its version 2 cgroups; empty for the host's stall figures.
    pub pressure_cgroups: Vec<PathBuf>,
}

impl Site {
    pub fn is_elsewhere(&self) -> bool {
        self.namespace != Namespace::Own
    }

    /// Whether a socket in this site's namespace is the service's.
    pub fn owns(&self, service: &Service, socket: &Socket) -> bool {
        let local = socket.id.local();
        let is_protected = service.ports.iter().any(|spec| spec.covers(socket.tcp, local.port()));
        // `addresses` are as on the wire, which says nothing of a backend's or a container's.
        let is_anothers = is_protected
            && !self.is_elsewhere()
            && !local.ip().is_unspecified()
            && !service.addresses.is_empty()
            && !service.addresses.iter().any(|prefix| prefix.contains(local.ip()));
        service.observes(socket.tcp, local.port()) && !is_anothers
    }

    /// A few words for `status`.
    pub fn describe(&self) -> String {
        let mut parts = vec![match (&self.pressure_cgroups[..], self.pids.len()) {
            ([], 0) => "the whole host".into(),
            ([], 1) => format!("process {}", self.pids[0]),
            ([], count) => format!("{count} processes"),
            ([one], _) => one.display().to_string(),
            (many, _) => format!("{} cgroups", many.len()),
        }];
        parts.extend((!self.cpus.is_empty()).then(|| format!("{} CPU", self.cpus.len())));
        parts.extend(self.quota.as_ref().map(|(cpus, _)| format!("a quota of {cpus} CPU")));
        parts.extend(self.is_elsewhere().then(|| "its own network namespace".into()));
        parts.join(", ")
    }
}

/// Finds one service's site, remembering what is costly to find.
#[derive(Default)]
pub struct Locator {
    /// The listeners that were last searched for, and the processes found.
    inodes: Vec<u32>,
    holders: Vec<u32>,
    /// Their cgroup, if the processes could not be seen.
    cgroup: Option<PathBuf>,
    next_search: Duration,
}

impl Locator {
    pub fn locate(&mut self, now: Duration, service: &Service, host: &mut Host) -> Known<Site> {
        let hierarchies = Hierarchies::under(&host.roots.cgroup);
        if let Some(pattern) = &service.cgroup {
            return in_cgroups(pattern, &hierarchies, &host.roots);
        }
        let doors = host.doors(now, service, &Site::default()).unwrap_or_default();
        let proc = &host.roots.proc;
        let inodes: Vec<_> = doors.iter().map(|door| door.inode).collect();
        let has_exited = |pid: &u32| !proc.join(pid.to_string()).exists();
        if inodes != self.inodes || now >= self.next_search || self.holders.iter().any(has_exited) {
            self.holders =
                if inodes.is_empty() { Vec::new() } else { process::holding(proc, &inodes) };
            let by_id =
                || cgroup::named_by_id(hierarchies.unified.as_ref()?, doors.first()?.cgroup?);
            self.cgroup =
                self.holders.is_empty().then(by_id).flatten().filter(|name| !is_root(name));
            (self.inodes, self.next_search) = (inodes, now + SEARCH_PERIOD);
        }
        // A socket unit's cgroup is empty, and says nothing of the service.
        let by_cgroup = self.cgroup.as_ref().and_then(|name| {
            in_cgroups(&glob::Pattern::escape(&name.to_string_lossy()), &hierarchies, &host.roots)
                .ok()
        });
        Ok(match by_cgroup.filter(|site| !site.pids.is_empty()) {
            Some(site) => Site { namespace: Namespace::Own, ..site },
            None => of_processes(self.holders.clone(), &hierarchies, proc),
        })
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

fn of_processes(pids: Vec<u32>, hierarchies: &Hierarchies, proc: &Path) -> Site {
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
    Site {
        namespace: Namespace::Own,
        cpus: process::allowed_cpus(&pids),
        usage: clocks(&pids),
        quota: quota(
            &if hierarchies.cpu.is_some() { names_in("cpu") } else { unified },
            &pids,
            hierarchies,
        ),
        pressure_cgroups,
        pids,
    }
}

fn in_cgroups(pattern: &str, hierarchies: &Hierarchies, roots: &Roots) -> Known<Site> {
    let matches = hierarchies.all().map(|root| (root, cgroup::matching(root, pattern)));
    let found: Vec<(&PathBuf, _)> = matches.filter(|(_, names)| !names.is_empty()).collect();
    let Some((_, names)) = found.first() else {
        return Err(format!("no cgroup matches {pattern:?} under {}", roots.cgroup.display()));
    };
    let directories =
        found.iter().flat_map(|(root, names)| names.iter().map(|name| root.join(name)));
    let pids: BTreeSet<_> =
        directories.flat_map(|directory| cgroup::processes(&directory)).collect();
    let pids: Vec<_> = pids.into_iter().collect();

    let namespaces =
        pids.iter().map(|pid| Namespace::of_process(&roots.proc.join(pid.to_string())));
    let files: Option<_> =
        names.iter().map(|name| hierarchies.usage_file(name).map(Usage::File)).collect();
    let by_processes = of_processes(pids.clone(), hierarchies, &roots.proc);
    let in_unified = found.iter().find(|(root, _)| Some(*root) == hierarchies.unified.as_ref());
    Ok(Site {
        namespace: namespaces.flatten().next().unwrap_or_default(),
        usage: files.unwrap_or(by_processes.usage),
        quota: quota(names, &pids, hierarchies).or(by_processes.quota),
        pressure_cgroups: in_unified.map_or(by_processes.pressure_cgroups, |(root, names)| {
            names.iter().filter(|name| !is_root(name)).map(|name| root.join(name)).collect()
        }),
        cpus: by_processes.cpus,
        pids,
    })
}
