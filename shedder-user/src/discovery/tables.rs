//! The sockets of each network namespace, listed once for all the services there.

use std::{
    collections::{HashMap, hash_map::Entry},
    io,
    ops::RangeInclusive,
    path::Path,
    time::Duration,
};

use super::{
    ServiceScope,
    unix::{SocketIdentity, UnixListing},
};
use crate::{
    config::Service,
    engine::{
        Known,
        observation::{Endpoint, Place},
    },
    procfs::process,
    sockets::{Diag, Listeners, Namespace, Namespaces, Socket, UnixListener},
};

#[derive(Default)]
pub struct SocketTables {
    namespaces: Namespaces,
    /// From the lowest port of any service to the highest.
    ports: Option<RangeInclusive<u16>>,
    read_at: Duration,
    /// UDP sockets and TCP listeners, by namespace.
    receivers: HashMap<u64, Vec<Socket>>,
    listeners: HashMap<u64, Listeners>,
    unix: HashMap<u64, UnixListing>,
    /// When `/proc` was searched, and each socket's inode and process.
    held: Option<(Duration, Vec<(u32, u32)>)>,
}

impl SocketTables {
    /// Narrows what the kernel is asked for to the ports of these services.
    pub fn focus<'a>(&mut self, services: impl Iterator<Item = &'a Service>) {
        let specs = services.flat_map(|service| service.ports.iter().chain(&service.observe_ports));
        self.ports = specs
            .map(|spec| spec.bounds())
            .reduce(|all, one| *all.start().min(one.start())..=*all.end().max(one.end()));
        self.receivers.clear();
        self.listeners.clear();
    }

    /// Lets go of every other namespace, which would otherwise be kept alive.
    pub fn keep_only<'a>(&mut self, scopes: impl Iterator<Item = &'a ServiceScope>) {
        self.namespaces.keep_only(scopes.map(|scope| &scope.namespace));
        self.unix.retain(|key, _| *key == Namespace::Own.key() || self.namespaces.has(*key));
    }

    pub fn diag(&mut self, namespace: &Namespace) -> io::Result<&mut Diag> {
        self.namespaces.diag(namespace)
    }

    pub fn ports(&self) -> RangeInclusive<u16> {
        self.ports.clone().unwrap_or(1..=u16::MAX)
    }

    /// The processes that hold any of these sockets. Calls with the same `now` share one search.
    pub fn holders(&mut self, now: Duration, proc: &Path, inodes: &[u32]) -> Vec<u32> {
        self.held.take_if(|(at, _)| *at != now);
        let (_, held) = self.held.get_or_insert_with(|| (now, process::held_sockets(proc)));
        let ours = held.iter().filter(|(inode, _)| inodes.contains(inode));
        let mut pids: Vec<_> = ours.map(|(_, pid)| *pid).collect();
        pids.dedup();
        pids
    }

    /// The listeners and UDP sockets through which work reaches a service. Calls with the same
    /// `now` share one listing.
    pub fn endpoints(
        &mut self,
        now: Duration,
        service: &Service,
        scope: &ServiceScope,
    ) -> Known<Vec<Socket>> {
        if std::mem::replace(&mut self.read_at, now) != now {
            self.listeners.retain(|_, listeners| !listeners.is_stale(now));
            self.receivers.clear();
        }
        match self.read(now, service, scope) {
            Ok(endpoints) if endpoints.is_empty() => Err(nothing_listens(&scope.namespace).into()),
            found => found.map_err(|error| format!("cannot list sockets: {error}").into()),
        }
    }

    /// The listener behind each of a service's `observe_sockets`, or why there is none.
    pub fn unix_endpoints(&mut self, now: Duration, scope: &ServiceScope) -> Vec<Known<Endpoint>> {
        if scope.sockets.is_empty() {
            return Vec::new();
        }
        let listing = self.unix.entry(scope.namespace.key()).or_insert_with(UnixListing::new);
        match self.namespaces.diag(&scope.namespace) {
            Ok(diag) => listing.refresh(now, diag),
            Err(error) => listing.listeners = Err(format!("cannot list sockets: {error}").into()),
        }
        let endpoint = |(index, socket): (usize, &SocketIdentity)| {
            let listeners = listing.listeners.as_ref().map_err(Clone::clone)?;
            let &UnixListener { inode, queued, room, .. } = socket.find(listeners)?;
            Ok(Endpoint { id: inode, place: Place::Socket(index), tcp: true, queued, room })
        };
        scope.sockets.iter().enumerate().map(endpoint).collect()
    }

    fn read(
        &mut self,
        now: Duration,
        service: &Service,
        scope: &ServiceScope,
    ) -> io::Result<Vec<Socket>> {
        let (key, ports) = (scope.namespace.key(), self.ports());
        let diag = self.namespaces.diag(&scope.namespace)?;
        let specs = || service.ports.iter().chain(&service.observe_ports);
        let is_owned = |socket: &Socket| scope.owns(service, socket);
        let mut endpoints = Vec::new();
        if specs().any(|spec| spec.is_tcp()) {
            endpoints = self.listeners.entry(key).or_default().read(now, diag, &ports, is_owned)?;
        }
        if specs().any(|spec| !spec.is_tcp()) {
            let receivers = match self.receivers.entry(key) {
                Entry::Occupied(listed) => listed.into_mut(),
                Entry::Vacant(slot) => slot.insert(diag.receivers(&ports)?),
            };
            endpoints.extend(receivers.iter().copied().filter(is_owned));
        }
        Ok(endpoints)
    }
}

fn nothing_listens(namespace: &Namespace) -> String {
    let place_and_fix = match namespace {
        Namespace::Own => {
            "this network namespace; for containers, set `cgroup` and `attach = \"inside\"`, which \
             takes CAP_SYS_PTRACE and CAP_SYS_ADMIN"
        }
        Namespace::Other { .. } => {
            "the cgroup's network namespace; start the server, or correct `ports` or `observe-ports`"
        }
    };
    format!("the queue is not visible: nothing listens on these ports in {place_and_fix}")
}
