//! The replicas that are to be protected, and the configuration that they make.

use std::sync::Arc;

use shedder_common::MAX_SERVICES;

use crate::{
    config::{Attach, Config, Prefix, Replica, Service},
    sockets::Namespace,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub replica: Replica,
    pub addresses: Vec<Prefix>,
    pub namespace: Namespace,
    /// A pod's settings. A container's are its service's in the file.
    pub annotated: Option<Arc<Service>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Roster {
    pub members: Vec<Member>,
    pub node: Vec<Prefix>,
    pub warnings: Vec<String>,
}

impl Roster {
    /// The file's services on the host, and one for each replica.
    pub fn applied_to(&self, written: &Config) -> Config {
        let on_host = written.services.iter().filter(|it| it.attach == Attach::Host).cloned();
        let replicated = |Member { replica, addresses, annotated, .. }: &Member| {
            let is_its = |it: &&Service| it.attach == Attach::Inside && it.name == replica.service;
            let settings = annotated.as_deref().or_else(|| written.services.iter().find(is_its))?;
            Some(settings.replicated(replica, addresses))
        };
        let services = on_host.chain(self.members.iter().filter_map(replicated)).take(MAX_SERVICES);
        Config { services: services.collect(), node: self.node.clone(), ..written.clone() }
    }

    pub fn namespace_of(&self, replica: &Replica) -> Option<&Namespace> {
        self.members.iter().map(|it| &it.namespace).find(|it| it.key() == replica.namespace)
    }

    /// The same, as if all were on the host and told apart by their addresses.
    pub fn seen_from_outside(&self, written: &Config) -> Config {
        let mut config = self.applied_to(written);
        config.services.sort_by_key(|service| service.replica.is_none());
        config.services.iter_mut().for_each(|service| service.replica = None);
        config
    }
}
