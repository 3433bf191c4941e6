//! HTTP/1 (RFC 9112). Each message is a request or an answer. Bodies are skipped unread.

use super::{
    dialog::{Dialog, Protocol},
    field::{Field, text},
    marks::Marks,
    reader::Reader,
    stream::{Stream, Want},
};

const STATUS: u8 = 1;
const HEADER: u8 = 2;
/// After `Content-`, `Content-Type: t`, `Content-Length:` and `Transfer`.
const CONTENT: u8 = 3;
const TYPE: u8 = 4;
const LENGTH: u8 = 5;
const TRANSFER: u8 = 6;
const HEAD_END: u8 = 7;
const BODY: u8 = 8;
const CHUNK: u8 = 9;
const CHUNK_SIZE: u8 = 10;
const CHUNK_DATA: u8 = 11;
const END: u8 = 12;

// What the head so far says of the message.
const HAS_LENGTH: u8 = 1;
const CHUNKED: u8 = 1 << 1;
const BODILESS: u8 = 1 << 2;
const INTERIM: u8 = 1 << 3;
const UPGRADES: u8 = 1 << 4;
const REFUSES: u8 = 1 << 5;
/// Server-sent events, the first of which may be long in coming.
const EVENTS: u8 = 1 << 6;

// The forms of answers.
const TO_HEAD: u8 = 1;
const TO_CONNECT: u8 = 2;

/// Whether these are the first four bytes of a common method.
#[inline(always)]
pub(crate) fn is_method(start: [u8; 4]) -> bool {
    const METHODS: [&[u8; 4]; 16] = [
        b"GET ", b"POST", b"PUT ", b"HEAD", b"DELE", b"PATC", b"OPTI", b"CONN", b"TRAC", b"QUER",
        b"PROP", b"MKCO", b"COPY", b"MOVE", b"LOCK", b"UNLO",
    ];
    METHODS.iter().any(|method| u32::from_ne_bytes(**method) == u32::from_ne_bytes(start))
}

/// Whether five bytes that open a connection are a request for a path, as far as they show.
#[inline(always)]
pub(crate) fn opens_request(start: u64) -> bool {
    let start = Field(start);
    is_method((start.0 as u32).to_le_bytes())
        && start.first(4) != text!(b"CONN")
        && (start.byte(3) != b' ' || start.byte(4) == b'/')
}

/// Other protocols have commands such as `GET key` and `CONNECT`.
#[inline(always)]
pub(super) fn is_request_line(start: Field) -> bool {
    let is_target = |at| matches!(start.byte(at), b'/' | b'*' | b'h');
    is_method((start.0 as u32).to_le_bytes())
        && start.first(4) != text!(b"CONN")
        && if start.byte(3) == b' ' {
            is_target(4)
        } else if start.byte(4) == b' ' {
            is_target(5)
        } else {
            start.byte(4).is_ascii_uppercase()
        }
}

#[inline(always)]
pub(super) fn read(reader: Reader, field: Field) -> Marks {
    let Reader { stream, dialog, .. } = reader;
    let answering = dialog.answered.get().wrapping_add(1);
    let marks = match stream.state.get() {
        Stream::BETWEEN_MESSAGES if reader.is_client() => begin_request(reader, field),
        Stream::BETWEEN_MESSAGES => {
            stream.expect(STATUS, Want::bytes(4));
            Marks::LOST.when(field.first(7) != text!(b"HTTP/1.") || dialog.owed() == 0)
        }
        STATUS => begin_answer(reader, field.after(1)),
        HEAD_END => end_head(reader),
        BODY => {
            stream.skip(stream.length.get().wrapping_sub(1));
            stream.expect(END, Want::NOTHING);
            Marks::STREAMS.when(!reader.is_client())
        }
        CHUNK | CHUNK_SIZE | CHUNK_DATA => read_chunk(reader, field),
        END if stream.length.get() == Stream::TOO_LONG => Marks::LOST,
        END => end_message(reader),
        _ => read_header(stream, field),
    };
    let number = if reader.is_client() { dialog.asked.get() } else { answering };
    if marks == Marks::NONE { marks } else { marks.of(1 << 16 | u32::from(number)) }
}

#[inline(always)]
fn is_blank_line(field: Field) -> bool {
    field == text!(b"\r") || field == text!(b"")
}

#[inline(always)]
fn next_header(stream: &Stream) {
    stream.expect(HEADER, Want::text(8).on_next_line());
}

#[inline(always)]
fn begin_head(stream: &Stream, flags: u8) {
    stream.flags.set(flags);
    stream.length.set(0);
    next_header(stream);
}

#[inline(always)]
fn begin_request(Reader { stream, dialog, .. }: Reader, start: Field) -> Marks {
    if is_blank_line(start) {
        stream.finish(1);
        return Marks::NONE;
    }
    begin_head(stream, 0);
    let marks = Marks::BEGUN | dialog.ask();
    if start.first(5) == text!(b"HEAD ") {
        marks | dialog.expect_form(TO_HEAD)
    } else if start == text!(b"CONNECT ") {
        marks | dialog.expect_form(TO_CONNECT)
    } else if start.byte(0).is_ascii_uppercase() {
        marks
    } else {
        Marks::LOST
    }
}

#[inline(always)]
fn begin_answer(Reader { stream, dialog, .. }: Reader, status: Field) -> Marks {
    let form = dialog.form();
    let flags = if status == text!(b"101") || form == TO_CONNECT && status.byte(0) == b'2' {
        BODILESS | UPGRADES
    } else if status.byte(0) == b'1' {
        INTERIM
    } else if status == text!(b"204") || status == text!(b"304") {
        BODILESS
    } else {
        let refuses = status == text!(b"429")
            || status.first(2) == text!(b"50") && matches!(status.byte(2), b'2'..=b'4');
        (u8::from(refuses) * REFUSES) | (u8::from(form == TO_HEAD) * BODILESS)
    };
    begin_head(stream, flags);
    Marks::ANSWERING.when(flags != INTERIM)
}

#[inline(always)]
fn read_header(stream: &Stream, field: Field) -> Marks {
    let state = stream.state.get();
    next_header(stream);
    match state {
        HEADER if is_blank_line(field) => stream.expect(HEAD_END, Want::NOTHING.on_next_line()),
        HEADER if field.lowered(8) == text!(b"content-") => stream.expect(CONTENT, Want::text(7)),
        HEADER if field.lowered(8) == text!(b"transfer") => stream.expect(TRANSFER, Want::text(8)),
        CONTENT if field.lowered(7) == text!(b"type: t") => stream.expect(TYPE, Want::text(8)),
        CONTENT if field.lowered(7) == text!(b"length:") => {
            stream.raise(HAS_LENGTH);
            stream.length.set(0);
            stream.expect(LENGTH, Want::text(8));
        }
        LENGTH if stream.read_number(field, 10) => stream.expect(LENGTH, Want::text(8)),
        TYPE if field.lowered(8) == text!(b"ext/even") => stream.raise(EVENTS),
        TRANSFER if field.lowered(8) == text!(b"-encodin") => stream.raise(CHUNKED),
        _ => {}
    }
    Marks::NONE
}

#[inline(always)]
fn end_head(reader: Reader) -> Marks {
    let stream = reader.stream;
    if stream.has(INTERIM) {
        stream.finish(0);
        return Marks::NONE;
    }
    if !stream.has(HAS_LENGTH) && !reader.is_client() {
        // Unless it has chunks, it lasts until the connection closes.
        stream.length.set(Stream::TOO_LONG);
    }
    if stream.has(BODILESS) || !stream.has(CHUNKED) && stream.length.get() == 0 {
        return end_message(reader);
    }
    if stream.has(CHUNKED) {
        stream.expect(CHUNK, Want::text(8));
    } else {
        stream.expect(BODY, Want::bytes(1));
    }
    Marks::STREAMS.when(stream.has(EVENTS) && !reader.is_client())
}

#[inline(always)]
fn read_chunk(reader: Reader, field: Field) -> Marks {
    let (stream, state) = (reader.stream, reader.stream.state.get());
    if state == CHUNK_DATA {
        stream.skip(stream.length.get().wrapping_add(2));
        stream.expect(CHUNK, Want::text(8));
        return Marks::STREAMS.when(!reader.is_client());
    }
    if state == CHUNK {
        stream.length.set(0);
    }
    if stream.read_number(field, 16) {
        stream.expect(CHUNK_SIZE, Want::text(8));
    } else if stream.length.get() != 0 {
        stream.expect(CHUNK_DATA, Want::NOTHING.on_next_line());
    } else {
        // Trailers are read like the head of a message with no body.
        stream.raise(BODILESS);
        next_header(stream);
    }
    let is_size = state == CHUNK_SIZE || field.byte(0).is_ascii_hexdigit();
    Marks::LOST.when(!is_size || stream.length.get() == Stream::TOO_LONG)
}

#[inline(always)]
fn end_message(reader: Reader) -> Marks {
    let Reader { stream, dialog, .. } = reader;
    stream.finish(0);
    if reader.is_client() {
        return Marks::ASKED | Marks::BREAK;
    }
    dialog.settle();
    if stream.has(UPGRADES) {
        dialog.start(Protocol::UPGRADED, Dialog::READY);
    }
    Marks::COMPLETED | Marks::BREAK | Marks::FAILED.when(stream.has(REFUSES))
}
