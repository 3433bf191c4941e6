//! The header of the PROXY protocol, with which a balancer opens a connection.

use super::{
    field::{Field, text},
    stream::{Stream, Want},
};

const SIGNATURE_2: [Field; 2] = [text!(b"\r\n\r\n\0\r\nQ"), text!(b"UIT\n")];

#[inline(always)]
fn is_version_1(start: Field) -> bool {
    start == text!(b"PROXY TC") || start == text!(b"PROXY UN")
}

#[inline(always)]
pub(crate) fn starts_with(start: [u8; 8]) -> bool {
    let start = Field(u64::from_le_bytes(start));
    is_version_1(start) || start == SIGNATURE_2[0]
}

/// Returns whether there was one. The opening then follows it.
#[inline(always)]
pub(super) fn skip(stream: &Stream, [first, second]: [Field; 2], left: u32) -> bool {
    if is_version_1(first) {
        stream.expect(Stream::OPENING, Want::bytes(8).on_next_line());
    } else if first == SIGNATURE_2[0] && second.first(4) == SIGNATURE_2[1] && left >= 16 {
        stream.skip(16 + second.big_endian(6, 2));
    } else {
        return false;
    }
    true
}
