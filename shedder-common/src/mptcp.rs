//! Multipath TCP: its option, and which listeners speak it.
//!
//! A SYN with MP_JOIN adds a path to an open connection, and an MPTCP listener resets it unless its
//! token is right. Any other listener ignores the option and accepts a new connection. So a join
//! counts as one only where the server's own SYN-ACKs have shown that it speaks MPTCP.

use bytemuck::Zeroable;

use crate::{
    flow::Keys,
    packet::{Address, Frame, Tuple},
    word::Word,
};

/// Slots for addresses and ports that speak MPTCP.
pub const LISTENER_SLOTS: usize = 1 << 10;

/// A segment's MPTCP option: its subtype above its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mptcp(pub u32);

impl Mptcp {
    pub const ABSENT: Self = Self(0);
    pub const JOIN_SYN: Self = Self(1 << 8 | 12);
    pub const JOIN_SYN_ACK: Self = Self(1 << 8 | 16);
    /// A mapping that ends its sender's data. The TCP segment's own FIN may come much later.
    pub const DATA_FIN: Self = Self(2 << 8);
    /// There is one, and there may be another.
    const AMBIGUOUS: Self = Self(u32::MAX);

    /// Walks the options of the TCP header at `transport` as Linux does.
    #[inline(always)]
    pub fn read(frame: &(impl Frame + ?Sized), transport: usize) -> Self {
        const END: u8 = 0;
        const PADDING: u8 = 1;
        const MPTCP: u8 = 30;
        const MAPPING: u8 = 2;
        const LAST: u8 = 0x10;
        const MAX_OPTIONS: usize = 12;
        let Some(tcp) = frame.bytes::<20>(transport) else { return Self::ABSENT };
        let (end, mut at, mut found) = (usize::from(tcp[12] >> 4) * 4, 20, Self::ABSENT);
        for _ in 0..MAX_OPTIONS {
            if at + 3 > end {
                return found;
            }
            let Some(&[kind, len, subtype]) = frame.bytes(transport + at) else { break };
            let len = if kind == PADDING { 1 } else { usize::from(len) };
            if kind == END || kind != PADDING && len < 2 || at + len > end {
                return found;
            }
            if kind == MPTCP {
                if found != Self::ABSENT {
                    break;
                }
                let is_last = subtype >> 4 == MAPPING
                    && frame
                        .bytes(transport + at)
                        .is_some_and(|&[_, _, _, flags]| flags & LAST != 0);
                let option = Self(u32::from(subtype >> 4) << 8 | len as u32);
                found = if is_last { Self::DATA_FIN } else { option };
            }
            at = crate::opaque(at + len) & 0x3f;
        }
        if found == Self::ABSENT { found } else { Self::AMBIGUOUS }
    }
}

/// A slot in the table of listeners that speak MPTCP.
#[derive(Debug, Default, Zeroable)]
#[repr(C)]
pub struct ListenerSlot {
    owner: Word,
    /// The hash of the last SYN that passed as a join.
    last_join: Word,
}

/// The address and port that a client's packet is for.
pub(crate) struct Listener<'m> {
    slot: &'m ListenerSlot,
    hash: u64,
    /// The hash of the packet's whole tuple.
    connection: u64,
}

impl<'m> Listener<'m> {
    #[inline(always)]
    pub(crate) fn of(
        tuple: &Tuple,
        keys: &Keys,
        slot: impl FnOnce(u32) -> Option<&'m ListenerSlot>,
    ) -> Option<Self> {
        let server = Tuple { source: Address::v4(0), ports: tuple.ports & 0xffff, ..*tuple };
        let hash = keys.hash(&server, 0);
        let slot = slot(hash.slot::<LISTENER_SLOTS>())?;
        Some(Self { slot, hash: hash.0, connection: keys.hash(tuple, 0).0 })
    }

    #[inline(always)]
    pub(crate) fn speaks_mptcp(&self) -> bool {
        self.slot.owner.get() == self.hash
    }

    #[inline(always)]
    pub(crate) fn note_join(&self) {
        self.slot.last_join.set(self.connection);
    }

    /// Learns from the option in a SYN-ACK. One that answers a join without it is from a plain
    /// listener that has taken the port over.
    #[inline(always)]
    pub(crate) fn note_syn_ack(&self, option: Mptcp) {
        if option != Mptcp::ABSENT {
            self.slot.owner.set(self.hash);
        } else if self.slot.last_join.get() == self.connection {
            self.slot.owner.set(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const JOIN: [u8; 12] = [30, 12, 0x10, 0, 1, 2, 3, 4, 5, 6, 7, 8];
    const CAPABLE: [u8; 4] = [30, 4, 0x01, 1];

    fn read(options: &[&[u8]]) -> Mptcp {
        let mut header = [&[0; 20][..], &options.concat()].concat();
        header.resize(header.len().next_multiple_of(4), 0);
        header[12] = (header.len() as u8 / 4) << 4;
        Mptcp::read(&header[..], 0)
    }

    #[test]
    fn only_a_join_that_linux_would_take_for_one_is_a_join() {
        assert_eq!(read(&[&[2, 4, 5, 180, 1, 3, 3, 7], &JOIN]), Mptcp::JOIN_SYN);
        assert_eq!(read(&[&JOIN, &[1, 1, 4, 2]]), Mptcp::JOIN_SYN);
        let others: [&[&[u8]]; 7] = [
            &[&JOIN, &CAPABLE],
            &[&CAPABLE, &JOIN],
            &[&JOIN, &[1; 20], &CAPABLE],
            &[&[0], &JOIN],
            &[&[8, 1], &JOIN],
            &[&[254, 14], &JOIN],
            &[&JOIN[..8]],
        ];
        for options in others {
            assert_ne!(read(options), Mptcp::JOIN_SYN, "{options:?}");
        }
    }
}
