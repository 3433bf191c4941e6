//! What services share on a tick, so that each file and socket table is read once for all.

use std::{
    collections::HashMap,
    fs,
    ops::RangeInclusive,
    path::{Path, PathBuf},
    time::Duration,
};

use super::{Known, listeners::Listeners, site::Site};
use crate::{
    config::Service,
    sockets::{Namespace, Namespaces, Socket},
};

/// Where the kernel's files are.
#[derive(Clone, Debug)]
pub struct Roots {
    pub proc: PathBuf,
    pub cgroup: PathBuf,
}

impl Default for Roots {
    fn default() -> Self {
        Self { proc: "/proc".into(), cgroup: "/sys/fs/cgroup".into() }
    }
}

/// Reads a small file, or says which could not be read.
pub(super) fn read(path: &Path) -> Known<String> {
    // A process may name itself with any bytes.
    let text = fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    text.map_err(|error| format!("cannot read {}: {error}", path.display()))
}

#[derive(Default)]
pub struct Host {
    pub roots: Roots,
    pub namespaces: Namespaces,
    /// From the lowest port of any service to the highest.
    ports: Option<RangeInclusive<u16>>,
    read_at: Duration,
    files: HashMap<PathBuf, Known<String>>,
    /// By namespace, and whether for TCP.
    tables: HashMap<(u64, bool), Known<Vec<Socket>>>,
    listeners: HashMap<u64, Listeners>,
}

impl Host {
    pub fn new(roots: Roots) -> Self {
        Self { roots, ..Self::default() }
    }

    /// Narrows what the kernel is asked for to the ports of these services.
    pub fn focus<'a>(&mut self, services: impl Iterator<Item = &'a Service>) {
        let specs = services.flat_map(|service| service.ports.iter().chain(&service.observe_ports));
        self.ports = specs
            .map(|spec| spec.bounds())
            .reduce(|all, one| *all.start().min(one.start())..=*all.end().max(one.end()));
        self.tables.clear();
        self.listeners.clear();
    }

    pub(super) fn ports(&self) -> RangeInclusive<u16> {
        self.ports.clone().unwrap_or(1..=u16::MAX)
    }

    fn expire(&mut self, now: Duration) {
        if std::mem::replace(&mut self.read_at, now) != now {
            self.files.clear();
            self.listeners.retain(|_, listeners| !listeners.is_stale(now));
            self.tables.clear();
        }
    }

    pub(super) fn file(&mut self, now: Duration, path: PathBuf) -> Known<&str> {
        self.expire(now);
        self.files
            .entry(path)
            .or_insert_with_key(|path| read(path))
            .as_deref()
            .map_err(Clone::clone)
    }

    /// The listeners and UDP sockets through which work reaches a service.
    pub fn doors(&mut self, now: Duration, service: &Service, site: &Site) -> Known<Vec<Socket>> {
        self.expire(now);
        let (namespace, ports) = (&site.namespace, self.ports());
        let mut doors = Vec::new();
        for tcp in [true, false] {
            if !service.ports.iter().chain(&service.observe_ports).any(|spec| spec.is_tcp() == tcp)
            {
                continue;
            }
            let table = self.tables.entry((namespace.key(), tcp)).or_insert_with(|| {
                let diag = self.namespaces.diag(namespace);
                diag.and_then(|diag| match tcp {
                    true => {
                        self.listeners.entry(namespace.key()).or_default().read(now, diag, &ports)
                    }
                    false => diag.receivers(&ports),
                })
                .map_err(|error| format!("cannot list sockets: {error}"))
            });
            let table = table.as_ref().map_err(Clone::clone)?;
            doors.extend(table.iter().filter(|socket| site.owns(service, socket)));
        }
        if doors.is_empty() {
            return Err(no_doors(namespace));
        }
        Ok(doors)
    }
}

fn no_doors(namespace: &Namespace) -> String {
    let place_and_fix = match namespace {
        Namespace::Own => {
            "this network namespace; for a container, set `cgroup` and `observe-ports`, which \
             takes CAP_SYS_PTRACE and CAP_SYS_ADMIN"
        }
        Namespace::Other { .. } => "the cgroup's network namespace; set `observe-ports`",
    };
    format!("the queue is not visible: nothing listens on these ports in {place_and_fix}")
}
