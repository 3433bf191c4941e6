//! Putting one replica's observation together, tick by tick.

use std::{net::SocketAddr, time::Duration};

use shedder_common::{counters::ServiceCounters, maps::Sample};

use super::closer::Closer;
use crate::{
    config::Service,
    discovery::{ServiceScope, SocketTables},
    engine::{
        Known, Observation, Unknown,
        observation::{Census, Connection, ConnectionState, Endpoint, Place, Resources},
    },
    sockets::{Socket, SocketId},
};

/// How often the endpoints of a service with no traffic are read.
const IDLE_PERIOD: Duration = Duration::from_millis(100);

/// Leaves an even few of the handshakes of a calm tick, since each that is left is probed.
pub fn thin_for_calm<T>(handshakes: &mut Vec<T>) {
    const KEPT: usize = 8;
    let (every, mut left) = (handshakes.len().div_ceil(KEPT), handshakes.len());
    handshakes.retain(|_| {
        left -= 1;
        left % every == 0
    });
}

/// The result of slower work, which goes into the next observation.
pub enum Finding {
    Scope(Known<ServiceScope>),
    /// The local end of a connection that a remote client made, after any DNAT.
    LocalEnd(SocketAddr),
    Resources(Resources),
    Census(Census),
    Evictable([usize; 4]),
    Probes(Vec<Connection>),
}

pub struct Watcher {
    scope: Known<ServiceScope>,
    local_end: Option<SocketAddr>,
    probes: Vec<Connection>,
    closer: Closer,
    next: Observation,
    counters: ServiceCounters,
    has_backlog: bool,
    /// Why each of the `observe_sockets` that cannot be read cannot.
    missing: Vec<Unknown>,
    /// The number of the idle period in which the endpoints were last read.
    period: Option<u128>,
}

impl Default for Watcher {
    fn default() -> Self {
        Self {
            scope: Err(Unknown::Pending),
            local_end: None,
            probes: Vec::new(),
            closer: Closer::default(),
            next: Observation::default(),
            counters: ServiceCounters::default(),
            has_backlog: false,
            missing: Vec::new(),
            period: None,
        }
    }
}

impl Watcher {
    pub fn scope(&self) -> Option<&ServiceScope> {
        self.scope.as_ref().ok()
    }

    pub fn warnings(&self) -> Vec<String> {
        self.missing.iter().map(ToString::to_string).chain(self.closer.warning()).collect()
    }

    pub fn has_sockets_to_close(&self) -> bool {
        self.closer.is_due()
    }

    /// For an observation after a calm tick.
    pub fn thin_probes(&mut self) {
        thin_for_calm(&mut self.next.handshakes);
    }

    pub fn take(&mut self, finding: Finding) {
        match finding {
            Finding::Scope(scope) => (self.scope, self.period) = (scope, None),
            Finding::LocalEnd(end) => self.local_end = Some(end),
            Finding::Resources(resources) => self.next.resources = Some(resources),
            Finding::Census(census) => self.next.census = Some(census),
            Finding::Evictable(counts) => self.next.evictable = Some(counts),
            Finding::Probes(probes) => self.probes = probes,
        }
    }

    /// Takes note of a completed handshake or a cut connection that the kernel reported.
    pub fn saw(&mut self, &Sample { tuple, at, interface, kind, .. }: &Sample) {
        let Ok(scope) = &self.scope else { return };
        let peer = SocketAddr::new(tuple.source.into(), tuple.source_port());
        let on_wire = SocketAddr::new(tuple.destination.into(), tuple.destination_port());
        // DNAT keeps the peer, and the census has seen what the local end becomes.
        let translated =
            self.local_end.filter(|end| scope.is_elsewhere() && end.is_ipv4() == peer.is_ipv4());
        let connection = Connection { local: translated.unwrap_or(on_wire), peer, interface };
        match kind {
            Sample::CUT => self.closer.add(connection, Duration::from_nanos(at)),
            _ => self.next.handshakes.push((connection, Duration::from_nanos(at))),
        }
    }

    pub fn observe(
        &mut self,
        now: Duration,
        service: &Service,
        counters: ServiceCounters,
        tables: &mut SocketTables,
    ) -> Observation {
        if let Some(scope) = self.scope.as_ref().ok().filter(|_| self.closer.is_due()) {
            self.closer.close(tables.diag(&scope.namespace));
        }
        let mut observation = Observation { counters, ..std::mem::take(&mut self.next) };
        // On a grid, so that all idle services share one listing.
        let period = now.as_millis() / IDLE_PERIOD.as_millis();
        let is_due = self.period.replace(period) != Some(period);
        let has_traffic = std::mem::replace(&mut self.counters, counters) != counters;
        if is_due || has_traffic || self.has_backlog {
            let endpoints = self.endpoints(now, service, tables);
            self.has_backlog = endpoints.iter().flatten().any(|endpoint| endpoint.queued > 0);
            observation.endpoints = Some(endpoints);
        }
        let mut wanted = std::mem::take(&mut self.probes);
        wanted.extend(observation.handshakes.iter().map(|(connection, _)| connection));
        if !wanted.is_empty() {
            let states = self.look_up(&wanted, tables).unwrap_or_else(|| vec![None; wanted.len()]);
            observation.probed = wanted.into_iter().zip(states).collect();
        }
        observation
    }

    fn endpoints(
        &mut self,
        now: Duration,
        service: &Service,
        tables: &mut SocketTables,
    ) -> Known<Vec<Endpoint>> {
        self.missing.clear();
        let scope = self.scope.as_ref().map_err(Clone::clone)?;
        let on_ports = tables.endpoints(now, service, scope);
        let mut endpoints: Vec<_> = on_ports.iter().flatten().map(endpoint).collect();
        for found in tables.unix_endpoints(now, scope) {
            match found {
                // A link and its target may both be listed.
                Ok(new) if endpoints.iter().any(|known| known.id == new.id) => {}
                Ok(new) => endpoints.push(new),
                Err(why) => self.missing.push(why),
            }
        }
        match on_ports {
            Err(why) if endpoints.is_empty() => Err(why),
            _ => Ok(endpoints),
        }
    }

    fn look_up(
        &self,
        connections: &[Connection],
        tables: &mut SocketTables,
    ) -> Option<Vec<Option<ConnectionState>>> {
        let ids: Vec<SocketId> = connections.iter().copied().map(Into::into).collect();
        let sockets = tables.diag(&self.scope()?.namespace).ok()?.look_up(&ids).ok()?;
        Some(sockets.iter().map(|socket| socket.as_ref()?.connection_state()).collect())
    }
}

fn endpoint(&Socket { id, tcp, queued, room, inode, .. }: &Socket) -> Endpoint {
    Endpoint { id: inode, place: Place::Port(id.local().port()), tcp, queued, room }
}
