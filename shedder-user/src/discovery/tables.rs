//! The sockets of each network namespace, listed once for all the services there.

use std::{collections::HashMap, io, ops::RangeInclusive, time::Duration};

use super::ServiceScope;
use crate::{
    config::Service,
    engine::Known,
    sockets::{Diag, Listeners, Namespace, Namespaces, Socket},
};

#[derive(Default)]
pub struct SocketTables {
    namespaces: Namespaces,
    /// From the lowest port of any service to the highest.
    ports: Option<RangeInclusive<u16>>,
    read_at: Duration,
    /// By namespace, and whether for TCP.
    tables: HashMap<(u64, bool), Known<Vec<Socket>>>,
    listeners: HashMap<u64, Listeners>,
}

impl SocketTables {
    /// Narrows what the kernel is asked for to the ports of these services.
    pub fn focus<'a>(&mut self, services: impl Iterator<Item = &'a Service>) {
        let specs = services.flat_map(|service| service.ports.iter().chain(&service.observe_ports));
        self.ports = specs
            .map(|spec| spec.bounds())
            .reduce(|all, one| *all.start().min(one.start())..=*all.end().max(one.end()));
        self.tables.clear();
        self.listeners.clear();
    }

    /// Lets go of every other namespace, which would otherwise be kept alive.
    pub fn keep_only<'a>(&mut self, scopes: impl Iterator<Item = &'a ServiceScope>) {
        self.namespaces.keep_only(scopes.map(|scope| &scope.namespace));
    }

    pub fn diag(&mut self, namespace: &Namespace) -> io::Result<&mut Diag> {
        self.namespaces.diag(namespace)
    }

    pub fn ports(&self) -> RangeInclusive<u16> {
        self.ports.clone().unwrap_or(1..=u16::MAX)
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
            self.tables.clear();
        }
        let (namespace, ports) = (&scope.namespace, self.ports());
        let mut endpoints = Vec::new();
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
                .map_err(|error| format!("cannot list sockets: {error}").into())
            });
            let table = table.as_ref().map_err(Clone::clone)?;
            endpoints.extend(table.iter().filter(|socket| scope.owns(service, socket)));
        }
        if endpoints.is_empty() {
            return Err(nothing_listens(namespace).into());
        }
        Ok(endpoints)
    }
}

fn nothing_listens(namespace: &Namespace) -> String {
    let place_and_fix = match namespace {
        Namespace::Own => {
            "this network namespace; for a container, set `cgroup` and `observe-ports`, which \
             takes CAP_SYS_PTRACE and CAP_SYS_ADMIN"
        }
        Namespace::Other { .. } => "the cgroup's network namespace; set `observe-ports`",
    };
    format!("the queue is not visible: nothing listens on these ports in {place_and_fix}")
}
