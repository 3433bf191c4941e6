//! Finding and reading the IP and transport headers of a frame.

use core::net::{IpAddr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};

use crate::Dscp;

/// IPv6 extension headers that are followed before a packet counts as unparsed.
pub const MAX_EXTENSION_HEADERS: usize = 8;

pub const ETHERTYPE_IPV4: u16 = 0x0800;
pub const ETHERTYPE_IPV6: u16 = 0x86dd;
pub const PROTOCOL_TCP: u8 = 6;
pub const PROTOCOL_UDP: u8 = 17;

/// A private prefix, which spells "shedder".
const ALIASES: u64 = 0xfd73_6865_6464_6572;

const FRAGMENT: u8 = 44;
/// By next-header value: 1 for an IPv6 extension header, plus the unit of its length field. A table
/// rather than a `match`, so that the verifier does not walk every sequence of kinds.
static EXTENSIONS: [u8; 256] = {
    let mut kinds = [0; 256];
    // Hop-by-hop options, routing, destination options.
    (kinds[0], kinds[43], kinds[60]) = (1 + 8, 1 + 8, 1 + 8);
    // Authentication.
    kinds[51] = 1 + 4;
    kinds[FRAGMENT as usize] = 1;
    kinds
};

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const PSH: u8 = 0x08;
pub const ACK: u8 = 0x10;

/// Whether a sequence number is later than another, though either may have wrapped.
#[inline(always)]
pub(crate) const fn is_after(seq: u32, other: u32) -> bool {
    seq.wrapping_sub(other) as i32 > 0
}

/// Bounds-checked access to a frame.
pub trait Frame {
    /// `N` bytes at `offset`, if they can be read. They may be a copy, which the next call replaces.
    fn bytes<const N: usize>(&self, offset: usize) -> Option<&[u8; N]>;

    /// Whether the frame had at least `len` bytes on the wire, readable or not.
    fn reaches(&self, len: usize) -> bool;

    /// Where the IP header is.
    #[inline(always)]
    fn network(&self) -> Result<Network, Skip> {
        Network::past_ethernet(self)
    }

    /// What the headers say. A frame that has been read before may answer from memory.
    #[inline(always)]
    fn packet(&self, headers: &Headers) -> Option<Packet> {
        Packet::read(self, headers)
    }

    /// How many datagrams the stack has merged into it.
    #[inline(always)]
    fn datagrams(&self) -> u16 {
        1
    }

    /// Whether it came by the loopback device.
    #[inline(always)]
    fn is_looped(&self) -> bool {
        false
    }
}

impl Frame for [u8] {
    #[inline(always)]
    fn bytes<const N: usize>(&self, offset: usize) -> Option<&[u8; N]> {
        self.get(offset..)?.first_chunk()
    }

    fn reaches(&self, len: usize) -> bool {
        self.len() >= len
    }
}

/// An IPv6 address, or an IPv4 address in its mapped form, ordered as a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Address {
    pub high: u64,
    pub low: u64,
}

impl Address {
    #[inline(always)]
    pub(crate) const fn v4(address: u32) -> Self {
        Self { high: 0, low: 0xffff << 32 | address as u64 }
    }

    #[inline(always)]
    pub const fn is_v4(self) -> bool {
        self.high == 0 && self.low >> 32 == 0xffff
    }

    /// What a replica goes by in the rules if another has its address.
    pub const fn alias(namespace: u64) -> Self {
        Self { high: ALIASES, low: namespace }
    }

    #[inline(always)]
    pub const fn is_alias(self) -> bool {
        self.high == ALIASES
    }

    /// From the words that it has in memory.
    #[inline(always)]
    pub fn from_words(words: [u32; 4]) -> Self {
        bytemuck::cast(words)
    }

    pub const fn from_bits(bits: u128) -> Self {
        Self { high: (bits >> 64) as u64, low: bits as u64 }
    }

    pub const fn to_bits(self) -> u128 {
        (self.high as u128) << 64 | self.low as u128
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self::v4(v4.to_bits()),
            IpAddr::V6(v6) => Self::from_bits(v6.to_bits()),
        }
    }
}

impl From<Address> for IpAddr {
    fn from(address: Address) -> Self {
        Ipv6Addr::from_bits(address.to_bits()).to_canonical()
    }
}

/// The addresses and ports of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Tuple {
    pub source: Address,
    pub destination: Address,
    /// The source port above the destination port, as on the wire.
    pub(crate) ports: u64,
}

impl Tuple {
    pub fn new(source: core::net::SocketAddr, destination: core::net::SocketAddr) -> Self {
        Self {
            source: source.ip().into(),
            destination: destination.ip().into(),
            ports: u64::from(source.port()) << 16 | u64::from(destination.port()),
        }
    }

    #[inline(always)]
    pub const fn source_port(&self) -> u16 {
        (self.ports >> 16) as u16
    }

    #[inline(always)]
    pub const fn destination_port(&self) -> u16 {
        self.ports as u16
    }
}

/// Why a frame has no TCP or UDP header to look at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skip {
    OtherProtocol,
    LaterFragment,
    Unparsed,
}

/// Where the IP header is: at zero, on a device with no link header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network {
    pub offset: usize,
    pub v6: bool,
}

impl Network {
    /// Steps over the Ethernet header and up to two VLAN tags.
    #[inline(always)]
    pub fn past_ethernet(frame: &(impl Frame + ?Sized)) -> Result<Self, Skip> {
        let mut offset = 14;
        for _ in 0..3 {
            match u16::from_be_bytes(*frame.bytes(offset - 2).ok_or(Skip::Unparsed)?) {
                ETHERTYPE_IPV4 => return Ok(Self { offset, v6: false }),
                ETHERTYPE_IPV6 => return Ok(Self { offset, v6: true }),
                0x8100 | 0x88a8 => offset += 4,
                _ => return Err(Skip::OtherProtocol),
            }
        }
        Err(Skip::Unparsed)
    }
}

/// Where a packet's headers are: all that most packets need before they pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headers {
    pub network: Network,
    pub transport: usize,
    pub tcp: bool,
    /// The last 32 bits of the source address.
    pub source_tail: u32,
}

impl Headers {
    /// The headers of untagged TCP with no IP options or extensions, whose offsets are constants.
    #[inline(always)]
    const fn plain_tcp(v6: bool, source_tail: u32) -> Self {
        Self {
            network: Network { offset: 14, v6 },
            transport: if v6 { 54 } else { 34 },
            tcp: true,
            source_tail,
        }
    }

    /// A short cut that finds such headers in an Ethernet frame, if all of them can be read. Wherever it
    /// does, [`Self::locate`] agrees.
    #[inline(always)]
    pub fn locate_plain_tcp(frame: &(impl Frame + ?Sized), v6: bool) -> Option<Self> {
        if v6 {
            frame.bytes::<74>(0)?;
        }
        let start = frame.bytes::<54>(0)?;
        let is_plain = if v6 {
            be16(start, 12) == ETHERTYPE_IPV6 && start[14] >> 4 == 6 && start[20] == PROTOCOL_TCP
        } else {
            // The EtherType, version and header length; then the fragment offset and protocol.
            be32(start, 12) & 0xffff_ff00 == 0x0800_4500
                && be32(start, 20) & 0x1fff_00ff == PROTOCOL_TCP.into()
        };
        is_plain.then(|| Self::plain_tcp(v6, be32(start, if v6 { 34 } else { 26 })))
    }

    #[inline(always)]
    pub fn locate(frame: &(impl Frame + ?Sized)) -> Result<Self, Skip> {
        let network = frame.network()?;
        if network.v6 { Self::past_ipv6(frame, network) } else { Self::past_ipv4(frame, network) }
    }

    #[inline(always)]
    fn past_ipv4(frame: &(impl Frame + ?Sized), network: Network) -> Result<Self, Skip> {
        let ip = frame.bytes::<20>(network.offset).ok_or(Skip::Unparsed)?;
        if !(0x45..=0x4f).contains(&ip[0]) {
            return Err(Skip::Unparsed);
        }
        if be16(ip, 6) & 0x1fff != 0 {
            return Err(Skip::LaterFragment);
        }
        let tcp = match ip[9] {
            PROTOCOL_TCP => true,
            PROTOCOL_UDP => false,
            _ => return Err(Skip::OtherProtocol),
        };
        let transport = network.offset + usize::from(ip[0] & 0xf) * 4;
        Ok(Self { network, transport, tcp, source_tail: be32(ip, 12) })
    }

    #[inline(always)]
    fn past_ipv6(frame: &(impl Frame + ?Sized), network: Network) -> Result<Self, Skip> {
        let ip = frame.bytes::<40>(network.offset).ok_or(Skip::Unparsed)?;
        if ip[0] >> 4 != 6 {
            return Err(Skip::Unparsed);
        }
        let mut next = ip[6];
        let mut transport = network.offset + 40;
        for _ in 0..=MAX_EXTENSION_HEADERS {
            if next == PROTOCOL_TCP || next == PROTOCOL_UDP {
                let tcp = next == PROTOCOL_TCP;
                return Ok(Self { network, transport, tcp, source_tail: be32(ip, 20) });
            }
            let kind = EXTENSIONS[usize::from(next)];
            if kind == 0 {
                return Err(Skip::OtherProtocol);
            }
            let extension = frame.bytes::<8>(transport).ok_or(Skip::Unparsed)?;
            if next == FRAGMENT && be16(extension, 2) & 0xfff8 != 0 {
                return Err(Skip::LaterFragment);
            }
            next = extension[0];
            // No chain reaches the mask, but older verifiers cannot tell.
            transport =
                crate::opaque(transport + 8 + usize::from(extension[1]) * usize::from(kind & 0xc))
                    & 0x7fff;
        }
        Err(Skip::Unparsed)
    }
}

/// A TCP segment or UDP datagram whose lengths add up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    pub tuple: Tuple,
    pub dscp: Dscp,
    /// These three are zero for UDP.
    pub flags: u8,
    pub seq: u32,
    pub ack: u32,
    /// The length of the transport header, options included.
    pub header_len: u16,
    pub payload_len: u16,
}

impl Packet {
    #[inline(always)]
    pub fn read(frame: &(impl Frame + ?Sized), headers: &Headers) -> Option<Self> {
        let offset = headers.network.offset;
        // The length comes first, since its check may be a call that all else would be kept across.
        let (source, destination, class, end) = if headers.network.v6 {
            let ip = frame.bytes::<40>(offset)?;
            let end = reached(frame, offset + 40 + usize::from(be16(ip, 4)))?;
            let source = Address { high: be64(ip, 8), low: be64(ip, 16) };
            let destination = Address { high: be64(ip, 24), low: be64(ip, 32) };
            (source, destination, (be16(ip, 0) >> 4) as u8, end)
        } else {
            let ip = frame.bytes::<20>(offset)?;
            let end = reached(frame, offset + usize::from(be16(ip, 2)))?;
            (Address::v4(be32(ip, 12)), Address::v4(be32(ip, 16)), ip[1], end)
        };
        let (ports, flags, seq, ack, header_len) = if headers.tcp {
            let tcp = frame.bytes::<20>(headers.transport)?;
            if tcp[12] < 0x50 {
                return None;
            }
            (be32(tcp, 0), tcp[13], be32(tcp, 4), be32(tcp, 8), u16::from(tcp[12] >> 4) * 4)
        } else {
            (be32(frame.bytes::<8>(headers.transport)?, 0), 0, 0, 0, 8)
        };
        let payload_len = end.checked_sub(headers.transport + usize::from(header_len))? as u16;
        Some(Self {
            tuple: Tuple { source, destination, ports: ports.into() },
            dscp: Dscp::from_traffic_class(class),
            flags,
            seq,
            ack,
            header_len,
            payload_len,
        })
    }

    /// The first `N` bytes of the payload, if it has as many.
    #[inline(always)]
    pub fn payload<'f, const N: usize>(
        &self,
        frame: &'f (impl Frame + ?Sized),
        headers: &Headers,
    ) -> Option<&'f [u8; N]> {
        if usize::from(self.payload_len) < N {
            return None;
        }
        frame.bytes(headers.transport + usize::from(self.header_len & 0x3c))
    }
}

#[inline(always)]
fn reached(frame: &(impl Frame + ?Sized), end: usize) -> Option<usize> {
    frame.reaches(end).then_some(end)
}

#[inline(always)]
fn field<const W: usize, const N: usize>(header: &[u8; N], at: usize) -> [u8; W] {
    *header.bytes(at).unwrap_or(const { &[0; W] })
}

#[inline(always)]
pub(crate) fn be16<const N: usize>(header: &[u8; N], at: usize) -> u16 {
    u16::from_be_bytes(field(header, at))
}

#[inline(always)]
pub(crate) fn be32<const N: usize>(header: &[u8; N], at: usize) -> u32 {
    u32::from_be_bytes(field(header, at))
}

#[inline(always)]
pub(crate) fn be64<const N: usize>(header: &[u8; N], at: usize) -> u64 {
    u64::from_be_bytes(field(header, at))
}
