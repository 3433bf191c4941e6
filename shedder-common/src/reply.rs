//! Turning a received segment into the bytes of its reply.

use crate::packet::{Frame, Network, PROTOCOL_TCP, RST, Tuple};

const HEAD: &[u8; 112] = b"HTTP/1.1 503 Service Unavailable\r\n\
X-Reason: load-shedding\r\n\
Content-Length: 0\r\n\
Connection: close\r\n\
Retry-After: \0\0";
const HEAD_LEN: usize = HEAD.len() - 2;

/// Fits any path: IPv6's minimum MTU less both headers.
const MSS: u16 = 1220;
const HOP_LIMIT: u8 = 64;

/// Where the TCP header goes in a [`Buffer`]. The others end there, so every offset is a constant.
const TCP: usize = 64;
const PAYLOAD: usize = TCP + 20;

/// Room for any reply, and for any offset and length that the verifier thinks possible.
#[repr(C, align(8))]
pub struct Buffer(pub [u8; 384]);

/// A TCP segment to send back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reply {
    pub flags: u8,
    pub seq: u32,
    pub ack: u32,
    pub mss: bool,
    /// The seconds in `Retry-After`, or zero if the segment does not carry the 503.
    pub retry_after: u16,
}

/// A reply in a [`Buffer`], whole but for its TCP checksum.
#[derive(Clone, Copy, Debug)]
pub struct Written {
    pub start: usize,
    pub len: usize,
    /// The sums of the segment and of its pseudo-header, which a device may want apart.
    pub sums: [u16; 2],
}

impl Written {
    /// Where in the frame the TCP checksum belongs.
    #[inline(always)]
    pub const fn checksum_at(&self) -> usize {
        TCP + 16 - self.start
    }
}

impl Buffer {
    #[inline(always)]
    pub fn set_checksum(&mut self, sums: [u16; 2]) {
        put(&mut self.0, TCP + 16, (!fold(u64::from(sums[0]) + u64::from(sums[1]))).to_ne_bytes());
    }
}

impl Reply {
    #[inline(always)]
    pub(crate) const fn bare(flags: u8, seq: u32, ack: u32) -> Self {
        Self { flags, seq, ack, mss: false, retry_after: 0 }
    }

    /// Writes the reply to `frame` into `buffer`.
    ///
    /// Checksums are computed afresh, since a frame from a virtual device may carry a partial one.
    #[inline(always)]
    pub fn write(
        &self,
        frame: &(impl Frame + ?Sized),
        network: Network,
        received: &Tuple,
        Buffer(out): &mut Buffer,
    ) -> Option<Written> {
        let window: u16 = if self.flags & RST == 0 { u16::MAX } else { 0 };
        put(out, TCP, received.destination_port().to_be_bytes());
        put(out, TCP + 2, received.source_port().to_be_bytes());
        put(out, TCP + 4, self.seq.to_be_bytes());
        put(out, TCP + 8, self.ack.to_be_bytes());
        put(out, TCP + 12, [if self.mss { 0x60 } else { 0x50 }, self.flags]);
        put(out, TCP + 14, window.to_be_bytes());
        put(out, TCP + 16, [0; 4]);
        let (segment_len, segment_sum) = if let seconds @ 1.. = self.retry_after {
            put(out, PAYLOAD, *HEAD);
            put(out, PAYLOAD + HEAD_LEN, tail(seconds).to_le_bytes());
            put(out, PAYLOAD + HEAD_LEN + 8, [0; 2]);
            (20 + response_len(seconds) as u16, sum(out, TCP, PAYLOAD + HEAD_LEN + 10))
        } else if self.mss {
            put(out, PAYLOAD, (0x0204_0000 | u32::from(MSS)).to_be_bytes());
            (24, sum(out, TCP, PAYLOAD + 4))
        } else {
            (20, sum(out, TCP, PAYLOAD))
        };

        let (start, address_sum) = if network.v6 {
            const IP: usize = TCP - 40;
            put(out, IP, [0x60, 0, 0, 0]);
            put(out, IP + 4, segment_len.to_be_bytes());
            put(out, IP + 6, [PROTOCOL_TCP, HOP_LIMIT]);
            put(out, IP + 8, received.destination.high.to_be_bytes());
            put(out, IP + 16, received.destination.low.to_be_bytes());
            put(out, IP + 24, received.source.high.to_be_bytes());
            put(out, IP + 32, received.source.low.to_be_bytes());
            (turn_link_header(frame, network, out, IP)?, sum(out, IP + 8, TCP))
        } else {
            const IP: usize = TCP - 20;
            put(out, IP, [0x45, 0]);
            put(out, IP + 2, (20 + segment_len).to_be_bytes());
            put(out, IP + 4, [0, 0, 0x40, 0, HOP_LIMIT, PROTOCOL_TCP, 0, 0]);
            put(out, IP + 12, (received.destination.low as u32).to_be_bytes());
            put(out, IP + 16, (received.source.low as u32).to_be_bytes());
            put(out, IP + 10, (!fold(sum(out, IP, TCP))).to_ne_bytes());
            (turn_link_header(frame, network, out, IP)?, sum(out, IP + 12, TCP))
        };
        let pseudo_sum =
            u64::from((u32::from(PROTOCOL_TCP) << 16 | u32::from(segment_len)).to_be());
        let sums = [fold(segment_sum), fold(address_sum + pseudo_sum)];
        Some(Written { start, len: TCP - start + usize::from(segment_len), sums })
    }
}

/// The length of the 503 with this `Retry-After`, which is below 10,000.
#[inline(always)]
pub(crate) fn response_len(seconds: u16) -> u32 {
    let digits =
        1 + u32::from(seconds >= 10) + u32::from(seconds >= 100) + u32::from(seconds >= 1000);
    HEAD_LEN as u32 + digits + 4
}

/// The digits of `seconds` and the end of the header, first byte lowest, padded with zeroes.
#[inline(always)]
fn tail(seconds: u16) -> u64 {
    let mut text = u64::from(u32::from_le_bytes(*b"\r\n\r\n"));
    let mut rest = u64::from(seconds);
    for _ in 0..4 {
        text = text << 8 | (u64::from(b'0') + rest % 10);
        rest /= 10;
        if rest == 0 {
            break;
        }
    }
    text
}

/// Copies any Ethernet header and its tags to end at `ip`, addresses swapped, and returns its start.
#[inline(always)]
fn turn_link_header(
    frame: &(impl Frame + ?Sized),
    network: Network,
    out: &mut [u8; 384],
    ip: usize,
) -> Option<usize> {
    #[inline(always)]
    fn turn<const TYPES: usize>(
        frame: &(impl Frame + ?Sized),
        out: &mut [u8; 384],
        ip: usize,
    ) -> Option<usize> {
        let start = ip - 12 - TYPES;
        put(out, start, *frame.bytes::<6>(6)?);
        put(out, start + 6, *frame.bytes::<6>(0)?);
        put(out, start + 12, *frame.bytes::<TYPES>(12)?);
        Some(start)
    }
    match network.offset {
        0 => Some(ip),
        14 => turn::<2>(frame, out, ip),
        18 => turn::<6>(frame, out, ip),
        _ => turn::<10>(frame, out, ip),
    }
}

#[inline(always)]
fn put<const N: usize>(out: &mut [u8; 384], at: usize, bytes: [u8; N]) {
    if let Some(place) = out.get_mut(at..).and_then(<[u8]>::first_chunk_mut) {
        *place = bytes;
    }
}

/// The Internet checksum's sum over whole 32-bit words, in native byte order (RFC 1071).
#[inline(always)]
fn sum(out: &[u8; 384], from: usize, to: usize) -> u64 {
    let (words, _) = out.get(from..to).unwrap_or_default().as_chunks();
    words.iter().map(|word| u64::from(u32::from_ne_bytes(*word))).sum()
}

#[inline(always)]
pub(crate) fn fold(sum: u64) -> u16 {
    let sum = (sum >> 32) + (sum & 0xffff_ffff);
    let sum = (sum >> 16) + (sum & 0xffff);
    let sum = (sum >> 16) + (sum & 0xffff);
    ((sum >> 16) + sum) as u16
}
