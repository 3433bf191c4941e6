//! PostgreSQL's protocol, version 3. A request is a transaction, or a pipeline of them.
//!
//! A query, a function call and a Sync are each answered with one ReadyForQuery.

use super::{
    dialog::{Dialog, Protocol},
    field::Field,
    marks::Marks,
    reader::Reader,
    stream::{Stream, Want},
};

const LOGGING_IN: u8 = 1;

/// At the end of a client's message after which it waits.
const ASKED: u8 = 1;
const TRANSACTION_STATUS: u8 = 2;

/// The client's last statement was an extended query.
const EXTENDED: u8 = 1;
/// It has been counted, and its Sync is still to come.
const UNSYNCED: u8 = 2;

/// Takes the connection if it opens as PostgreSQL's do.
#[inline(always)]
pub(super) fn open(Reader { stream, peer, dialog, .. }: Reader, start: Field) -> bool {
    const LONGEST_STARTUP: u32 = 10_000;
    const SPECIAL: u32 = 1234;
    let len = start.big_endian(0, 4);
    match (len, start.big_endian(4, 2), start.big_endian(6, 2)) {
        (9..=LONGEST_STARTUP, 3, 0..=0xff) => dialog.start(Protocol::POSTGRES, LOGGING_IN),
        (12..=LONGEST_STARTUP, SPECIAL, 5678) => _ = dialog.fall_silent(),
        // It asks for TLS or GSSAPI. The server says one letter, and the client opens again.
        (8, SPECIAL, 5679 | 5680) => {
            dialog.may_be_database.set(true);
            stream.expect(Stream::OPENING, Want::bytes(8));
            peer.expect(Stream::OPENING, Want::bytes(8));
        }
        _ => return false,
    }
    stream.skip(len);
    true
}

#[inline(always)]
pub(super) fn begins_request(start: Field) -> bool {
    matches!(start.byte(0), b'Q' | b'F' | b'P' | b'B' | b'D' | b'E' | b'C')
}

/// A simple query is all of its turn, and an extended one has several messages.
#[inline(always)]
pub(super) fn is_query(start: Field, left: u32) -> bool {
    const LONGEST: u32 = 1 << 20;
    let len = start.big_endian(1, 4);
    match start.byte(0) {
        b'Q' => (left - 1..LONGEST).contains(&len),
        b'P' | b'B' => (8..LONGEST).contains(&len),
        _ => false,
    }
}

#[inline(always)]
pub(super) fn read(reader: Reader, field: Field) -> Marks {
    let Reader { stream, dialog, .. } = reader;
    let (state, kind, len) = (stream.state.get(), field.byte(0), field.big_endian(1, 4));
    stream.finish(0);
    match state {
        ASKED => Marks::ASKED,
        TRANSACTION_STATUS => end_answer(dialog, kind),
        _ if !kind.is_ascii_alphanumeric() || !(4..Stream::TOO_LONG).contains(&len) => Marks::LOST,
        _ if reader.is_client() => ask(reader, kind, len - 4),
        _ => answer(reader, kind, len - 4),
    }
}

#[inline(always)]
fn ask(Reader { stream, dialog, .. }: Reader, kind: u8, len: u32) -> Marks {
    stream.skip(len);
    let flags = match kind {
        b'Q' | b'F' => 0,
        b'P' | b'B' | b'D' | b'E' | b'C' => EXTENDED | UNSYNCED,
        b'S' => EXTENDED,
        // The server has ignored the Sync before a COPY's data, so another follows.
        b'c' | b'f' if stream.has(EXTENDED) => {
            stream.raise(UNSYNCED);
            return Marks::NONE;
        }
        b'H' => return Marks::ASKED.when(stream.has(UNSYNCED)),
        b'c' | b'f' | b'd' | b'p' | b'X' => return Marks::NONE,
        _ => return Marks::LOST,
    };
    let marks = if stream.has(UNSYNCED) { Marks::NONE } else { dialog.ask() };
    stream.flags.set(flags);
    if flags & UNSYNCED == 0 {
        stream.expect(ASKED, Want::NOTHING);
    }
    marks
}

#[inline(always)]
fn answer(Reader { stream, peer, dialog, .. }: Reader, kind: u8, len: u32) -> Marks {
    if kind == b'Z' {
        stream.expect(TRANSACTION_STATUS, Want::bytes(1));
        return Marks::LOST.when(len != 1);
    }
    stream.skip(len);
    match kind {
        // Replication.
        b'W' => dialog.fall_silent(),
        // Notifications come at any time.
        _ if kind == b'A' || dialog.owed() == 0 || dialog.phase.get() == LOGGING_IN => Marks::NONE,
        // Rows, and either direction of COPY.
        b'D' | b'd' | b'G' if !peer.has(UNSYNCED) => Marks::ANSWERING | Marks::STREAMS,
        // The client has only flushed, and may take its time over the Sync.
        _ => Marks::ANSWERING | Marks::PAUSED.when(peer.has(UNSYNCED) && dialog.owed() == 1),
    }
}

#[inline(always)]
fn end_answer(dialog: &Dialog, status: u8) -> Marks {
    if !matches!(status, b'I' | b'T' | b'E') {
        return Marks::LOST;
    }
    dialog.is_transacting.set(status != b'I');
    if dialog.phase.get() == LOGGING_IN {
        dialog.phase.set(Dialog::READY);
        return Marks::NONE;
    }
    if dialog.owed() == 0 { Marks::NONE } else { Marks::ANSWERING | dialog.settle() }
}
