//! Headers as one number, which is all that a global function can take.

use shedder_common::packet::{Headers, Network};

#[inline(always)]
pub fn pack(&Headers { network, transport, tcp, source_tail }: &Headers) -> u64 {
    let flags = u64::from(network.v6) << 1 | u64::from(tcp);
    u64::from(source_tail) << 32 | (transport as u64) << 16 | (network.offset as u64) << 8 | flags
}

#[inline(always)]
pub fn unpack(bits: u64) -> Headers {
    let network = Network { offset: (bits >> 8) as usize & 0x1f, v6: bits & 2 != 0 };
    let transport = (bits >> 16) as usize & 0x7fff;
    Headers { network, transport, tcp: bits & 1 != 0, source_tail: (bits >> 32) as u32 }
}
