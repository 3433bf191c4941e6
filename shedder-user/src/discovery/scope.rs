//! Where a service runs: its processes, CPUs, cgroups and network namespace.

use std::{collections::BTreeSet, path::PathBuf};

use super::unix::SocketIdentity;
use crate::{
    config::Service,
    sockets::{Namespace, Socket},
};

/// Where a total of CPU time is read.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Usage {
    File(PathBuf),
    Process(u32),
}

/// The default is the whole host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServiceScope {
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
    /// One for each of its `observe_sockets`.
    pub sockets: Vec<SocketIdentity>,
}

impl ServiceScope {
    pub fn is_elsewhere(&self) -> bool {
        self.namespace != Namespace::Own
    }

    /// Whether a socket in this scope's namespace is the service's.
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
