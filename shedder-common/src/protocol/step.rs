//! Giving the next field to the connection's reader.

use super::{
    dialog::{Dialog, Protocol},
    field::{BLOCK, Block, Field},
    http1, http2,
    marks::Marks,
    mysql, opening, postgres,
    reader::Reader,
    redis,
    stream::{Stream, Want},
    tls, unknown,
};

/// Enough to recognise any protocol by.
const PEEK: u32 = 16;

/// Reads one field, or skips some of a line. `load` fills a block with so many of the next bytes.
/// The marks have [`Marks::MORE`] unless the segment is used up.
#[inline(always)]
pub(crate) fn step(reader: Reader, load: impl FnOnce(usize, &mut Block) -> Option<()>) -> Marks {
    let Reader { stream, dialog, left, .. } = reader;
    let (protocol, state) = (dialog.protocol.get(), stream.state.get());
    let want = if state == Stream::BETWEEN_MESSAGES { header(protocol) } else { stream.want.get() };
    if !protocol.is_read() && state != Stream::RESUMING || left == 0 && want != Want::NOTHING {
        return Marks::NONE;
    }
    let (mut block, len) =
        (Block::empty(), left.min(if want.skips_line() { BLOCK as u32 } else { PEEK }));
    if want != Want::NOTHING && load(len as usize, &mut block).is_none() {
        return Marks::LOST;
    }
    if want.skips_line() {
        let line_end = block.line_end();
        stream.skip(line_end.unwrap_or(len));
        if line_end.is_some() {
            stream.end_line();
        }
        return Marks::MORE;
    }
    let start = [block.field(0), block.field(1)];
    let marks = match state {
        Stream::OPENING => opening::open(reader, start),
        Stream::RESUMING => opening::resume(reader, start),
        _ => match stream.gather(want, start[0], left) {
            Some(field) => read(reader, protocol, field),
            None => return Marks::NONE,
        },
    };
    marks | Marks::MORE.when(!marks.has(Marks::LOST))
}

/// What a message starts with.
#[inline(always)]
fn header(protocol: Protocol) -> Want {
    match protocol {
        Protocol::HTTP1 | Protocol::REDIS => Want::text(8),
        Protocol::HTTP2 | Protocol::POSTGRES | Protocol::TLS => Want::bytes(5),
        Protocol::MYSQL => Want::bytes(4),
        _ => Want::bytes(1),
    }
}

#[inline(always)]
fn read(reader: Reader, protocol: Protocol, field: Field) -> Marks {
    match protocol {
        Protocol::HTTP1 => http1::read(reader, field),
        Protocol::HTTP2 => http2::read(reader, field),
        Protocol::POSTGRES => postgres::read(reader, field),
        Protocol::MYSQL => mysql::read(reader, field),
        Protocol::REDIS => redis::read(reader, field),
        Protocol::TLS => tls::read(reader, field),
        _ => unknown::read(reader, field),
    }
}

/// Whether a client's message with these first five bytes, between others, would begin a request
/// that is part of nothing else.
#[inline(always)]
pub(crate) fn begins_request(dialog: &Dialog, client: &Stream, start: u64) -> bool {
    let (start, is_ready) = (Field(start), dialog.phase.get() == Dialog::READY);
    dialog.is_idle()
        && !dialog.is_on_probation.get()
        && match dialog.protocol.get() {
            Protocol::HTTP1 => start.byte(0).is_ascii_uppercase(),
            Protocol::HTTP2 => http2::begins_request(start),
            Protocol::POSTGRES => is_ready && postgres::begins_request(start),
            Protocol::MYSQL => is_ready && mysql::begins_request(start),
            Protocol::REDIS => start.byte(0) == b'*',
            Protocol::TLS => tls::begins_request(dialog, client, start),
            Protocol::UPGRADED => !unknown::is_control_frame(start),
            Protocol::UNKNOWN | Protocol::OLDER => true,
            _ => false,
        }
}
