//! What a QUIC packet shows before it is decrypted.

use crate::packet::{Frame, Headers, Packet, be32, be64};

/// Whether the datagram starts with a QUIC v1 or v2 Initial packet.
#[inline(always)]
pub(crate) fn is_initial(
    frame: &(impl Frame + ?Sized),
    headers: &Headers,
    packet: &Packet,
) -> bool {
    const V1: u32 = 1;
    const V2: u32 = 0x6b33_43cf;
    // The mask keeps the long-header bit and the type; the fixed bit may be greased (RFC 9287).
    packet
        .payload::<5>(frame, headers)
        .is_some_and(|quic| matches!((be32(quic, 1), quic[0] & 0xb0), (V1, 0x80) | (V2, 0x90)))
}

/// A digest of an Initial's source connection ID, which unlike the destination's stays the same
/// throughout the handshake. `None` for a datagram far too short to be a client's Initial.
#[inline(always)]
pub(crate) fn source_id(frame: &(impl Frame + ?Sized), headers: &Headers) -> Option<u32> {
    /// Past the UDP header, the first byte and the version.
    const IDS: usize = 8 + 5;
    let [destination_len] = *frame.bytes(headers.transport + IDS)?;
    // A length, and up to 20 bytes.
    let id = frame.bytes::<24>(headers.transport + IDS + 1 + usize::from(destination_len))?;
    let mut bits = 8 * (1 + i64::from(id[0]));
    let mut digest = 0_u64;
    for at in [0, 8, 16] {
        // All ones past the ID's end, and none before; without a branch for the verifier to walk.
        let (is_past, is_within) = (((bits - 1) >> 63) as u64, ((63 - bits) >> 63) as u64);
        let mask = (!(u64::MAX >> (bits & 63)) | is_within) & !is_past;
        digest = (digest.rotate_left(29) ^ be64(id, at) & mask).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        bits -= 64;
    }
    Some((digest >> 32) as u32 ^ digest as u32)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::packet::Network;

    fn digest(destination: &[u8], source: &[u8], filler: u8) -> Option<u32> {
        let network = Network { offset: 0, v6: false };
        let ids = [destination, source].map(|id| [&[id.len() as u8], id].concat()).concat();
        let frame = [&[0; 13][..], &ids, &[filler; 30]].concat();
        source_id(&frame[..], &Headers { network, transport: 0, tcp: false, source_tail: 0 })
    }

    #[test]
    fn every_byte_of_the_source_id_counts_and_nothing_else() {
        for len in 0..=20 {
            let id = vec![7; len];
            assert_eq!(digest(&[1; 8], &id, 0), digest(&[2; 20], &id, 0xff));
            assert_ne!(digest(&[], &id, 7), digest(&[], &vec![7; len + 1], 7));
            for at in 0..len {
                let mut other = id.clone();
                other[at] ^= 0x80;
                assert_ne!(digest(&[], &id, 0), digest(&[], &other, 0));
            }
        }
    }
}
