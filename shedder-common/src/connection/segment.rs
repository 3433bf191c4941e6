//! A TCP segment as the host's stack holds it, which may stand for many on the wire.

use crate::{
    Dscp,
    packet::{Address, FIN, Frame, Headers, Tuple, be16, be32, be64},
    protocol::Side,
};

#[derive(Clone, Copy, Debug)]
pub struct Segment {
    /// From the client to the server, whichever sent it.
    pub tuple: Tuple,
    pub dscp: Dscp,
    pub flags: u8,
    pub seq: u32,
    pub ack: u32,
    /// Where in the frame the payload starts.
    pub payload: u32,
    pub len: u32,
}

impl Segment {
    /// The sequence number after it.
    #[inline(always)]
    pub(super) fn end(&self) -> u32 {
        self.seq.wrapping_add(self.len).wrapping_add((self.flags & FIN).into())
    }

    /// `frame_len` counts what is not readable too.
    #[inline(always)]
    pub fn read(
        frame: &(impl Frame + ?Sized),
        frame_len: u32,
        headers: &Headers,
        side: Side,
    ) -> Option<Self> {
        let offset = headers.network.offset;
        let (from, to, class, stated, counted_from) = if headers.network.v6 {
            let ip = frame.bytes::<40>(offset)?;
            let address = |at| Address { high: be64(ip, at), low: be64(ip, at + 8) };
            (address(8), address(24), (be16(ip, 0) >> 4) as u8, be16(ip, 4), offset + 40)
        } else {
            let ip = frame.bytes::<20>(offset)?;
            (Address::v4(be32(ip, 12)), Address::v4(be32(ip, 16)), ip[1], be16(ip, 2), offset)
        };
        let tcp = frame.bytes::<20>(headers.transport)?;
        // An aggregate of more than 64 KiB states no length.
        let end = if stated == 0 { frame_len } else { counted_from as u32 + u32::from(stated) };
        let payload = headers.transport as u32 + u32::from(tcp[12] >> 4) * 4;
        let (source, destination, ports) = match side {
            Side::Client => (from, to, be32(tcp, 0)),
            Side::Server => (to, from, be32(tcp, 0).rotate_left(16)),
        };
        Some(Self {
            tuple: Tuple { source, destination, ports: ports.into() },
            dscp: Dscp::from_traffic_class(class),
            flags: tcp[13],
            seq: be32(tcp, 4),
            ack: be32(tcp, 8),
            payload,
            len: end.checked_sub(payload)?,
        })
    }
}
