//! What the rest of the daemon hears of the cluster.

use std::{net::IpAddr, sync::Arc};

use shedder_common::Tier;

use crate::config::Service;

/// A running pod that asks for something.
#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub service: Option<Arc<Service>>,
    pub probed_ports: Vec<u16>,
    /// The highest tier that what it sends may carry.
    pub tier: Option<Tier>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cluster {
    pub pods: Vec<Pod>,
    pub warnings: Vec<String>,
}

/// Takes a pod's UID, and what to say in an Event on it.
pub type Complaints = tokio::sync::mpsc::UnboundedSender<(String, String)>;
