//! Findings about a proxy, and what stands behind it.

use anyhow::Result;

use super::findings::Findings;
use crate::{
    cli::listening::{Listening, PROXIES, is_among},
    config::Service,
};

pub fn examine(findings: &mut Findings, services: &[Service]) -> Result<()> {
    let listening = Listening::survey()?;
    for service in services.iter().filter(|service| !service.observes_backend()) {
        let own = listening.ports.iter().filter(|(port, _)| service.observes(true, **port));
        let proxy = own.filter_map(|(_, it)| it.program.as_ref()).find(|it| is_among(it, &PROXIES));
        if let Some((proxy, backends)) = proxy.zip(listening.backends()) {
            findings.warn(
                &format!("service {}", service.name),
                &format!(
                    "{proxy} may stand before {}, whose queue and CPU are not observed",
                    backends.programs
                ),
                &format!("add `{}`", backends.keys.join("` and `")),
            );
        }
    }
    Ok(())
}
