//! Recognising a protocol by the first sixteen bytes of a connection, or of a later turn.

use super::{
    dialog::{Dialog, Protocol},
    field::Field,
    http1, http2,
    marks::Marks,
    mysql, postgres, proxy_header,
    reader::Reader,
    redis,
    stream::Stream,
    tls,
};

/// An opening in a shorter segment may be only the start of one that is known.
const TELLING_LEN: u32 = 16;
/// The server's was.
const WAS_SHORT: u8 = 1;

#[inline(always)]
pub(super) fn open(reader: Reader, start: [Field; 2]) -> Marks {
    let Reader { stream, peer, dialog, left, .. } = reader;
    if !reader.is_client() {
        if mysql::is_greeting(start) {
            dialog.start(Protocol::MYSQL, mysql::GREETED);
        } else if http2::is_server_preface(start) {
            dialog.start(Protocol::HTTP2, Dialog::READY);
        } else {
            stream.raise(u8::from(left < TELLING_LEN) * WAS_SHORT);
            stream.skip(left);
            return Marks::NONE;
        }
        stream.finish(0);
        return Marks::NONE;
    }
    if proxy_header::skip(stream, start, left) {
        return Marks::NONE;
    }
    stream.finish(0);
    let may_be_known = matches!(start[0].byte(0), b'A'..=b'Z' | b'*' | b'\r' | 0 | 0x16);
    let is_short = left < TELLING_LEN && may_be_known || peer.has(WAS_SHORT);
    match dialog.protocol.get() {
        Protocol::UNDECIDED => peer.restart(peer.end.get(), Stream::BETWEEN_MESSAGES),
        Protocol::HTTP2 => {
            stream.skip(http2::PREFACE_LEN);
            return Marks::LOST.when(start[0].byte(0) != b'P');
        }
        _ => return Marks::NONE,
    }
    if http2::is_preface(start) {
        stream.skip(http2::PREFACE_LEN);
        dialog.start(Protocol::HTTP2, Dialog::READY);
    } else if http1::is_request_line(start[0]) {
        dialog.start(Protocol::HTTP1, Dialog::READY);
    } else if tls::is_hello(start) {
        dialog.start(Protocol::TLS, tls::HELLO);
    } else if redis::is_command(start[0]) {
        dialog.start(Protocol::REDIS, Dialog::READY);
    } else if !postgres::open(reader, start[0]) {
        let protocol = if is_short { Protocol::OLDER } else { Protocol::UNKNOWN };
        dialog.start(protocol, Dialog::READY);
    }
    Marks::NONE
}

/// The start of a turn is weaker evidence than an opening, so the reader is on probation after it.
#[inline(always)]
pub(super) fn resume(reader: Reader, start: [Field; 2]) -> Marks {
    let Reader { stream, peer, dialog, left, .. } = reader;
    let was = dialog.protocol.get();
    stream.finish(0);
    let (protocol, phase) = match was {
        // As after STARTTLS.
        _ if tls::is_hello(start) => (Protocol::TLS, tls::HELLO),
        Protocol::UNKNOWN => return Marks::NONE,
        _ if http1::is_request_line(start[0]) => (Protocol::HTTP1, Dialog::READY),
        _ if redis::is_command(start[0]) => (Protocol::REDIS, Dialog::READY),
        Protocol::RESTING => return Marks::NONE,
        _ if tls::is_data(start[0]) => (Protocol::TLS, Dialog::READY),
        _ if postgres::is_query(start[0], left) => (Protocol::POSTGRES, Dialog::READY),
        _ if http2::is_request(start, left) => (Protocol::HTTP2, Dialog::READY),
        _ if mysql::is_query(start[0], left) => (Protocol::MYSQL, Dialog::READY),
        _ => return Marks::LOST.when(dialog.is_on_probation.get()),
    };
    peer.restart(peer.end.get(), Stream::BETWEEN_MESSAGES);
    dialog.start(protocol, phase);
    // Until the server says otherwise.
    dialog.is_transacting.set(matches!(protocol, Protocol::POSTGRES | Protocol::MYSQL));
    let is_sure = phase == tls::HELLO || was == Protocol::RESTING;
    dialog.is_on_probation.set(!is_sure);
    if was == Protocol::OLDER && protocol == Protocol::TLS && !is_sure {
        dialog.may_be_database.set(true);
    }
    Marks::NONE
}
