//! Findings about a service that is attached inside its containers.

use super::findings::Findings;
use crate::{
    config::{Replica, Service},
    discovery::containers,
    privileges::{self, Capability},
    procfs::{Roots, cgroup::Hierarchies},
};

/// Returns the first of its replicas, whose signals stand for all.
pub fn examine(findings: &mut Findings, service: &Service) -> Option<Service> {
    let (subject, roots) = (format!("service {}", service.name), Roots::default());
    let missing = privileges::missing(&[Capability::SYS_ADMIN, Capability::SYS_PTRACE]);
    if !missing.is_empty() {
        let found = format!("attaching inside containers needs {}", privileges::names(missing));
        findings.fail(&subject, &found, "run with sudo, or grant that");
        return None;
    }
    let (hierarchies, pattern) = (Hierarchies::under(&roots.cgroup), service.cgroup.as_deref()?);
    let mut replicas = Vec::new();
    for cgroup in containers::matching(&hierarchies, pattern) {
        let name = containers::short_name(&cgroup);
        match containers::namespaces(&hierarchies, &cgroup, &roots.proc)
            .and_then(Result::ok)
            .as_deref()
        {
            Some([]) => findings.warn(
                &subject,
                &format!("{name} is on the host's network, and is left alone"),
                "protect it by a service on `interfaces`",
            ),
            Some([namespace, ..]) => {
                let (service, cgroups, namespace) =
                    (service.name.clone(), vec![cgroup], namespace.key());
                replicas.push(Replica {
                    service,
                    name,
                    cgroups,
                    namespace,
                    probed_ports: Vec::new(),
                    alias: None,
                    untimed: None,
                    tenant: None,
                });
            }
            None => {}
        }
    }
    findings.ok(
        &subject,
        &format!(
            "containers that match {pattern:?} now: {}; each is protected as it starts",
            replicas.len()
        ),
    );
    replicas.first().map(|replica| service.replicated(replica, &[]))
}
