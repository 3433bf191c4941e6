//! Carrying a tier through an application, with no BPF toolchain and no privileges.
//!
//! ```
//! use shedder_common::{Tier, socket};
//! use std::net::UdpSocket;
//!
//! # fn main() -> std::io::Result<()> {
//! # let accepted = UdpSocket::bind("127.0.0.1:0")?;
//! # socket::stamp(&accepted, Tier::P2)?;
//! // `accepted` is a connection to a service with `inherit = true`.
//! let tier = socket::tier(&accepted)?.unwrap_or(Tier::P2);
//!
//! let outgoing = UdpSocket::bind("127.0.0.1:0")?;
//! socket::stamp(&outgoing, tier.for_child(Tier::P1))?;
//! assert_eq!(socket::tier(&outgoing)?, Some(Tier::P2));
//! # Ok(())
//! # }
//! ```

use std::{io, net::SocketAddr, os::fd::AsFd};

use socket2::{Domain, SockRef};

use crate::{Dscp, Tier};

/// The tier of a socket, or `None` if it carries no mark from the default table.
///
/// On a connection accepted from a service with `inherit = true` this is the effective tier.
pub fn tier(socket: &impl AsFd) -> io::Result<Option<Tier>> {
    let socket = SockRef::from(socket);
    // An IPv6 socket with an IPv4 peer keeps its mark in the IPv4 option.
    let speaks_v6 = matches!(
        socket.local_addr()?.as_socket(),
        Some(SocketAddr::V6(local)) if local.ip().to_ipv4_mapped().is_none()
    );
    let class = if speaks_v6 { socket.tclass_v6()? } else { socket.tos_v4()? };
    Ok(Dscp::from_traffic_class(class as u8).default_tier())
}

/// Marks all that a socket sends with `tier`, and gives it an `SO_PRIORITY` in the same order.
/// Call it before connecting: the SYN is what counts.
pub fn stamp(socket: &impl AsFd, tier: Tier) -> io::Result<()> {
    let socket = SockRef::from(socket);
    let class = tier.dscp().traffic_class().into();
    if socket.domain()? == Domain::IPV6 {
        socket.set_tclass_v6(class)?;
    }
    socket.set_tos_v4(class)?;
    // That has set the priority in the host's own queues from the obsolete meaning of those bits.
    #[cfg(target_os = "linux")]
    socket.set_priority([6, 4, 2, 1][tier.index()])?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_queues_tiers_in_their_order() {
        let socket = socket2::Socket::new(Domain::IPV4, socket2::Type::DGRAM, None).unwrap();
        let priorities =
            Tier::ALL.map(|tier| stamp(&socket, tier).and_then(|()| socket.priority()).unwrap());
        assert!(priorities.is_sorted_by(|higher, lower| higher > lower), "{priorities:?}");
    }
}
