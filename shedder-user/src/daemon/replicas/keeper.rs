//! One round of the replicas thread: from what is asked for and what there is, to a roster.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use super::{
    choice::Choice,
    insides::{Inside, Wanted},
    roster::{Member, Roster},
    sightings::{Seen, Sighting, Sightings, node_addresses},
};
use crate::{
    clock,
    config::{Attach, Config, Prefix, Replica, Service},
    datapath::InsideHooks,
    discovery::containers,
    kubernetes::{Cluster, Pod},
    procfs::{Roots, cgroup::Hierarchies},
    text,
};

/// Each attachment waits for the kernel, so many new replicas are taken a few at a time.
const ATTACHING_TIME: Duration = Duration::from_millis(200);
const NODE_PERIOD: Duration = Duration::from_secs(5);
/// A runtime's first process is on the host's network for a moment.
const SETTLING_TIME: Duration = Duration::from_secs(1);

/// A replica that could be protected.
struct Candidate<'a> {
    member: Member,
    settings: &'a Service,
    pod: Option<&'a Pod>,
    wanted: Wanted,
    since: Duration,
}

/// What a round found.
#[derive(Default)]
pub struct Findings {
    pub roster: Roster,
    /// Why pods are not protected, by UID.
    pub refusals: Vec<(String, String)>,
    /// Some replicas are still to be attached to.
    pub is_unfinished: bool,
}

#[derive(Default)]
struct Survey<'a> {
    candidates: Vec<Candidate<'a>>,
    /// By namespace.
    wanted: BTreeMap<u64, Wanted>,
    /// The labels of what is left alone, by the reason.
    left: BTreeMap<String, Vec<String>>,
    findings: Findings,
}

impl Survey<'_> {
    fn leave(&mut self, label: String, pod: Option<&Pod>, why: String) {
        self.findings
            .refusals
            .extend(pod.map(|pod| (pod.uid.clone(), format!("not protected: {why}"))));
        self.left.entry(why).or_default().push(label);
    }

    /// What is wanted in a sighting's namespace so far, and its addresses.
    fn place(
        &mut self,
        now: Duration,
        sighting: &Sighting,
        label: String,
        pod: Option<&Pod>,
    ) -> Option<(Wanted, Vec<Prefix>)> {
        match &sighting.seen {
            Seen::Inside(namespace, addresses) => {
                let wanted = Wanted {
                    namespace: namespace.clone(),
                    seen_at: sighting.at,
                    ..Wanted::default()
                };
                // A pod could give itself any address, so only those count that the cluster gave it.
                let addresses = pod.map_or(addresses, |pod| &pod.addresses);
                return Some((wanted, addresses.iter().map(|address| (*address).into()).collect()));
            }
            Seen::OnHost if now > sighting.since + SETTLING_TIME => {
                self.leave(
                    label,
                    pod,
                    "on the host's network, where only a service with `interfaces` sheds".into(),
                );
            }
            Seen::Unreachable(why) => self.leave(label, pod, why.clone()),
            Seen::OnHost | Seen::Nothing => {}
        }
        None
    }
}

pub struct Keeper {
    hooks: InsideHooks,
    roots: Roots,
    sightings: Sightings,
    pod_cgroups: BTreeMap<String, PathBuf>,
    node: (Duration, Vec<Prefix>),
    insides: BTreeMap<u64, Inside>,
    /// The namespaces and services that have a slot.
    seated: BTreeSet<(u64, String)>,
}

impl Keeper {
    pub fn new(hooks: InsideHooks) -> Self {
        let (roots, sightings, pod_cgroups, node, insides, seated) = Default::default();
        Self { hooks, roots, sightings, pod_cgroups, node, insides, seated }
    }

    pub fn round(&mut self, now: Duration, written: &Config, cluster: &Cluster) -> Findings {
        let (hierarchies, mut survey) = (Hierarchies::under(&self.roots.cgroup), Survey::default());
        self.sightings.begin_round();
        for service in written.services.iter().filter(|it| it.attach == Attach::Inside) {
            self.find_containers(now, service, &hierarchies, &mut survey);
        }
        self.find_pods(now, &cluster.pods, &hierarchies, &mut survey);

        let mut candidates = std::mem::take(&mut survey.candidates);
        let seat =
            |it: &Candidate| (it.member.replica.namespace, it.member.replica.service.clone());
        candidates.sort_by_cached_key(|it| (!self.seated.contains(&seat(it)), it.since));
        let mut choice = Choice::new(written, &self.node.1);
        let label = |it: &Candidate| {
            text::replica_label(&it.member.replica.service, &it.member.replica.name)
        };
        candidates.retain_mut(|it| {
            let outcome = choice.admit(&it.member, it.settings, it.pod.map(|pod| &*pod.namespace));
            it.member.replica.alias = outcome.clone().unwrap_or_default();
            outcome.map_err(|why| survey.leave(label(it), it.pod, why)).is_ok()
        });
        self.seated = candidates.iter().map(seat).collect();
        for it in &candidates {
            let wanted = survey
                .wanted
                .entry(it.member.replica.namespace)
                .or_insert_with(|| it.wanted.clone());
            (wanted.treatment.is_protected, wanted.inherits) =
                (true, wanted.inherits || it.settings.inherit);
            wanted.treatment.alias = it.member.replica.alias.map(|it| it.first());
            if !it.settings.observe_ports.is_empty() {
                wanted.treatment.home =
                    wanted.treatment.alias.or(it.member.addresses.first().map(|it| it.first()));
            }
        }
        survey.findings.is_unfinished = !self.attach(&survey.wanted);

        for it in candidates {
            match self.insides.get(&it.member.replica.namespace).filter(|inside| !inside.is_new()) {
                Some(Inside { failure: Some(why), .. }) => {
                    survey.leave(label(&it), it.pod, why.clone())
                }
                Some(inside) => {
                    let replica = Replica { untimed: inside.untimed(), ..it.member.replica };
                    survey.findings.roster.members.push(Member { replica, ..it.member });
                }
                None => {}
            }
        }
        let unmarked = survey.wanted.iter().filter(|(_, it)| !it.treatment.is_protected);
        let unmarked = unmarked.filter_map(|(key, _)| {
            Some(format!("a pod is not marked: {}", self.insides.get(key)?.failure.as_ref()?))
        });
        let left = survey
            .left
            .iter()
            .map(|(why, labels)| format!("not protected, {why}: {}", text::list(labels)));
        let roster = &mut survey.findings.roster;
        roster.warnings.extend(left.chain(unmarked).chain(cluster.warnings.iter().cloned()));
        roster.members.sort_by(|a, b| {
            (&a.replica.service, &a.replica.name).cmp(&(&b.replica.service, &b.replica.name))
        });
        roster.node.clone_from(&self.node.1);
        survey.findings
    }

    fn find_containers<'a>(
        &mut self,
        now: Duration,
        service: &'a Service,
        hierarchies: &Hierarchies,
        survey: &mut Survey<'a>,
    ) {
        let pattern = service.cgroup.as_deref().unwrap_or_default();
        let (cgroups, first) =
            (containers::matching(hierarchies, pattern), survey.candidates.len());
        if cgroups.is_empty() {
            survey
                .findings
                .roster
                .warnings
                .push(format!("service {}: no cgroup matches {pattern:?}", service.name));
        }
        let names: Vec<_> = cgroups.iter().map(|cgroup| containers::short_name(cgroup)).collect();
        let is_ambiguous = names.iter().collect::<BTreeSet<_>>().len() < names.len();
        for (cgroup, name) in cgroups.into_iter().zip(names) {
            let name = if is_ambiguous { text::printable(&cgroup.to_string_lossy()) } else { name };
            let sighting = self.sightings.of(now, &cgroup, None, (hierarchies, &self.roots));
            let label = text::replica_label(&service.name, &name);
            let Some((wanted, addresses)) = survey.place(now, sighting, label, None) else {
                continue;
            };
            let (namespace, since) = (wanted.namespace.key(), sighting.since);
            match survey.candidates[first..]
                .iter_mut()
                .find(|it| it.member.replica.namespace == namespace)
            {
                // Containers that share a network are one replica, named after the oldest.
                Some(shared) => {
                    shared.member.replica.cgroups.push(cgroup);
                    if since < shared.since {
                        (shared.member.replica.name, shared.since) = (name, since);
                    }
                }
                None => {
                    let (service_name, cgroups, probed_ports) =
                        (service.name.clone(), vec![cgroup], Vec::new());
                    let replica = Replica {
                        service: service_name,
                        name,
                        cgroups,
                        namespace,
                        probed_ports,
                        alias: None,
                        untimed: None,
                        tenant: None,
                    };
                    let member = Member {
                        replica,
                        addresses,
                        namespace: wanted.namespace.clone(),
                        annotated: None,
                    };
                    survey.candidates.push(Candidate {
                        member,
                        settings: service,
                        pod: None,
                        wanted,
                        since,
                    });
                }
            }
        }
    }

    fn find_pods<'a>(
        &mut self,
        now: Duration,
        pods: &'a [Pod],
        hierarchies: &Hierarchies,
        survey: &mut Survey<'a>,
    ) {
        let has_news = pods.iter().any(|pod| !self.pod_cgroups.contains_key(&pod.uid));
        if has_news {
            self.pod_cgroups = containers::pod_cgroups(hierarchies);
        }
        // A network plugin may give the node another address along with a pod's.
        if has_news || !pods.is_empty() && now >= self.node.0 + NODE_PERIOD {
            let addresses = node_addresses().map(|all| all.into_iter().map(Prefix::from).collect());
            self.node = (now, addresses.unwrap_or_else(|_| self.node.1.clone()));
        }
        for pod in pods {
            let label = format!("pod {}/{}", pod.namespace, pod.name);
            let Some(cgroup) = self.pod_cgroups.get(&pod.uid) else {
                survey
                    .left
                    .entry("since no cgroup under /sys/fs/cgroup has its UID".into())
                    .or_default()
                    .push(label);
                continue;
            };
            let sighting = self.sightings.of(
                now,
                cgroup,
                pod.addresses.first().copied(),
                (hierarchies, &self.roots),
            );
            let Some((mut wanted, addresses)) = survey.place(now, sighting, label, Some(pod))
            else {
                continue;
            };
            let namespace = wanted.namespace.key();
            wanted.treatment.ceiling = pod.tier;
            survey.wanted.extend(pod.tier.map(|_| (namespace, wanted.clone())));
            let Some(settings) = &pod.service else { continue };
            let replica = Replica {
                service: settings.name.clone(),
                name: pod.name.clone(),
                cgroups: vec![cgroup.clone()],
                namespace,
                probed_ports: pod.probed_ports.clone(),
                alias: None,
                untimed: None,
                tenant: Some(pod.namespace.clone()),
            };
            let member = Member {
                replica,
                addresses,
                namespace: wanted.namespace.clone(),
                annotated: Some(Arc::clone(settings)),
            };
            survey.candidates.push(Candidate {
                member,
                settings,
                pod: Some(pod),
                wanted,
                since: sighting.since,
            });
        }
    }

    /// Returns whether there was time for all.
    fn attach(&mut self, all: &BTreeMap<u64, Wanted>) -> bool {
        self.insides.retain(|key, _| all.contains_key(key));
        let is_known = |key: &u64| self.insides.get(key).is_some_and(|inside| !inside.is_new());
        let (known, new): (Vec<_>, Vec<_>) = all.iter().partition(|(key, _)| is_known(key));
        let deadline = clock::now() + ATTACHING_TIME;
        for (key, wanted) in new.into_iter().chain(known) {
            let inside = self.insides.entry(*key).or_default();
            if inside.is_due(wanted) {
                if clock::now() > deadline {
                    return false;
                }
                inside.bring_about(wanted, &self.hooks);
            }
        }
        true
    }
}
