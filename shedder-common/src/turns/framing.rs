//! Finding the ends of the HTTP/1 messages in one direction. Bodies are skipped unread.

use bytemuck::{Pod, Zeroable};

use crate::word::Volatile;

/// The most bytes that one step reads.
pub const BLOCK: usize = 64;

/// Words, since clearing an array of bytes would take a call.
#[derive(Default)]
#[repr(C)]
pub struct Block(pub [u64; BLOCK / 8]);

const LENGTH: &[u8] = b"content-length:";
const ENCODING: &[u8] = b"transfer-encoding:";

// The states of an automaton over lines. A header's name has one for each of its letters.
const BETWEEN_MESSAGES: u8 = 0;
const IN_LINE: u8 = 1;
const LINE_START: u8 = 2;
const IN_LENGTH: u8 = 3;
const BEFORE_DIGITS: u8 = IN_LENGTH + LENGTH.len() as u8 - 1;
const DIGIT: u8 = BEFORE_DIGITS + 1;
const IN_ENCODING: u8 = DIGIT + 1;
const LAST_LETTER: u8 = IN_ENCODING + ENCODING.len() as u8 - 2;
const ENCODED: u8 = LAST_LETTER + 1;
const CHUNK_START: u8 = ENCODED + 1;
const CHUNK_DIGIT: u8 = CHUNK_START + 1;
const CHUNK_REST: u8 = CHUNK_DIGIT + 1;
const HEAD_END: u8 = CHUNK_REST + 1;
const CHUNK_LINE_END: u8 = HEAD_END + 1;
const LOST: u8 = CHUNK_LINE_END + 1;
const STATES: usize = 64;

const fn after(state: u8, byte: u8) -> u8 {
    let letter = byte.to_ascii_lowercase();
    match (state, byte) {
        (CHUNK_START | CHUNK_DIGIT, _) if byte.is_ascii_hexdigit() => CHUNK_DIGIT,
        (CHUNK_START, _) | (HEAD_END.., _) => LOST,
        (CHUNK_DIGIT | CHUNK_REST, b'\n') => CHUNK_LINE_END,
        (CHUNK_DIGIT | CHUNK_REST, _) => CHUNK_REST,
        (LINE_START, b'\n') => HEAD_END,
        (_, b'\n') | (LINE_START, b'\r') => LINE_START,
        (LINE_START, _) if letter == LENGTH[0] => IN_LENGTH,
        (LINE_START, _) if letter == ENCODING[0] => IN_ENCODING,
        (BEFORE_DIGITS, b' ' | b'\t') => BEFORE_DIGITS,
        (BEFORE_DIGITS | DIGIT, b'0'..=b'9') => DIGIT,
        (IN_LENGTH..BEFORE_DIGITS, _) if letter == LENGTH[(state - IN_LENGTH) as usize + 1] => {
            state + 1
        }
        (IN_ENCODING..=LAST_LETTER, _)
            if letter == ENCODING[(state - IN_ENCODING) as usize + 1] =>
        {
            state + 1
        }
        _ => IN_LINE,
    }
}

/// For a state and a byte: the next state, and a factor and a term for the number being read. A table,
/// so that the verifier walks one path for each byte.
static STEPS: [[[u8; 4]; 256]; STATES] = {
    let (mut steps, mut index) = ([[[0; 4]; 256]; STATES], 0);
    while index < 256 * STATES {
        let (state, byte) = (index / 256, index as u8);
        let (next, digit) = (after(state as u8, byte), (byte & 0xf) + 9 * (byte >> 6));
        steps[state][byte as usize] = match next {
            DIGIT => [next, 10, digit, 0],
            CHUNK_DIGIT => [next, 16, digit, 0],
            _ => [next, 1, 0, 0],
        };
        index += 1;
    }
    steps
};

/// Far enough ahead that nothing reaches it, and near enough to compare as ahead.
const LONGEST_BODY: u32 = 1 << 30;

/// What the head so far says of the message.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Traits(u8);

impl Traits {
    const HAS_LENGTH: u8 = 1;
    const CHUNKED: u8 = 2;
    pub const REQUEST: Self = Self(0);
    /// With neither of the above, its body lasts until the connection closes.
    pub const RESPONSE: Self = Self(4);
    pub const BODILESS: Self = Self(8);
    /// A 1xx, which has no body and answers nothing.
    pub const INTERIM: Self = Self(8 | 16);

    #[inline(always)]
    const fn has(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

#[derive(Zeroable)]
#[repr(C)]
pub(crate) struct Framer {
    /// The sequence number of the next byte to read.
    pub(super) next: Volatile<u32>,
    number: Volatile<u32>,
    state: Volatile<u8>,
    traits: Volatile<Traits>,
    /// The messages whose end is known.
    pub(super) ended: Volatile<u8>,
    /// Nonzero if the last request is a HEAD.
    pub(super) is_head: Volatile<u8>,
}

impl Framer {
    #[inline(always)]
    pub(super) fn start(&self, seq: u32, is_known: bool) {
        self.next.set(seq);
        self.state.set(if is_known { BETWEEN_MESSAGES } else { LOST });
        self.ended.set(0);
        self.is_head.set(0);
    }

    #[inline(always)]
    pub(super) fn lose(&self) {
        self.state.set(LOST);
    }

    #[inline(always)]
    pub(super) fn is_lost(&self) -> bool {
        self.state.get() == LOST
    }

    #[inline(always)]
    pub(super) fn is_between_messages(&self) -> bool {
        self.state.get() == BETWEEN_MESSAGES
    }

    #[inline(always)]
    pub(super) fn begin_message(&self, traits: Traits) {
        self.state.set(IN_LINE);
        self.traits.set(traits);
        self.number.set(0);
    }

    /// Reads on in the first `len` bytes of `block`, as far as the end of a head or of a chunk's size.
    #[inline(always)]
    pub(super) fn read(&self, block: &Block, len: usize) {
        let bytes: &[u8; BLOCK] = bytemuck::cast_ref(&block.0);
        let (mut state, mut number) = (usize::from(self.state.get()), u64::from(self.number.get()));
        let (mut visited, mut greatest, mut read) = (0_u64, 0, 0);
        while read < BLOCK && read < len && state < HEAD_END.into() {
            let [next, factor, term, _] =
                &STEPS[crate::opaque(state) % STATES][bytes[read] as usize];
            state = usize::from(*next);
            number = number.wrapping_mul(u64::from(*factor)).wrapping_add(u64::from(*term));
            visited |= 1 << (state % STATES);
            greatest |= number;
            read += 1;
        }
        let has = |state: u8, bit: u8| (visited >> state) as u8 % 2 * bit;
        let found = has(DIGIT, Traits::HAS_LENGTH) | has(ENCODED, Traits::CHUNKED);
        self.traits.set(Traits(self.traits.get().0 | found));
        self.next.set(self.next.get().wrapping_add(read as u32));
        self.number.set(number as u32);
        self.state.set(if greatest < LONGEST_BODY.into() { state as u8 } else { LOST });
        self.skip_body();
    }

    #[inline(always)]
    fn skip_body(&self) {
        let (traits, number) = (self.traits.get(), self.number.get());
        let (skipped, state) = match self.state.get() {
            // Trailers follow the last chunk, and are read like the head of a message with no body.
            CHUNK_LINE_END if number == 0 => {
                self.traits.set(Traits::BODILESS);
                (0, LINE_START)
            }
            CHUNK_LINE_END => (number + 2, CHUNK_START),
            HEAD_END if traits.has(Traits::BODILESS) => (0, BETWEEN_MESSAGES),
            HEAD_END if traits.0 & Traits::CHUNKED != 0 => (0, CHUNK_START),
            HEAD_END if traits == Traits::RESPONSE => (LONGEST_BODY, BETWEEN_MESSAGES),
            HEAD_END => (number, BETWEEN_MESSAGES),
            _ => return,
        };
        self.next.set(self.next.get().wrapping_add(skipped));
        self.number.set(0);
        if state == BETWEEN_MESSAGES && !traits.has(Traits::INTERIM) {
            self.ended.set(self.ended.get().wrapping_add(1));
        }
        self.state.set(state);
    }
}
