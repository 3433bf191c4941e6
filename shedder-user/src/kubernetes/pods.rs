//! From the API's pods to what they ask for.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::{
    api::core::v1::{self as api, Container, ObjectReference},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{Resource, ResourceExt};

use super::cluster::Pod;
use crate::{
    config::{
        Source,
        annotations::{self, CONFIG, PORTS, TIER},
    },
    text::printable,
};

/// Kubernetes does not check the name of an owner.
const LONGEST_NAME: usize = 253;

struct Known {
    /// With what it last asked for validly.
    pod: Pod,
    reference: ObjectReference,
    faults: Vec<String>,
}

/// The pods with an annotation of ours, by UID.
#[derive(Default)]
pub struct Pods(BTreeMap<String, Known>);

/// The Deployment, or whatever else controls a pod, or the pod itself.
fn owner(pod: &api::Pod) -> String {
    let Some(owner) = pod.owner_references().iter().find(|it| it.controller == Some(true)) else {
        return pod.name_any();
    };
    let hash = pod.labels().get("pod-template-hash").filter(|_| owner.kind == "ReplicaSet");
    let deployment =
        hash.and_then(|hash| owner.name.strip_suffix(hash.as_str())?.strip_suffix('-'));
    printable(&deployment.unwrap_or(&owner.name).chars().take(LONGEST_NAME).collect::<String>())
}

fn probed_ports(container: &Container) -> impl Iterator<Item = u16> {
    let number = |port: &IntOrString| match port {
        IntOrString::Int(number) => Some(*number),
        IntOrString::String(name) => {
            let named = container.ports.iter().flatten().find(|it| it.name.as_ref() == Some(name));
            named.map(|it| it.container_port).or_else(|| name.parse().ok())
        }
    };
    let probes = [&container.liveness_probe, &container.readiness_probe, &container.startup_probe];
    let ports = probes.into_iter().flatten().filter_map(move |probe| {
        let by_name = probe
            .http_get
            .as_ref()
            .map(|it| &it.port)
            .or(probe.tcp_socket.as_ref().map(|it| &it.port));
        by_name.and_then(number).or(probe.grpc.as_ref().map(|it| it.port))
    });
    ports.filter_map(|port| port.try_into().ok())
}

/// A fault leaves that part of `earlier` as it was.
fn read(source: &api::Pod, earlier: Option<&Pod>, flags: &Source) -> (Pod, Vec<String>) {
    let (written, mut faults) = (source.annotations(), Vec::new());
    let (namespace, spec) = (source.namespace().unwrap_or_default(), source.spec.as_ref());
    let is_unknown = |key: &&String| {
        key.starts_with("shedder/") && ![PORTS, CONFIG, TIER].contains(&key.as_str())
    };
    faults.extend(
        written
            .keys()
            .find(is_unknown)
            .map(|key| format!("{key}: no such annotation; use {PORTS}, {CONFIG} or {TIER}")),
    );
    if written.contains_key(CONFIG) && !written.contains_key(PORTS) {
        faults.push(format!("{CONFIG}: it has no effect without {PORTS}; add that"));
    }
    let (name, config) =
        (format!("{namespace}/{}", owner(source)), written.get(CONFIG).map_or("", String::as_str));
    let service = written
        .get(PORTS)
        .map(|ports| annotations::service(name, ports, config, flags).map(Arc::new));
    let service = service.transpose().unwrap_or_else(|error| {
        faults.push(error.0);
        earlier.and_then(|it| it.service.clone())
    });
    let tier =
        written.get(TIER).map(|tier| annotations::tier(tier)).transpose().unwrap_or_else(|error| {
            faults.push(error.0);
            earlier.and_then(|it| it.tier)
        });

    let is_on_host = spec.is_some_and(|spec| spec.host_network == Some(true));
    if is_on_host {
        faults.push(
            "a pod on the host's network is left alone; remove the annotations, or `hostNetwork`"
                .into(),
        );
    }
    let status = source
        .status
        .as_ref()
        .filter(|it| !is_on_host && !matches!(it.phase.as_deref(), Some("Succeeded" | "Failed")));
    let addresses = status
        .iter()
        .flat_map(|it| it.pod_ips.iter().flatten())
        .filter_map(|it| it.ip.parse().ok());
    let containers =
        spec.iter().flat_map(|it| it.containers.iter().chain(it.init_containers.iter().flatten()));
    let is_protected =
        |port: &u16| service.iter().flat_map(|it| &it.ports).any(|it| it.covers(true, *port));
    let mut probed_ports: Vec<_> = containers.flat_map(probed_ports).filter(is_protected).collect();
    probed_ports.sort_unstable();
    probed_ports.dedup();
    let (uid, name, addresses) =
        (source.uid().unwrap_or_default(), source.name_any(), addresses.collect());
    (
        Pod { uid, namespace, name, addresses, service, probed_ports, tier },
        faults.iter().map(|it| printable(it)).collect(),
    )
}

impl Pods {
    /// Takes in a pod that is new or has changed. Returns the faults that it did not have before.
    pub fn update(&mut self, source: &api::Pod, flags: &Source) -> Vec<(ObjectReference, String)> {
        let earlier = source.uid().and_then(|uid| self.0.remove(&uid));
        if !source.annotations().keys().any(|key| key.starts_with("shedder/")) {
            return Vec::new();
        }
        let (pod, faults) = read(source, earlier.as_ref().map(|it| &it.pod), flags);
        let reference = source.object_ref(&());
        let is_new = |fault: &&String| earlier.as_ref().is_none_or(|it| !it.faults.contains(fault));
        let news =
            faults.iter().filter(is_new).map(|fault| (reference.clone(), fault.clone())).collect();
        self.0.insert(pod.uid.clone(), Known { pod, reference, faults });
        news
    }

    pub fn retain(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.0.retain(|uid, _| is_kept(uid));
    }

    pub fn reference(&self, uid: &str) -> Option<ObjectReference> {
        self.0.get(uid).map(|known| known.reference.clone())
    }

    pub fn running(&self) -> Vec<Pod> {
        let asks =
            |pod: &&Pod| !pod.addresses.is_empty() && (pod.service.is_some() || pod.tier.is_some());
        self.0.values().map(|known| &known.pod).filter(asks).cloned().collect()
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.0.values().flat_map(|Known { pod, faults, .. }| {
            faults.iter().map(|fault| format!("pod {}/{}: {fault}", pod.namespace, pod.name))
        })
    }
}
