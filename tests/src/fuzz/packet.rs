//! The packet parser against an independent one.

use std::net::IpAddr;

use etherparse::{LaxNetSlice, LaxSlicedPacket, NetSlice, SlicedPacket, TransportSlice};
use shedder_common::packet::{Headers, Packet};

use crate::packets;

pub fn packet_seeds() -> Vec<Vec<u8>> {
    let is_varied = |case: &packets::Case| {
        !case.name.contains("DSCP") && !case.name.contains("flags") && case.frame.len() < 1500
    };
    packets::table().into_iter().filter(is_varied).map(|case| case.frame).collect()
}

/// Source, destination port, traffic class without ECN, and for TCP the SYN and ACK flags.
type Essence = (IpAddr, u16, u8, Option<(bool, bool)>);

fn essence(source: IpAddr, dscp: u8, transport: Option<TransportSlice>) -> Option<Essence> {
    match transport? {
        TransportSlice::Tcp(tcp) => Some((
            source.to_canonical(),
            tcp.destination_port(),
            dscp,
            Some((tcp.syn(), tcp.ack())),
        )),
        TransportSlice::Udp(udp) => {
            Some((source.to_canonical(), udp.destination_port(), dscp, None))
        }
        _ => None,
    }
}

/// What etherparse finds in a frame that it considers valid, where shedder claims to look.
fn strictly(frame: &[u8]) -> Option<Essence> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    let is_plain_link = matches!(frame[12..14], [0x08, 0x00] | [0x86, 0xdd])
        || packet.link_exts.len() <= 2
            && (0..packet.link_exts.len())
                .all(|tag| matches!(frame[12 + 4 * tag..][..2], [0x81, 0x00] | [0x88, 0xa8]));
    match packet.net.filter(|_| is_plain_link)? {
        NetSlice::Ipv4(ip) if ip.extensions().is_empty() => {
            essence(ip.header().source_addr().into(), ip.header().dcp().value(), packet.transport)
        }
        // A length of zero is for jumbograms, which shedder passes.
        NetSlice::Ipv6(ip)
            if ip.header().payload_length() > 0
                && ip.extensions().clone().into_iter().count() <= 8 =>
        {
            essence(
                ip.header().source_addr().into(),
                ip.header().traffic_class() >> 2,
                packet.transport,
            )
        }
        _ => None,
    }
}

pub(super) fn check(frame: &[u8]) -> bool {
    for plain in [false, true].into_iter().filter_map(|v6| Headers::locate_plain_tcp(frame, v6)) {
        assert_eq!(Headers::locate(frame), Ok(plain), "the short cut disagrees");
    }
    let ours = Headers::locate(frame).ok().and_then(|headers| {
        let Packet { tuple, dscp, flags, .. } = Packet::read(frame, &headers)?;
        let flags = headers.tcp.then_some((flags & 0x02 != 0, flags & 0x10 != 0));
        Some((tuple.source.into(), tuple.destination_port(), dscp.value(), flags))
    });
    if let Some(theirs) = strictly(frame) {
        assert_eq!(ours, Some(theirs), "a valid packet is missed or misread");
    }
    // etherparse stops at any fragment, where shedder reads the first; otherwise they must agree.
    let lax = LaxSlicedPacket::from_ethernet(frame).ok();
    let theirs = lax.and_then(|packet| match packet.net? {
        LaxNetSlice::Ipv4(ip) if !ip.is_payload_fragmented() => Some(essence(
            ip.header().source_addr().into(),
            ip.header().dcp().value(),
            packet.transport,
        )),
        // It also refuses some orders of extension headers that a receiver may accept.
        LaxNetSlice::Ipv6(ip) if !ip.is_payload_fragmented() && packet.transport.is_some() => {
            Some(essence(
                ip.header().source_addr().into(),
                ip.header().traffic_class() >> 2,
                packet.transport,
            ))
        }
        _ => None,
    });
    if let (Some(_), Some(theirs)) = (ours, theirs) {
        assert_eq!(ours, theirs, "a packet is found where there is none");
    }
    ours.is_some()
}
