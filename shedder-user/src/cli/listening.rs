//! What listens on this host, and whose it is.

use std::{collections::BTreeMap, fs};

use anyhow::Result;

use crate::{
    procfs::{Roots, process},
    sockets::Diag,
    text::list,
};

/// What a host is reached, routed or watched by, as the start of the process's name.
pub const HOST_PROGRAMS: [&str; 11] = [
    "sshd",
    "dropbear",
    "systemd",
    "shedder",
    "kubelet",
    "kube-proxy",
    "rpc",
    "bird",
    "bgpd",
    "node_exporter",
    "prometheus-node",
];
/// Their clients keep connections open, and take turns on them.
pub const DATABASES: [&str; 6] = ["postgres", "pgbouncer", "mysqld", "mariadbd", "redis", "valkey"];
pub const PROXIES: [&str; 3] = ["nginx", "haproxy", "caddy"];

/// Others that listen on the loopback, and take no requests from a proxy.
const HELPERS: [&str; 6] = ["containerd", "docker", "etcd", "memcached", "mongod", "tailscaled"];
/// Most Unix sockets are the system's, so only these programs' count.
const APPLICATIONS: [&str; 10] =
    ["php", "gunicorn", "uwsgi", "uvicorn", "python", "puma", "unicorn", "ruby", "node", "java"];
/// Those below are the system's too.
const LEAST_BACKEND_PORT: u16 = 1024;

pub fn is_among(program: &str, programs: &[&str]) -> bool {
    programs.iter().any(|it| program.starts_with(it))
}

/// A process's name, made fit to be a service's.
fn program(pid: u32) -> Option<String> {
    let name = fs::read(Roots::default().proc.join(format!("{pid}/comm"))).ok()?;
    let words = name.split(|byte| !byte.is_ascii_alphanumeric() && !b"_.".contains(byte));
    let words: Vec<_> =
        words.filter(|word| !word.is_empty()).map(String::from_utf8_lossy).collect();
    Some(if words.is_empty() { "server".into() } else { words.join("-") })
}

pub struct Listener {
    pub is_loopback: bool,
    /// `None` if we may not look.
    pub program: Option<String>,
}

pub struct Listening {
    /// A port is on the loopback only if all of its listeners are.
    pub ports: BTreeMap<u16, Listener>,
    /// The applications' Unix sockets, and their programs.
    sockets: BTreeMap<String, String>,
}

/// What a proxy on this host may pass requests to.
pub struct Backends {
    pub programs: String,
    /// The lines of a service that observes them.
    pub keys: Vec<String>,
}

impl Listening {
    pub fn survey() -> Result<Self> {
        let (mut holders, mut diag) =
            (process::held_sockets(&Roots::default().proc), Diag::open()?);
        holders.sort();
        let holder = |inode| holders.iter().find(|it| it.0 == inode).and_then(|it| program(it.1));
        let mut listeners = diag.listeners(&(1..=u16::MAX))?;
        listeners.sort_by_key(|it| !it.id.local().ip().is_loopback());
        let ports = listeners.iter().map(|it| {
            let is_loopback = it.id.local().ip().is_loopback();
            (it.id.local().port(), Listener { is_loopback, program: holder(it.inode) })
        });
        // Without the module unix_diag, they could not be observed either.
        let sockets = diag.unix_listeners().unwrap_or_default().into_iter().filter_map(|it| {
            let path = String::from_utf8(it.name).ok().filter(|path| path.starts_with('/'))?;
            Some((path, holder(it.inode).filter(|name| is_among(name, &APPLICATIONS))?))
        });
        Ok(Self { ports: ports.collect(), sockets: sockets.collect() })
    }

    pub fn backend_ports(&self) -> impl Iterator<Item = (u16, &String)> {
        let others = [&HOST_PROGRAMS[..], &DATABASES, &PROXIES, &HELPERS].concat();
        let local = self.ports.range(LEAST_BACKEND_PORT..).filter(|(_, it)| it.is_loopback);
        local.filter_map(move |(port, it)| {
            Some((*port, it.program.as_ref().filter(|name| !is_among(name, &others))?))
        })
    }

    pub fn backends(&self) -> Option<Backends> {
        let (ports, mut programs): (Vec<_>, Vec<_>) = self.backend_ports().unzip();
        programs.extend(self.sockets.values());
        programs.sort();
        programs.dedup();
        let sockets = self.sockets.keys().map(|path| serde_json::json!(path));
        let keys = [("ports", list(ports)), ("sockets", list(sockets))];
        let keys = keys.iter().filter(|(_, all)| !all.is_empty());
        let keys: Vec<_> = keys.map(|(kind, all)| format!("observe-{kind} = [{all}]")).collect();
        (!keys.is_empty()).then(|| Backends { programs: list(programs), keys })
    }
}
