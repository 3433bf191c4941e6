//! Noticing that the host forwards packets.

use std::fs;

use crate::config::{Attach, Config};

/// A warning if the host forwards and a service would shed other hosts' connections.
pub fn forwarding_warning(config: &Config) -> Option<String> {
    let switches = ["/proc/sys/net/ipv4/ip_forward", "/proc/sys/net/ipv6/conf/all/forwarding"];
    let forwards =
        switches.iter().any(|path| fs::read_to_string(path).is_ok_and(|text| text.trim() != "0"));
    let unscoped: Vec<_> = config
        .services
        .iter()
        .filter(|service| service.addresses.is_empty() && service.attach == Attach::Host)
        .collect();
    (forwards && !unscoped.is_empty()).then(|| {
        format!(
            "this host forwards packets (IP forwarding is on), so connections that only pass through it are shed too; \
             set `addresses` for {}",
            crate::text::list(unscoped.iter().map(|service| &service.name))
        )
    })
}
