//! A captured packet of any link type, as an Ethernet frame.

use std::time::Duration;

use shedder_common::packet::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, Frame};

const ETHERNET: u16 = 1;

/// The length of a link type's header, and where in it the EtherType is, if it has one.
pub(super) fn link_header(link: u16) -> Option<(usize, Option<usize>)> {
    Some(match link {
        ETHERNET => (14, Some(12)),
        // Linux's cooked captures, versions 1 and 2.
        113 => (16, Some(14)),
        276 => (20, Some(0)),
        // Bare IP, of either version or of one.
        101 | 228 | 229 => (0, None),
        // BSD's loopback.
        0 | 108 => (4, None),
        _ => return None,
    })
}

/// One packet as it was captured.
pub struct Record<'a> {
    /// Zero if the file does not say.
    pub time: Duration,
    pub(super) link: u16,
    pub(super) bytes: &'a [u8],
    pub(super) wire_len: usize,
}

/// A record as an Ethernet frame, of which the capture may have kept only the start.
pub struct Captured<'a> {
    /// Padded with zeroes past `kept`, so that a header which lacks only its end can be read.
    bytes: &'a [u8],
    pub kept: usize,
    pub wire_len: usize,
}

impl Captured<'_> {
    pub fn kept_bytes(&self) -> &[u8] {
        &self.bytes[..self.kept.min(self.bytes.len())]
    }
}

impl Frame for Captured<'_> {
    fn bytes<const N: usize>(&self, offset: usize) -> Option<&[u8; N]> {
        Frame::bytes(self.bytes, offset)
    }

    fn reaches(&self, len: usize) -> bool {
        self.wire_len >= len
    }
}

impl Record<'_> {
    pub fn as_ethernet(&self) -> Option<&[u8]> {
        (self.link == ETHERNET).then_some(self.bytes)
    }

    /// Other link types get an Ethernet header, built in `scratch`. Unknown ones are of no protocol.
    pub fn frame<'a>(&'a self, scratch: &'a mut Vec<u8>) -> Captured<'a> {
        let missing = self.wire_len.saturating_sub(self.bytes.len());
        if let (Some(bytes), 0) = (self.as_ethernet(), missing) {
            return Captured { bytes, kept: bytes.len(), wire_len: bytes.len() };
        }
        let field = |at: usize| Frame::bytes::<2>(self.bytes, at).copied().unwrap_or_default();
        let by_version = |at: usize| match self.bytes.get(at).map(|byte| byte >> 4) {
            Some(4) => ETHERTYPE_IPV4.to_be_bytes(),
            Some(6) => ETHERTYPE_IPV6.to_be_bytes(),
            _ => [0; 2],
        };
        let (header_len, ethertype) = match link_header(self.link) {
            Some((len, at)) => (len, at.map_or_else(|| by_version(len), field)),
            None => (0, [0; 2]),
        };
        scratch.clear();
        scratch.extend(self.as_ethernet().and_then(<[u8]>::first_chunk).unwrap_or(&[0; 12]));
        scratch.extend(ethertype);
        scratch.extend(self.bytes.get(header_len..).unwrap_or_default());
        let kept = scratch.len();
        scratch.resize(kept + missing.min(64), 0);
        Captured { bytes: scratch, kept, wire_len: kept + missing }
    }
}
