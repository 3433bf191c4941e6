//! A few bytes of a payload, held as words, since clearing or comparing an array would take a call.

/// The most bytes that one step looks at.
pub const BLOCK: usize = 32;

const ONES: u64 = u64::from_ne_bytes([1; 8]);

/// The next bytes of a payload, padded with zeroes.
#[repr(C)]
pub struct Block(pub [u64; BLOCK / 8]);

impl Block {
    #[inline(always)]
    pub(super) fn empty() -> Self {
        // A zero that the compiler knew would have it clear one byte at a time.
        Self([crate::opaque(0) as u64; BLOCK / 8])
    }

    #[inline(always)]
    pub(super) fn field(&self, index: usize) -> Field {
        Field(u64::from_le(self.0[index]))
    }

    /// The offset after the first line feed.
    #[inline(always)]
    pub(super) fn line_end(&self) -> Option<u32> {
        for index in 0..BLOCK / 8 {
            if self.field(index).line_feeds() != 0 {
                return Some(8 * index as u32 + self.field(index).before_line_feed() + 1);
            }
        }
        None
    }
}

/// Up to eight bytes, the first in the lowest, padded with zeroes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Field(pub u64);

impl Field {
    pub const fn of(text: &[u8]) -> Self {
        let (mut word, mut index) = (0, text.len());
        while index > 0 {
            index -= 1;
            word = word << 8 | text[index] as u64;
        }
        Self(word)
    }

    #[inline(always)]
    pub const fn byte(self, index: u32) -> u8 {
        (self.0 >> (8 * index)) as u8
    }

    /// The first `len` bytes, from none to eight.
    #[inline(always)]
    pub const fn first(self, len: u32) -> Self {
        Self(self.0 & !(u64::MAX << (4 * len) << (4 * len)))
    }

    #[inline(always)]
    pub const fn after(self, len: u32) -> Self {
        Self(self.0 >> (8 * len))
    }

    #[inline(always)]
    pub const fn big_endian(self, at: u32, len: u32) -> u32 {
        (self.after(at).0.swap_bytes() >> (64 - 8 * len)) as u32
    }

    #[inline(always)]
    pub const fn little_endian(self, at: u32, len: u32) -> u32 {
        self.after(at).first(len).0 as u32
    }

    /// For comparing with text in lower case. It leaves digits, spaces, `-`, `/` and `:` as they are.
    #[inline(always)]
    pub const fn lowered(self, len: u32) -> Self {
        Self(self.0 | (ONES * 0x20)).first(len)
    }

    /// Its lowest set bit is the highest of the first line feed.
    #[inline(always)]
    const fn line_feeds(self) -> u64 {
        let zeroed = self.0 ^ (ONES * b'\n' as u64);
        zeroed.wrapping_sub(ONES) & !zeroed & (ONES << 7)
    }

    /// Eight if there is none.
    #[inline(always)]
    pub const fn before_line_feed(self) -> u32 {
        let below = self.line_feeds().wrapping_sub(1) & !self.line_feeds();
        ((below >> 7 & ONES).wrapping_mul(ONES) >> 56) as u32
    }
}

/// A constant [`Field`].
macro_rules! text {
    ($bytes:expr) => {
        const { $crate::protocol::field::Field::of($bytes) }
    };
}
pub(super) use text;
