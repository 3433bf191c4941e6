//! A protocol that cannot be read: what a client sends asks, and what the server sends answers.

use super::{dialog::Protocol, field::Field, marks::Marks, reader::Reader};

/// A flag that HTTP/1 has left clear.
const HAS_SPOKEN: u8 = 1 << 7;

/// A WebSocket's close, ping or pong.
#[inline(always)]
pub(super) fn is_control_frame(start: Field) -> bool {
    matches!(start.byte(0), 0x88..=0x8a)
}

/// The field is a segment's first byte.
#[inline(always)]
pub(super) fn read(reader: Reader, field: Field) -> Marks {
    reader.stream.finish(reader.left - 1);
    let is_upgraded = reader.dialog.protocol.get() == Protocol::UPGRADED;
    let is_first = !reader.stream.has(HAS_SPOKEN);
    reader.stream.raise(HAS_SPOKEN);
    if is_upgraded && is_first && reader.is_client() && field.byte(0) == b'P' {
        // The preface of HTTP/2, which is recognised at its next request.
        Marks::LOST
    } else if is_upgraded && is_control_frame(field) {
        Marks::NONE
    } else if reader.is_client() {
        Marks::GUESSED | Marks::ASKED
    } else {
        Marks::GUESSED | Marks::ANSWERING | Marks::COMPLETED
    }
}
