//! The kernel's `netdev` family of generic netlink, from Linux 6.3.

use super::netlink::{Netlink, attributes, split};

const GET_DEVICE: u8 = 1;
const DEVICE_INDEX: u16 = 1;
const XDP_FEATURES: u16 = 3;
const SENDS_FROM_XDP: u64 = 1 << 2;

/// Sends a command with one attribute, and returns one attribute of the answer.
fn ask<T: bytemuck::Pod>(
    family: u16,
    command: u8,
    (kind, value): (u16, &[u8]),
    wanted: u16,
) -> Option<T> {
    let request = [
        &[command, 1, 0, 0][..],
        &(4 + value.len() as u16).to_ne_bytes(),
        &kind.to_ne_bytes(),
        value,
    ]
    .concat();
    let mut found = None;
    let keep = |body: &[u8]| {
        let value = attributes(body.get(4..).unwrap_or_default()).find(|it| it.0 == wanted);
        found = value.and_then(|it| Some(split(it.1)?.0));
    };
    Netlink::open(Some(rustix::net::netlink::GENERIC))
        .ok()?
        .request(family, 0, &request, keep)
        .ok()?;
    found
}

/// Whether what XDP sends from a veth arrives. The driver says so if the peer, in whichever
/// namespace, has GRO on or a program of its own.
pub fn veth_peer_receives(index: u32) -> Option<bool> {
    let name = (libc::CTRL_ATTR_FAMILY_NAME as u16, &b"netdev\0\0"[..]);
    let family = ask(
        libc::GENL_ID_CTRL as u16,
        libc::CTRL_CMD_GETFAMILY as u8,
        name,
        libc::CTRL_ATTR_FAMILY_ID as u16,
    )?;
    let features: u64 =
        ask(family, GET_DEVICE, (DEVICE_INDEX, &index.to_ne_bytes()), XDP_FEATURES)?;
    Some(features & SENDS_FROM_XDP != 0)
}
