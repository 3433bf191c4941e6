//! The supervisor's side of `decide`: binding in a reload's first step, and serving in its second.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::JoinHandle,
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{
    mpsc::{UnboundedSender, unbounded_channel},
    oneshot,
};

use super::{
    plan::{Plan, Slot},
    replicas::Roster,
    threads::{priority, spawn},
};
use crate::{
    config::Route,
    datapath::Judge,
    privileges::Capability,
    routes::Router,
    serve::decide::{self, Desk, Endpoint, Listener, RouteCounts},
    sockets::Namespace,
    status::{DecideStatus, RouteStatus, ServiceStatus},
    text::replica_label,
};

pub struct Endpoints {
    judge: Arc<Judge>,
    served: Vec<(Slot, Endpoint)>,
    /// Of the replicas that cannot ask.
    pub warnings: Vec<String>,
    lists: UnboundedSender<(Vec<Endpoint>, oneshot::Sender<()>)>,
    thread: JoinHandle<()>,
}

/// Sockets that are bound but not served. Dropping it undoes that.
#[derive(Default)]
pub struct Prepared {
    endpoints: Vec<(Slot, Endpoint)>,
    regrouped: Vec<(Arc<Listener>, u32)>,
    warnings: Vec<String>,
}

impl Drop for Prepared {
    fn drop(&mut self) {
        self.regrouped.iter().for_each(|(listener, group)| _ = listener.give_to(*group));
    }
}

fn routes_of(endpoint: &Endpoint) -> impl Iterator<Item = (&Route, &Arc<RouteCounts>)> {
    endpoint.desk.router.decide().routes.iter().zip(&endpoint.desk.routes)
}

impl Endpoints {
    pub fn start(judge: Judge, kept: Capability) -> Result<Self> {
        // Proxies' connections must not leave the rest of the daemon without descriptors.
        let most = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
        let (lists, inbox) = unbounded_channel();
        let serve = move || match tokio::runtime::Builder::new_current_thread().enable_all().build()
        {
            Ok(runtime) => decide::run(&runtime, inbox),
            Err(error) => log::error!("cannot start the thread that answers proxies: {error}"),
        };
        // A late answer admits its request, and an overload may leave ordinary threads no CPU.
        let thread = spawn("decide", kept, priority::raise_for_batches, serve)?;
        Ok(Self { judge: Arc::new(judge), served: Vec::new(), warnings: Vec::new(), lists, thread })
    }

    pub fn prepare(&self, plan: &Plan, roster: &Roster) -> Result<Prepared> {
        let mut prepared = Prepared::default();
        for slot in plan.slots.iter() {
            let Some(router) = Router::new(slot.service.clone(), plan.config.default_tier) else {
                continue;
            };
            let (name, replica) = (&slot.service.name, &slot.service.replica);
            let namespace =
                replica.as_ref().map_or(Some(&Namespace::Own), |it| roster.namespace_of(it));
            let namespace = namespace.context("its network has gone");
            let listener = namespace.and_then(|it| self.listen(&router, it, &mut prepared));
            let listener = match listener.with_context(|| format!("service {name}")) {
                // What is wrong in one replica must not hold up the others.
                Err(error) if replica.is_some() => {
                    prepared.warnings.push(format!("{error:#}"));
                    continue;
                }
                bound => bound?,
            };
            let earlier = self
                .served
                .iter()
                .filter(|(known, _)| known.is(slot))
                .flat_map(|(_, it)| routes_of(it));
            let mut counts: HashMap<_, _> =
                earlier.map(|(route, counts)| (route.to_string(), counts.clone())).collect();
            let routes = router
                .decide()
                .routes
                .iter()
                .map(|route| counts.remove(&route.to_string()).unwrap_or_default())
                .collect();
            let judge = self.judge.clone();
            let desk = Desk {
                id: slot.id,
                router,
                routes,
                judge: Arc::new(move |question| judge.ask(question)),
            };
            prepared.endpoints.push((
                slot.clone(),
                Endpoint { listener, desk: Arc::new(desk), is_inside: replica.is_some() },
            ));
        }
        Ok(prepared)
    }

    fn listen(
        &self,
        router: &Router,
        namespace: &Namespace,
        prepared: &mut Prepared,
    ) -> Result<Arc<Listener>> {
        let (listen, group) = (&router.decide().listen, Listener::group_of(router.decide())?);
        let is_there = |(slot, endpoint): &&(Slot, Endpoint)| {
            slot.service.replica.as_ref().map_or(0, |it| it.namespace) == namespace.key()
                && endpoint.desk.router.decide().listen == *listen
        };
        let listener = match self.served.iter().find(is_there) {
            Some((_, endpoint)) => endpoint.listener.clone(),
            None => Arc::new(namespace.enter(|| Ok(Listener::bind(listen)))??),
        };
        prepared
            .regrouped
            .extend(listener.give_to(group)?.map(|earlier| (listener.clone(), earlier)));
        Ok(listener)
    }

    pub async fn commit(&mut self, mut prepared: Prepared) {
        prepared.regrouped.clear();
        self.served = std::mem::take(&mut prepared.endpoints);
        let earlier = std::mem::replace(&mut self.warnings, std::mem::take(&mut prepared.warnings));
        self.warnings.iter().filter(|it| !earlier.contains(it)).for_each(|it| log::warn!("{it}"));
        let (done, reply) = oneshot::channel();
        let _ = self.lists.send((self.served.iter().map(|(_, it)| it.clone()).collect(), done));
        let _ = tokio::time::timeout(Duration::from_secs(2), reply).await;
    }

    pub fn are_alive(&self) -> bool {
        !self.thread.is_finished()
    }

    /// Adds its endpoint to a service's status, or theirs to its replicas'.
    pub fn describe(&self, service: &mut ServiceStatus) {
        service.decide = self.status(&service.name);
        for replica in service.replicas.iter_mut().flatten() {
            replica.decide = self.status(&replica_label(&service.name, &replica.name));
        }
    }

    pub fn routes(&self, slot: &Slot) -> Vec<RouteStatus> {
        self.status(&slot.service.name).map(|it| it.routes).unwrap_or_default()
    }

    fn status(&self, service: &str) -> Option<DecideStatus> {
        let (_, endpoint) = self.served.iter().find(|(slot, _)| slot.service.name == service)?;
        let route = |(route, counts): (&Route, &Arc<RouteCounts>)| RouteStatus {
            route: route.to_string(),
            tier: route.tier,
            admitted: counts.admitted.load(Relaxed),
            shed: counts.shed.load(Relaxed),
            would_shed: counts.would_shed.load(Relaxed),
        };
        let listen = endpoint.desk.router.decide().listen.to_string();
        Some(DecideStatus { listen, routes: routes_of(endpoint).map(route).collect() })
    }
}
