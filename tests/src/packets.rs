//! One table of named packets, for the tests and the benchmark, and the configuration it assumes.

use shedder_common::{
    Dscp, Tier,
    packet::{ACK, MAX_EXTENSION_HEADERS},
};

use crate::{frame::Frame, host::address};

/// Host 2 is trusted, 3 is not, 4 is exempt and 5 has a rule.
pub const CONFIG: &str = r#"
trust-dscp = ["192.0.2.2", "2001:db8::2"]
exempt = ["192.0.2.4", "2001:db8::4"]

[[service]]
name = "shop"
ports = [8080, "8000=P0", "8001=P1", "8002=P2", "8003=P3", "20-200=P3", "443/quic=P3", "53/udp=P1"]
signals = { queue = false, cpu = false, memory-stall = false }

[[service.rule]]
sources = ["192.0.2.5", "2001:db8::5"]
tier = "P3"

[[service]]
name = "here"
ports = ["9000=P1"]
addresses = ["192.0.2.1", "2001:db8::1"]
signals = { queue = false, cpu = false, memory-stall = false }

[[service]]
name = "there"
ports = ["9000=P3"]
addresses = ["192.0.2.128/25", "2001:db8::80/121"]
signals = { queue = false, cpu = false, memory-stall = false }
"#;

pub struct Case {
    pub name: String,
    pub frame: Vec<u8>,
    /// The tier of a new connection; `None` for what passes at any keep-tier.
    pub tier: Option<Tier>,
}

pub fn quic(first_byte: u8, version: u32) -> Vec<u8> {
    [&[first_byte][..], &version.to_be_bytes(), &[0; 1195]].concat()
}

/// The table. Each call gives new connections, which no earlier verdict is remembered for.
pub fn table() -> Vec<Case> {
    let mut cases = Vec::new();
    for v6 in [false, true] {
        let mut add = |name: &str, frame: Frame, tier| {
            cases.push(Case {
                name: format!("IPv{} {name}", if v6 { 6 } else { 4 }),
                frame: frame.bytes(),
                tier,
            });
        };
        tiers(v6, &mut add);
        shapes(v6, &mut add);
        datagrams(v6, &mut add);
    }
    cases
}

fn tiers(v6: bool, add: &mut impl FnMut(&str, Frame, Option<Tier>)) {
    let syn = |port| Frame::syn(v6, port);
    let listed: [&[u8]; 4] = [
        &[40, 44, 46, 48, 56],
        &[24, 26, 28, 30, 32, 34, 36, 38],
        &[16, 18, 20, 22],
        &[1, 8, 10, 12, 14],
    ];
    for traffic_class in 0..=255 {
        let dscp = Dscp::from_traffic_class(traffic_class).value();
        let tier = Tier::ALL
            .into_iter()
            .find(|tier| listed[tier.index()].contains(&dscp))
            .unwrap_or(Tier::P2);
        add(
            &format!("DSCP {dscp} ECN {}", traffic_class & 3),
            Frame { traffic_class, ..syn(8080) },
            Some(tier),
        );
    }
    for tier in Tier::ALL {
        add(&format!("port of {tier}"), syn(8000 + tier as u16), Some(tier));
        add(
            &format!("untrusted mark {tier}"),
            syn(8080).marked(tier).sent_by(address(v6, 3)),
            Some(Tier::P2),
        );
    }
    add("exempt source", syn(8003).sent_by(address(v6, 4)), None);
    add("source rule over port", syn(8000).sent_by(address(v6, 5)), Some(Tier::P3));
    add("unlisted port", syn(8081), None);
    add("port in a range", syn(23), Some(Tier::P3));
    add("SSH in a range", syn(22), None);
    add("BGP in a range", syn(179), None);
    for (host, tier) in
        [(1, Some(Tier::P1)), (127, None), (128, Some(Tier::P3)), (255, Some(Tier::P3))]
    {
        add(
            &format!("destination {host}"),
            Frame { to: (address(v6, host), 9000).into(), ..syn(9000) },
            tier,
        );
    }
}

fn shapes(v6: bool, add: &mut impl FnMut(&str, Frame, Option<Tier>)) {
    let (syn, new) = (|| Frame::syn(v6, 8003), Some(Tier::P3));
    for flags in 0..=255 {
        add(
            &format!("flags {flags:#04x}"),
            Frame { flags, ..syn() },
            new.filter(|_| flags & 0x12 == 0x02),
        );
    }
    add("SYN with data", Frame { payload: vec![b'x'; 500], ..syn() }, new);
    add("SYN in several buffers", Frame { payload: vec![b'x'; 8000], ..syn() }, new);
    add("data in several buffers", Frame { flags: ACK, payload: vec![b'x'; 8000], ..syn() }, None);
    for tags in [&[0x8100][..], &[0x88a8], &[0x88a8, 0x8100], &[0x8100, 0x8100], &[0x8100; 3]] {
        add(
            &format!("tags {tags:x?}"),
            Frame { tags: tags.into(), ..syn() },
            new.filter(|_| tags.len() <= 2),
        );
    }
    add("first fragment", Frame { fragment_offset: Some(0), ..syn() }, new);
    for offset in [1, 185, 8191] {
        add(
            &format!("fragment at {offset} like a SYN"),
            Frame { fragment_offset: Some(offset), ..syn() },
            None,
        );
    }
    if !v6 {
        for len in [4, 40] {
            add(
                &format!("{len} bytes of options"),
                Frame { ipv4_options: vec![1; len], ..syn() },
                new,
            );
        }
        return;
    }
    let chains = [
        ("hop-by-hop", vec![(0, 8)], new),
        ("authentication", vec![(51, 24)], new),
        ("every kind chained", vec![(0, 16), (60, 8), (43, 24), (51, 32), (60, 2048)], new),
        ("the longest chain", vec![(60, 8); MAX_EXTENSION_HEADERS], new),
        ("too long a chain", vec![(60, 8); MAX_EXTENSION_HEADERS + 1], None),
        ("encrypted", vec![(50, 8)], None),
    ];
    for (name, extensions, tier) in chains {
        add(name, Frame { extensions, ..syn() }, tier);
    }
}

fn datagrams(v6: bool, add: &mut impl FnMut(&str, Frame, Option<Tier>)) {
    const V2: u32 = 0x6b33_43cf;
    for kind in 0..4 {
        for (version, initial) in [(1, Some(0)), (V2, Some(1)), (0, None), (0xff00_001d, None)] {
            let frame = Frame::datagram(v6, 443, &quic(0xc0 | kind << 4, version));
            add(
                &format!("QUIC version {version:#x} type {kind}"),
                frame,
                (initial == Some(kind)).then_some(Tier::P3),
            );
        }
    }
    add(
        "QUIC Initial with a greased bit",
        Frame::datagram(v6, 443, &quic(0x80, 1)),
        Some(Tier::P3),
    );
    add("QUIC short header", Frame::datagram(v6, 443, &quic(0x40, 1)), None);
    add("empty datagram to a QUIC port", Frame::datagram(v6, 443, &[]), None);
    add("TCP to a QUIC port", Frame::syn(v6, 443), None);
    add("UDP to a TCP port", Frame::datagram(v6, 8003, b"hello"), None);
    add("DNS query", Frame::datagram(v6, 53, b"query"), Some(Tier::P1));
    let reply =
        Frame { from: (address(v6, 2), 53).into(), ..Frame::datagram(v6, 40_000, b"answer") };
    add("reply to the host's own query", reply, None);
}
