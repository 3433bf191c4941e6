//! A reader's place in one direction of a connection.

use bytemuck::{Pod, Zeroable};

use super::field::Field;
use crate::word::Volatile;

/// Who sent a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Server,
}

/// The field that a reader needs next.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Want(u8);

impl Want {
    /// Only to hear when what was skipped has passed.
    pub const NOTHING: Self = Self(0);
    const WITHIN_LINE: u8 = 0x10;
    const ON_NEXT_LINE: u8 = 0x20;

    pub const fn bytes(len: u8) -> Self {
        Self(len)
    }

    /// So many bytes, or those before the next line feed.
    pub const fn text(len: u8) -> Self {
        Self(len | Self::WITHIN_LINE)
    }

    pub const fn on_next_line(self) -> Self {
        Self(self.0 | Self::ON_NEXT_LINE)
    }

    #[inline(always)]
    pub const fn skips_line(self) -> bool {
        self.0 & Self::ON_NEXT_LINE != 0
    }
}

/// Only its own direction's CPU changes it, except to start over.
#[derive(Zeroable)]
#[repr(C)]
pub(crate) struct Stream {
    /// What earlier segments had of the wanted field.
    gathered: Volatile<u64>,
    /// The sequence number after the last that has been seen, and of the next byte to read.
    pub end: Volatile<u32>,
    pub next: Volatile<u32>,
    /// These three are the reader's own.
    pub length: Volatile<u32>,
    pub count: Volatile<u32>,
    pub flags: Volatile<u8>,
    /// One of the reader's own, or of the constants.
    pub state: Volatile<u8>,
    pub want: Volatile<Want>,
    gathered_len: Volatile<u8>,
}

impl Stream {
    pub const BETWEEN_MESSAGES: u8 = 0;
    /// At the first bytes, which name the protocol.
    pub const OPENING: u8 = 0xff;
    /// At a turn from which a connection may be understood again.
    pub const RESUMING: u8 = 0xfe;
    /// Numbers stop growing here. It is near enough to compare as ahead.
    pub const TOO_LONG: u32 = 1 << 30;

    #[inline(always)]
    pub fn restart(&self, seq: u32, state: u8) {
        self.gathered.set(0);
        self.gathered_len.set(0);
        self.next.set(seq);
        self.length.set(0);
        self.count.set(0);
        self.flags.set(0);
        self.expect(state, Want::bytes(8));
    }

    #[inline(always)]
    pub fn expect(&self, state: u8, want: Want) {
        self.state.set(state);
        self.want.set(want);
    }

    #[inline(always)]
    pub fn skip(&self, len: u32) {
        self.next.set(self.next.get().wrapping_add(len));
    }

    /// The next message begins after `len` more bytes.
    #[inline(always)]
    pub fn finish(&self, len: u32) {
        self.skip(len);
        self.state.set(Self::BETWEEN_MESSAGES);
    }

    #[inline(always)]
    pub fn has(&self, flag: u8) -> bool {
        self.flags.get() & flag != 0
    }

    #[inline(always)]
    pub fn raise(&self, flag: u8) {
        self.flags.set(self.flags.get() | flag);
    }

    /// Whether all that has been seen is whole messages.
    #[inline(always)]
    pub fn is_between_messages(&self) -> bool {
        self.state.get() == Self::BETWEEN_MESSAGES
            && self.gathered_len.get() == 0
            && self.next.get() == self.end.get()
    }

    #[inline(always)]
    pub fn end_line(&self) {
        self.want.set(Want(self.want.get().0 & !Want::ON_NEXT_LINE));
    }

    /// Takes from `next`, of which a segment has `left` bytes. Returns the field once it is whole.
    #[inline(always)]
    pub fn gather(&self, want: Want, next: Field, left: u32) -> Option<Field> {
        let had = u32::from(self.gathered_len.get() & 7);
        let mut needed = u32::from(want.0 & 0xf).saturating_sub(had);
        if want.0 & Want::WITHIN_LINE != 0 {
            needed = needed.min(next.before_line_feed());
        }
        let taken = needed.min(left).min(8);
        let field = self.gathered.get() | next.first(taken).0 << (8 * had);
        let is_whole = taken == needed;
        self.skip(taken);
        self.gathered.set(if is_whole { 0 } else { field });
        self.gathered_len.set(if is_whole { 0 } else { (had + taken) as u8 });
        is_whole.then_some(Field(field))
    }

    /// Appends the field's digits to `length`, ignoring blanks. Returns whether more may follow.
    #[inline(always)]
    pub fn read_number(&self, field: Field, radix: u32) -> bool {
        for index in 0..8 {
            let digit = match field.byte(index) {
                b' ' | b'\t' => continue,
                byte @ b'0'..=b'9' => byte - b'0',
                byte if radix == 16 && byte.is_ascii_hexdigit() => (byte & 0xf) + 9,
                _ => return false,
            };
            // Kept in the map, so that the verifier does not follow every sequence of digits.
            let number = u64::from(self.length.get()) * u64::from(radix) + u64::from(digit);
            self.length.set(number.min(Self::TOO_LONG.into()) as u32);
        }
        true
    }
}
