//! What little is read of a payload. None of its bytes leave the kernel.

use bytemuck::{Pod, Zeroable};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordKind {
    ChangeCipher,
    Alert,
    Handshake,
    /// In TLS 1.3, also all that is encrypted of the handshake, and alerts.
    Data,
}

/// The header of a TLS record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub kind: RecordKind,
    /// At most 16,383, which also stands for more.
    pub len: u16,
}

/// PostgreSQL ends each answer with ReadyForQuery. If this is one, whether a transaction is open.
#[inline(always)]
pub(crate) fn is_in_transaction(ending: [u8; 6]) -> Option<bool> {
    let [b'Z', 0, 0, 0, 5, status] = ending else { return None };
    Some(status != b'I')
}

/// The first four TLS records that a segment starts with, each as two bits of kind above its length;
/// or one of the constants, whose length is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Content(pub u64);

impl Content {
    pub const UNKNOWN: Self = Self(0);
    /// The preface of HTTP/2 in the clear, or the headers of one of its requests.
    pub const HTTP2: Self = Self(1 << 14);
    /// PostgreSQL's Terminate, which gets no answer.
    pub const GOODBYE: Self = Self(2 << 14);
    /// HTTP's `100 Continue`, which is no answer.
    pub const CONTINUE: Self = Self(3 << 14);
    /// The start of an HTTP/1 request with one of the commonest methods.
    pub const HTTP1: Self = Self(1 << 30);

    const RECORDS: u32 = 4;
    const HEADER: u32 = 5;
    const MAX_LEN: u32 = (1 << 14) - 1;

    /// Reads a payload of `len` bytes, of which `at` gives five from an offset.
    #[inline(always)]
    pub fn read(len: u32, at: impl Fn(u32) -> Option<[u8; 5]>) -> Self {
        let (mut records, mut offset) = (0, 0);
        for index in 0..Self::RECORDS {
            if offset + Self::HEADER > len {
                break;
            }
            let Some(start @ [kind, major, minor, high, low]) = at(offset) else { break };
            let size = u32::from(u16::from_be_bytes([high, low]));
            if kind & !3 != 20 || major != 3 || minor > 3 || size == 0 {
                return if index == 0 { Self::in_the_clear(start, len, at) } else { Self(records) };
            }
            records |=
                u64::from(u32::from(kind & 3) << 14 | size.min(Self::MAX_LEN)) << (16 * index);
            offset += Self::HEADER + size;
        }
        Self(records)
    }

    #[inline(always)]
    fn in_the_clear(start: [u8; 5], len: u32, at: impl Fn(u32) -> Option<[u8; 5]>) -> Self {
        const HEADERS: u8 = 1;
        const END_HEADERS: u8 = 4;
        const OTHER_FLAGS: u8 = 0x29;
        match start {
            [b'P', b'R', b'I', b' ', b'*'] => Self::HTTP2,
            [b'X', 0, 0, 0, 4] if len == 5 => Self::GOODBYE,
            [b'H', b'T', b'T', b'P', b'/']
                if matches!(at(8), Some([b' ', b'1', b'0', b'0', _])) =>
            {
                Self::CONTINUE
            }
            [b'G', b'E', b'T', b' ', b'/']
            | [b'P', b'U', b'T', b' ', b'/']
            | [b'P', b'O', b'S', b'T', b' ']
            | [b'H', b'E', b'A', b'D', b' '] => match at(len.wrapping_sub(Self::HEADER)) {
                Some([_, b'\r', b'\n', b'\r', b'\n']) => Self::HTTP1,
                // A line of an access log may begin alike.
                Some([.., b'\n']) | None => Self::UNKNOWN,
                Some(_) => Self::HTTP1,
            },
            // The frame fits, and its stream is odd, as a client's are.
            [0, high, low, HEADERS, flags]
                if flags & !OTHER_FLAGS == END_HEADERS
                    && u32::from(u16::from_be_bytes([high, low])) + 9 <= len
                    && at(4).is_some_and(|[_, first, .., last]| first < 0x80 && last & 1 == 1) =>
            {
                Self::HTTP2
            }
            _ => Self::UNKNOWN,
        }
    }

    pub fn records(self) -> impl Iterator<Item = Record> {
        use RecordKind::{Alert, ChangeCipher, Data, Handshake};
        let record = move |index| {
            let bits = (self.0 >> (16 * index)) as u16;
            let kind = [ChangeCipher, Alert, Handshake, Data][usize::from(bits >> 14)];
            Record { kind, len: bits & Self::MAX_LEN as u16 }
        };
        (0..Self::RECORDS).map(record).take_while(|record| record.len != 0)
    }

    /// Whether these records are all of a payload of `len` bytes.
    #[inline(always)]
    pub fn is_whole(self, len: u32) -> bool {
        let size = |index: u32| {
            let size = (self.0 >> (16 * index)) as u32 & Self::MAX_LEN;
            // The header counts unless the size is zero.
            size + Self::HEADER * ((size + Self::MAX_LEN) >> 14)
        };
        size(0) + size(1) + size(2) + size(3) == len
    }
}
