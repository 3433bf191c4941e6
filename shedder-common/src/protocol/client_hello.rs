//! Whether a TLS client offers HTTP/1.1, by the names in its hello's ALPN extension.
//!
//! `length` has the sequence number at which the record ends, and `count` that of the list being read.

use super::{
    field::{Field, text},
    stream::{Stream, Want},
};

/// In the client's flags.
pub(super) const OFFERS_HTTP1: u8 = 2;

// States, by the field that is wanted.
const SESSION_LEN: u8 = 1;
const CIPHERS_LEN: u8 = 2;
const COMPRESSIONS_LEN: u8 = 3;
const EXTENSION: u8 = 4;
const NAME_LEN: u8 = 5;
const NAME: u8 = 6;

/// The message's header, the version and the random bytes.
const FIXED_START: u32 = 38;
const ALPN: u32 = 16;

/// After the header of a record of this length.
#[inline(always)]
pub(super) fn begin(stream: &Stream, len: u32) {
    let end = stream.next.get().wrapping_add(len);
    stream.length.set(end);
    stream.count.set(end);
    go_on(stream, FIXED_START, SESSION_LEN, 1);
}

#[inline(always)]
pub(super) fn read(stream: &Stream, field: Field) {
    let byte = u32::from(field.byte(0));
    let (skipped, state, wanted) = match stream.state.get() {
        SESSION_LEN => (byte, CIPHERS_LEN, 2),
        CIPHERS_LEN => (field.big_endian(0, 2), COMPRESSIONS_LEN, 1),
        COMPRESSIONS_LEN => (byte + 2, EXTENSION, 4),
        EXTENSION if field.big_endian(0, 2) == ALPN => {
            let len = field.big_endian(2, 2).min(left(stream));
            stream.count.set(stream.next.get().wrapping_add(len));
            (2, NAME_LEN, 1)
        }
        EXTENSION => (field.big_endian(2, 2), EXTENSION, 4),
        NAME_LEN if byte == 8 => (0, NAME, 8),
        NAME_LEN => (byte, NAME_LEN, 1),
        _ => {
            stream.raise(u8::from(field == text!(b"http/1.1")) * OFFERS_HTTP1);
            (0, NAME_LEN, 1)
        }
    };
    go_on(stream, skipped, state, wanted);
}

#[inline(always)]
fn left(stream: &Stream) -> u32 {
    stream.count.get().wrapping_sub(stream.next.get())
}

/// To a later field, or to the next record if the list ends before that.
#[inline(always)]
fn go_on(stream: &Stream, skipped: u32, state: u8, wanted: u8) {
    if skipped + u32::from(wanted) <= left(stream) {
        stream.skip(skipped);
        stream.expect(state, Want::bytes(wanted));
    } else {
        stream.count.set(0);
        stream.finish(stream.length.get().wrapping_sub(stream.next.get()));
    }
}
