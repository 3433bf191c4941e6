//! Which network namespace each cgroup's container is in, and what addresses it has there.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use crate::{
    discovery::containers,
    procfs::{Roots, cgroup::Hierarchies},
    sockets::{Namespace, interface},
};

/// A container's network may be set up, or change, for this long after it starts.
const YOUTH: Duration = Duration::from_secs(3);
/// After that it is looked at this often, at random so that not all are at once.
const REST_MILLIS: std::ops::Range<u64> = 4000..8000;

#[derive(Clone, Debug, PartialEq)]
pub enum Seen {
    /// No process, or no network.
    Nothing,
    OnHost,
    Unreachable(String),
    Inside(Namespace, Vec<IpAddr>),
}

pub struct Sighting {
    pub seen: Seen,
    /// When what is seen last changed.
    pub since: Duration,
    /// When it was last looked into.
    pub at: Duration,
    due: Duration,
}

#[derive(Default)]
pub struct Sightings {
    current: BTreeMap<PathBuf, Sighting>,
    earlier: BTreeMap<PathBuf, Sighting>,
}

/// `wanted` is an address that the namespace must have.
fn look(cgroup: &Path, wanted: Option<IpAddr>, hierarchies: &Hierarchies, roots: &Roots) -> Seen {
    let namespaces = match containers::namespaces(hierarchies, cgroup, &roots.proc) {
        None => return Seen::Nothing,
        Some(Err(error)) => {
            return Seen::Unreachable(format!("{error}; looking into it needs CAP_SYS_PTRACE"));
        }
        Some(Ok(none)) if none.is_empty() => return Seen::OnHost,
        Some(Ok(namespaces)) => namespaces,
    };
    for namespace in namespaces {
        let addresses: Vec<_> = match namespace.enter(interface::addresses) {
            Ok(addresses) => addresses.into_iter().map(|(address, _)| address).collect(),
            Err(error) if namespace.is_current() => return Seen::Unreachable(error.to_string()),
            Err(_) => continue,
        };
        if wanted.map_or(!addresses.is_empty(), |wanted| addresses.contains(&wanted)) {
            return Seen::Inside(namespace, addresses);
        }
    }
    Seen::Nothing
}

impl Sightings {
    /// Starts a round. Whatever is not asked for in it is forgotten.
    pub fn begin_round(&mut self) {
        self.earlier = std::mem::take(&mut self.current);
    }

    pub fn of(
        &mut self,
        now: Duration,
        cgroup: &Path,
        wanted: Option<IpAddr>,
        places: (&Hierarchies, &Roots),
    ) -> &Sighting {
        let earlier = self.earlier.remove(cgroup);
        self.current.entry(cgroup.into()).or_insert_with(|| {
            let holds = |it: &Sighting| match &it.seen {
                Seen::Inside(namespace, _) => now < it.due && namespace.is_current(),
                // A pod's cgroup is there long before its containers.
                Seen::Nothing => false,
                _ => now < it.due,
            };
            let earlier = match earlier {
                Some(earlier) if holds(&earlier) => return earlier,
                other => other,
            };
            let seen = look(cgroup, wanted, places.0, places.1);
            let is_alike = |it: &Sighting| match (&it.seen, &seen) {
                (Seen::Inside(was, _), Seen::Inside(is, _)) => was.key() == is.key(),
                (was, is) => was == is,
            };
            let since = earlier.filter(is_alike).map_or(now, |it| it.since);
            let rest = if now < since + YOUTH { 0 } else { fastrand::u64(REST_MILLIS) };
            Sighting { seen, since, at: now, due: now + Duration::from_millis(rest) }
        })
    }
}

/// The addresses that the node's own connections to pods may come from.
pub fn node_addresses() -> std::io::Result<Vec<IpAddr>> {
    const MOST: usize = 256;
    // kube-proxy may put every Service's address on a dummy.
    let is_real = |(_, index): &(IpAddr, u32)| {
        interface::get(*index)
            .is_some_and(|it| it.kind.as_deref() != Some("dummy") || !it.name.starts_with("kube-"))
    };
    let mut all = interface::addresses()?;
    all.sort_unstable_by_key(|(address, index)| (*index, *address));
    let real = all.chunk_by(|left, right| left.1 == right.1).filter(|of_one| is_real(&of_one[0]));
    Ok(real.flatten().map(|(address, _)| *address).take(MOST).collect())
}
