//! Following the TLS records that a client sends, by their headers.

use bytemuck::{Pod, Zeroable};

use crate::{packet::is_after, word::Volatile};

pub(super) const HEADER: u32 = 5;
const CHANGE_CIPHER: u8 = 20;
const HANDSHAKE: u8 = 22;
const DATA: u8 = 23;
/// In TLS 1.3 a key update has this length and an alert less, and both look like data.
pub(super) const KEY_UPDATE: u16 = 22;
/// The Finished of TLS 1.2 is no longer than this, and no ClientHello is as short.
const LONGEST_FINISHED: u16 = 96;
/// With more in one segment, their ends are lost until a segment starts with one.
const RECORDS_PER_SEGMENT: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct Header {
    kind: u8,
    len: u16,
}

impl Header {
    #[inline(always)]
    pub fn parse([kind, major, minor, high, low]: [u8; 5]) -> Option<Self> {
        let is_record = kind & !3 == CHANGE_CIPHER && major == 3 && minor <= 3;
        is_record.then_some(Self { kind, len: u16::from_be_bytes([high, low]) })
    }

    #[inline(always)]
    pub fn may_be_request(self) -> bool {
        self.kind == DATA && self.len > KEY_UPDATE
    }

    /// Whether it holds a whole buffer of the usual sizes, as all but the last of a long message do.
    #[inline(always)]
    fn is_full(self) -> bool {
        // AEAD ciphers add 16 to 24 bytes.
        self.len >= 1 << 14 || self.len > 4096 && (self.len - 16) % 4096 <= 8
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Phase(u8);

impl Phase {
    pub const HELLO: Self = Self(0);
    const CHANGED_CIPHER: Self = Self(1);
    /// The client has finished TLS 1.2, whose tickets come within the handshake.
    const FINISHED_OLD: Self = Self(2);
    /// It has finished TLS 1.3.
    pub const FINISHED: Self = Self(3);
    /// It has begun its first request.
    pub const ASKING: Self = Self(4);
}

#[derive(Zeroable)]
#[repr(C)]
pub(crate) struct Records {
    /// The sequence number of the next header.
    next: Volatile<u32>,
    pub(super) phase: Volatile<Phase>,
    /// Nonzero if the last record is full.
    is_full: Volatile<u8>,
}

impl Records {
    #[inline(always)]
    pub(super) fn start(&self, seq: u32, phase: Phase) {
        self.next.set(seq);
        self.phase.set(phase);
        self.is_full.set(0);
    }

    /// Whether a message may end just before `seq`.
    #[inline(always)]
    pub(super) fn may_end_at(&self, seq: u32) -> bool {
        self.next.get() == seq && self.is_full.get() == 0
    }

    /// Reads the headers in a payload, of which `at` gives five bytes from an offset. Returns whether
    /// session tickets may follow.
    #[inline(always)]
    pub(super) fn follow(&self, seq: u32, len: u32, at: impl Fn(u32) -> Option<[u8; 5]>) -> bool {
        if is_after(seq, self.next.get()) {
            // A header has been missed. If none is here either, the next segment will try again.
            self.next.set(seq);
        }
        let mut expects_tickets = false;
        for _ in 0..RECORDS_PER_SEGMENT {
            let offset = self.next.get().wrapping_sub(seq);
            if offset >= len || offset + HEADER > len {
                break;
            }
            let Some(header) = at(offset).and_then(Header::parse) else { break };
            self.next.set(seq.wrapping_add(offset + HEADER + u32::from(header.len)));
            self.is_full.set(header.is_full().into());
            let phase = match (header.kind, self.phase.get()) {
                (CHANGE_CIPHER, _) => Phase::CHANGED_CIPHER,
                (HANDSHAKE, Phase::CHANGED_CIPHER) if header.len <= LONGEST_FINISHED => {
                    Phase::FINISHED_OLD
                }
                (HANDSHAKE, _) => Phase::HELLO,
                (DATA, Phase::HELLO | Phase::CHANGED_CIPHER) => Phase::FINISHED,
                _ => Phase::ASKING,
            };
            expects_tickets |= phase == Phase::FINISHED;
            self.phase.set(phase);
        }
        expects_tickets
    }
}
