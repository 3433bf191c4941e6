//! What this host has that could be protected, for commands that were not told.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::{
    config::{LIFELINES, Source},
    sockets::{
        Diag,
        interface::{self, Framing},
    },
    text,
};

/// The interfaces that traffic from other hosts can arrive on.
pub fn interfaces() -> Result<Vec<String>> {
    let usable = interface::list()?
        .into_iter()
        .filter(|found| found.is_up && found.framing == Framing::Ethernet && !found.is_loopback);
    Ok(usable.map(|found| text::printable(&found.name)).collect())
}

/// The ports that are listening, and a command that would protect them.
pub fn dry_run(source: &Source) -> Result<String> {
    let listeners = Diag::open()?.listeners(&(1..=u16::MAX))?;
    let reachable =
        listeners.iter().map(|socket| socket.id.local()).filter(|local| !local.ip().is_loopback());
    let ports: BTreeSet<_> = reachable.map(|local| local.port()).collect();
    let worth_shedding = ports.iter().filter(|port| !LIFELINES.contains(port));
    let mut flags: String = worth_shedding.take(8).map(|port| format!(" --port {port}")).collect();
    if flags.is_empty() {
        flags = " --port 8080".into();
    }
    let given = source.interfaces.first().map(ToString::to_string);
    let interface = given.or(interfaces()?.into_iter().next()).unwrap_or_else(|| "eth0".into());
    let listening = if ports.is_empty() { "none".into() } else { text::list(&ports) };
    Ok(format!(
        "TCP ports that other hosts can reach: {listening}\nTo see what would be shed, without shedding anything:\n\n    \
         sudo shedder run --iface {interface}{flags} --dry-run\n\n"
    ))
}
