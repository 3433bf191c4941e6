//! Reading and replacing the DSCP in an IP header.

use crate::{Dscp, Tier, packet::be16, reply::fold};

/// The start of an IP header, as far as the IPv4 checksum.
pub type IpStart = [u8; 12];

#[inline(always)]
fn read(header: &IpStart, v6: bool) -> Dscp {
    Dscp::from_traffic_class(if v6 { (be16(header, 0) >> 4) as u8 } else { header[1] })
}

/// Replaces the DSCP, keeping the ECN bits and, for IPv4, a right checksum (RFC 1624).
#[inline(always)]
pub fn write(header: &mut IpStart, v6: bool, dscp: Dscp) {
    let old = be16(header, 0);
    let shift = if v6 { 6 } else { 2 };
    let new = old & !(0x3f << shift) | u16::from(dscp.value()) << shift;
    [header[0], header[1]] = new.to_be_bytes();
    if !v6 {
        let sum = u64::from(!be16(header, 10)) + u64::from(!old) + u64::from(new);
        [header[10], header[11]] = (!fold(sum)).to_be_bytes();
    }
}

/// Gives the packet the mark of `ceiling` unless it has one of that tier or lower.
/// Returns whether the header changed.
#[inline(always)]
pub fn cap(header: &mut IpStart, v6: bool, ceiling: Tier) -> bool {
    let within = read(header, v6).default_tier().is_some_and(|tier| tier >= ceiling);
    if !within {
        write(header, v6, ceiling.dscp());
    }
    !within
}
