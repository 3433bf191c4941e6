//! Building frames, with checksums by an independent library.

use std::net::{IpAddr, SocketAddr};

use etherparse::{IpNumber, Ipv4Header, Ipv6Header, TcpHeader, UdpHeader};
use shedder_common::{Tier, packet::SYN};

use crate::host::{CLIENT_MAC, SERVER_MAC, address};

/// A TCP segment or UDP datagram from the client to the server.
#[derive(Clone, Debug)]
pub struct Frame {
    pub destination_mac: [u8; 6],
    /// The EtherType of each VLAN tag.
    pub tags: Vec<u16>,
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub traffic_class: u8,
    pub ipv4_options: Vec<u8>,
    /// The type and total length of each IPv6 extension header.
    pub extensions: Vec<(u8, usize)>,
    /// In units of 8 bytes; `Some` makes it a fragment with more to follow.
    pub fragment_offset: Option<u16>,
    pub tcp: bool,
    pub flags: u8,
    pub seq: u32,
    pub ack: u32,
    pub tcp_options: Vec<u8>,
    pub payload: Vec<u8>,
}

impl Frame {
    /// A first SYN, as Linux sends it: each call gives another sequence number and port.
    pub fn syn(v6: bool, port: u16) -> Self {
        use std::sync::atomic::{AtomicU32, Ordering};
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        Self {
            destination_mac: SERVER_MAC,
            tags: Vec::new(),
            from: (address(v6, 2), 10_000 + (serial % 50_000) as u16).into(),
            to: (address(v6, 1), port).into(),
            traffic_class: 0,
            ipv4_options: Vec::new(),
            extensions: Vec::new(),
            fragment_offset: None,
            tcp: true,
            flags: SYN,
            seq: serial.wrapping_mul(2_654_435_761),
            ack: 0,
            tcp_options: vec![2, 4, 5, 180, 4, 2, 8, 10, 0, 0, 0, 1, 0, 0, 0, 0, 1, 3, 3, 7],
            payload: Vec::new(),
        }
    }

    pub fn datagram(v6: bool, port: u16, payload: &[u8]) -> Self {
        Self { tcp: false, payload: payload.into(), ..Self::syn(v6, port) }
    }

    pub fn marked(self, tier: Tier) -> Self {
        Self { traffic_class: tier.dscp().traffic_class(), ..self }
    }

    pub fn sent_by(self, source: IpAddr) -> Self {
        Self { from: (source, self.from.port()).into(), ..self }
    }

    /// A later segment of this SYN's connection, `sent` bytes into the request.
    pub fn then(&self, flags: u8, sent: u32, ack: u32, payload: &[u8]) -> Self {
        let seq = self.seq.wrapping_add(1).wrapping_add(sent);
        Self { flags, seq, ack, tcp_options: Vec::new(), payload: payload.into(), ..self.clone() }
    }

    fn transport(&self) -> Vec<u8> {
        let (from, to, payload) = (self.from.port(), self.to.port(), &self.payload);
        let mut bytes = if self.tcp {
            let mut header = TcpHeader::new(from, to, self.seq, 64_000);
            let flag = |bit: u8| self.flags >> bit & 1 != 0;
            [
                header.fin, header.syn, header.rst, header.psh, header.ack, header.urg, header.ece,
                header.cwr,
            ] = [0, 1, 2, 3, 4, 5, 6, 7].map(flag);
            header.acknowledgment_number = self.ack;
            header.set_options_raw(&self.tcp_options).expect("options fit");
            let checksum = match (self.from.ip(), self.to.ip()) {
                (IpAddr::V4(from), IpAddr::V4(to)) => {
                    header.calc_checksum_ipv4_raw(from.octets(), to.octets(), payload)
                }
                (from, to) => header.calc_checksum_ipv6_raw(octets(from), octets(to), payload),
            };
            header.checksum = checksum.expect("payload fits");
            header.to_bytes().to_vec()
        } else {
            UdpHeader::without_ipv4_checksum(from, to, payload.len())
                .expect("payload fits")
                .to_bytes()
                .to_vec()
        };
        bytes.extend(payload);
        bytes
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut frame = [self.destination_mac, CLIENT_MAC].concat();
        for (tag, id) in self.tags.iter().zip(100_u16..) {
            frame.extend([tag.to_be_bytes(), id.to_be_bytes()].concat());
        }
        let (mut next, mut body) = (if self.tcp { 6 } else { 17 }, self.transport());
        if let (IpAddr::V4(from), IpAddr::V4(to)) = (self.from.ip(), self.to.ip()) {
            let mut header =
                Ipv4Header::new(0, 64, IpNumber(next), from.octets(), to.octets()).expect("empty");
            header.options = self.ipv4_options[..].try_into().expect("options fit");
            header.set_payload_len(body.len()).expect("payload fits");
            header.dscp = (self.traffic_class >> 2).try_into().expect("six bits");
            header.ecn = (self.traffic_class & 3).try_into().expect("two bits");
            (header.dont_fragment, header.more_fragments) = (false, self.fragment_offset.is_some());
            header.fragment_offset = self.fragment_offset.unwrap_or(0).try_into().expect("13 bits");
            header.header_checksum = header.calc_header_checksum();
            return [&frame[..], &[0x08, 0x00], &header.to_bytes(), &body].concat();
        }
        let fragment = self.fragment_offset.map(|_| (44, 8));
        for (kind, len) in self.extensions.iter().copied().chain(fragment).rev() {
            let mut header = vec![0; len];
            (header[0], header[1]) =
                (next, if kind == 51 { len / 4 - 2 } else { len / 8 - 1 } as u8);
            if let (44, Some(offset)) = (kind, self.fragment_offset) {
                header[2..4].copy_from_slice(&(offset << 3 | 1).to_be_bytes());
            }
            (next, body) = (kind, [header, body].concat());
        }
        let header = Ipv6Header {
            traffic_class: self.traffic_class,
            payload_length: body.len() as u16,
            next_header: IpNumber(next),
            hop_limit: 64,
            source: octets(self.from.ip()),
            destination: octets(self.to.ip()),
            ..Ipv6Header::default()
        };
        [&frame[..], &[0x86, 0xdd], &header.to_bytes(), &body].concat()
    }
}

fn octets(address: IpAddr) -> [u8; 16] {
    shedder_common::packet::Address::from(address).to_bits().to_be_bytes()
}
