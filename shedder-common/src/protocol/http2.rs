//! HTTP/2 without TLS (RFC 9113), by frame headers alone. Each stream is a request.

use super::{
    field::{Field, text},
    marks::Marks,
    reader::Reader,
    stream::{Stream, Want},
};

pub(super) const PREFACE_LEN: u32 = 24;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const WINDOW_UPDATE: u8 = 8;
/// The last that is registered, PRIORITY_UPDATE. Another is taken for a sign of being lost.
const LAST_TYPE: u8 = 0x10;

const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

/// After a frame's length, type and flags, which wait in `length` and `flags`.
const STREAM_ID: u8 = 1;

#[inline(always)]
pub(super) fn is_preface([first, second]: [Field; 2]) -> bool {
    first == text!(b"PRI * HT") && second == text!(b"TP/2.0\r\n")
}

/// A server need not wait for the client's.
#[inline(always)]
pub(super) fn is_server_preface([first, second]: [Field; 2]) -> bool {
    first.first(2) == Field(0)
        && first.byte(2) % 6 == 0
        && first.after(3) == Field(SETTINGS.into())
        && second.byte(0) == 0
}

#[inline(always)]
pub(super) fn begins_request(start: Field) -> bool {
    start.byte(3) == HEADERS
}

/// The frame fits, and its stream is odd, as a client's are.
#[inline(always)]
pub(super) fn is_request([first, second]: [Field; 2], left: u32) -> bool {
    const OTHER_FLAGS: u8 = 0x29;
    begins_request(first)
        && first.byte(4) & !OTHER_FLAGS == END_HEADERS
        && first.big_endian(0, 3) + 9 <= left
        && first.byte(5) < 0x80
        && second.byte(0) & 1 == 1
}

#[inline(always)]
pub(super) fn read(reader: Reader, field: Field) -> Marks {
    let stream = reader.stream;
    if stream.state.get() == Stream::BETWEEN_MESSAGES {
        stream.length.set(field.big_endian(0, 4));
        stream.flags.set(field.byte(4));
        stream.expect(STREAM_ID, Want::bytes(4));
        return Marks::NONE;
    }
    let (id, len, kind) =
        (field.big_endian(0, 4), stream.length.get() >> 8, stream.length.get() as u8);
    let is_valid = match kind {
        DATA | HEADERS => id != 0,
        RST_STREAM => id != 0 && len == 4,
        SETTINGS => id == 0 && len % 6 == 0,
        PING => id == 0 && len == 8,
        WINDOW_UPDATE => len == 4,
        _ => kind <= LAST_TYPE,
    };
    if !is_valid || id >> 31 != 0 {
        return Marks::LOST;
    }
    stream.finish(len);
    // Even streams are the server's own pushes.
    if id & 1 == 0 || !matches!(kind, DATA | HEADERS | RST_STREAM) {
        return Marks::NONE;
    }
    let marks = if reader.is_client() { ask(stream, kind, id) } else { answer(stream, kind, id) };
    (marks | Marks::MULTIPLEXED | Marks::BREAK).of(id).when(marks != Marks::NONE)
}

/// `count` is the newest stream.
#[inline(always)]
fn ask(stream: &Stream, kind: u8, id: u32) -> Marks {
    if kind == RST_STREAM {
        return Marks::CANCELLED;
    }
    let is_new = kind == HEADERS && id > stream.count.get();
    if is_new {
        stream.count.set(id);
    }
    Marks::BEGUN.when(is_new) | Marks::ASKED.when(stream.has(END_STREAM))
}

/// `count` is the stream that last had data, of which more is no news.
#[inline(always)]
fn answer(stream: &Stream, kind: u8, id: u32) -> Marks {
    let marks = match kind {
        RST_STREAM => return Marks::CLOSED | Marks::FAILED,
        HEADERS => Marks::ANSWERING,
        _ if id == stream.count.get() => Marks::NONE,
        _ => {
            stream.count.set(id);
            Marks::STREAMS
        }
    };
    marks | Marks::COMPLETED.when(stream.has(END_STREAM))
}
