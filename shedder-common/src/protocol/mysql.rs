//! The protocol of MySQL and MariaDB. A request is a transaction, or a pipeline of them.
//!
//! An EOF packet has five bytes and the OK that may replace it more, so results are read without
//! knowing which the two sides agreed on. Packets of 16 MB and more are not followed.

use super::{
    dialog::{Dialog, Protocol},
    field::Field,
    marks::Marks,
    reader::Reader,
    stream::{Stream, Want},
};

pub(super) const GREETED: u8 = 1;
const AUTHENTICATING: u8 = 2;
/// The client sends a file, for `LOAD DATA LOCAL`.
const UPLOADING: u8 = 3;

// Within a packet, whose end is in `length`.
const CAPABILITIES: u8 = 1;
const COMMAND: u8 = 2;
const ASKED: u8 = 3;
const KIND: u8 = 4;
const ERROR_CODE: u8 = 5;
const PREPARED: u8 = 6;
const AFFECTED_ROWS: u8 = 7;
const INSERT_ID: u8 = 8;
const STATUS: u8 = 9;
const STATUS_AFTER_COLUMNS: u8 = 10;
const ANSWERED: u8 = 11;

// Within an answer, in the server's `flags`. `count` has the definitions that are left.
const AT_RESULT: u8 = 0;
const IN_COLUMNS: u8 = 1;
const IN_ROWS: u8 = 2;
const IN_DEFINITIONS: u8 = 3;

// The forms of answers.
const ONE_PACKET: u8 = 1;
const ROWS_ALONE: u8 = 2;
const DEFINITIONS: u8 = 3;

const QUIT: u8 = 0x01;
const QUERY: u8 = 0x03;
const FIELD_LIST: u8 = 0x04;
const STATISTICS: u8 = 0x09;
const DEBUG: u8 = 0x0d;
const PING: u8 = 0x0e;
const CHANGE_USER: u8 = 0x11;
const BINLOG_DUMP: u8 = 0x12;
const STMT_PREPARE: u8 = 0x16;
const STMT_EXECUTE: u8 = 0x17;
const STMT_SEND_LONG_DATA: u8 = 0x18;
const STMT_CLOSE: u8 = 0x19;
const SET_OPTION: u8 = 0x1b;
const STMT_FETCH: u8 = 0x1c;
const BINLOG_DUMP_GTID: u8 = 0x1e;

const OK: u8 = 0x00;
const LOCAL_INFILE: u8 = 0xfb;
const EOF: u8 = 0xfe;
const ERROR: u8 = 0xff;
const EOF_LEN: u32 = 5;
const LONGEST_PACKET: u32 = 0xff_ffff;

/// A short first packet, with protocol 10 and a version such as `8.` or `10.`.
#[inline(always)]
pub(super) fn is_greeting([start, _]: [Field; 2]) -> bool {
    start.little_endian(1, 4) == 10 << 24
        && start.byte(5).is_ascii_digit()
        && (start.byte(6) == b'.' || start.byte(7) == b'.')
}

#[inline(always)]
pub(super) fn begins_request(start: Field) -> bool {
    start.byte(3) == 0 && !matches!(start.byte(4), 0 | QUIT | STMT_SEND_LONG_DATA | STMT_CLOSE)
}

#[inline(always)]
pub(super) fn is_query(start: Field, left: u32) -> bool {
    const FULL_SEGMENT: u32 = 1000;
    let len = start.little_endian(0, 3) + 4;
    (len == left || len > left && left >= FULL_SEGMENT)
        && start.byte(3) == 0
        && matches!(start.byte(4), QUERY | PING | STMT_PREPARE | STMT_EXECUTE)
}

#[inline(always)]
pub(super) fn read(reader: Reader, field: Field) -> Marks {
    let Reader { stream, dialog, .. } = reader;
    match stream.state.get() {
        Stream::BETWEEN_MESSAGES => begin_packet(reader, field),
        CAPABILITIES => log_in(reader, field.0 as u32),
        COMMAND => ask(reader, field.byte(0)),
        KIND => answer(reader, field.byte(0)),
        ASKED => after_packet(stream, Stream::BETWEEN_MESSAGES) | Marks::ASKED,
        ANSWERED => {
            stream.flags.set(AT_RESULT);
            after_packet(stream, Stream::BETWEEN_MESSAGES) | dialog.settle()
        }
        _ => read_detail(reader, field),
    }
}

#[inline(always)]
fn after_packet(stream: &Stream, state: u8) -> Marks {
    let was_overrun = (stream.length.get().wrapping_sub(stream.next.get()) as i32) < 0;
    stream.next.set(stream.length.get());
    stream.expect(state, Want::NOTHING);
    Marks::LOST.when(was_overrun)
}

#[inline(always)]
fn begin_packet(reader: Reader, header: Field) -> Marks {
    let (Reader { stream, dialog, .. }, len) = (reader, header.little_endian(0, 3));
    stream.length.set(stream.next.get().wrapping_add(len));
    match dialog.phase.get() {
        _ if len == LONGEST_PACKET => return Marks::LOST,
        _ if !reader.is_client() => stream.expect(KIND, Want::bytes(1)),
        GREETED if header.byte(3) == 1 => stream.expect(CAPABILITIES, Want::bytes(4)),
        Dialog::READY if header.byte(3) == 0 => stream.expect(COMMAND, Want::bytes(1)),
        GREETED | Dialog::READY => return Marks::LOST,
        UPLOADING if len == 0 => dialog.phase.set(Dialog::READY),
        _ => stream.finish(len),
    }
    Marks::NONE
}

#[inline(always)]
fn log_in(Reader { stream, peer, dialog, .. }: Reader, capabilities: u32) -> Marks {
    const TLS: u32 = 1 << 11;
    const COMPRESSED: u32 = 1 << 5 | 1 << 26;
    let marks = after_packet(stream, Stream::BETWEEN_MESSAGES);
    dialog.may_be_database.set(true);
    if capabilities & TLS != 0 {
        dialog.start(Protocol::UNDECIDED, Dialog::READY);
        stream.expect(Stream::OPENING, Want::bytes(8));
        peer.expect(Stream::OPENING, Want::bytes(8));
    } else if capabilities & COMPRESSED != 0 {
        dialog.start(Protocol::UNKNOWN, Dialog::READY);
    } else {
        dialog.phase.set(AUTHENTICATING);
    }
    marks
}

#[inline(always)]
fn ask(Reader { stream, dialog, .. }: Reader, command: u8) -> Marks {
    let form = match command {
        BINLOG_DUMP | BINLOG_DUMP_GTID => return dialog.fall_silent(),
        QUIT | STMT_SEND_LONG_DATA | STMT_CLOSE => {
            return after_packet(stream, Stream::BETWEEN_MESSAGES);
        }
        CHANGE_USER => {
            dialog.start(Protocol::MYSQL, AUTHENTICATING);
            return after_packet(stream, Stream::BETWEEN_MESSAGES) | Marks::DROPPED;
        }
        STATISTICS | DEBUG | SET_OPTION => ONE_PACKET,
        FIELD_LIST | STMT_FETCH => ROWS_ALONE,
        STMT_PREPARE => DEFINITIONS,
        _ => 0,
    };
    let marks = dialog.ask() | after_packet(stream, ASKED);
    if form == 0 { marks } else { marks | dialog.expect_form(form) }
}

/// `kind` is a packet's first byte.
#[inline(always)]
fn answer(Reader { stream, dialog, .. }: Reader, kind: u8) -> Marks {
    let pass_over = || after_packet(stream, Stream::BETWEEN_MESSAGES);
    let then = |skipped, state, len| {
        stream.skip(skipped);
        stream.expect(state, Want::bytes(len));
        Marks::NONE
    };
    if matches!(dialog.phase.get(), GREETED | AUTHENTICATING) {
        dialog.phase.set(if kind == OK { Dialog::READY } else { dialog.phase.get() });
        return pass_over();
    }
    let is_eof = kind == EOF && stream.length.get().wrapping_sub(stream.next.get()) == EOF_LEN - 1;
    if dialog.owed() == 0 {
        // The EOF after a prepared statement's definitions, or the reason for closing.
        return pass_over() | Marks::LOST.when(!is_eof && kind != ERROR);
    }
    let form = dialog.form();
    let place = if form == ROWS_ALONE { IN_ROWS } else { stream.flags.get() };
    let marks = match (place, kind) {
        (_, ERROR) => then(0, ERROR_CODE, 2),
        _ if form == ONE_PACKET => after_packet(stream, ANSWERED),
        (AT_RESULT | IN_DEFINITIONS, _) if is_eof => return pass_over(),
        (AT_RESULT, OK) if form == DEFINITIONS => then(4, PREPARED, 4),
        (IN_COLUMNS, _) if is_eof => then(2, STATUS_AFTER_COLUMNS, 2),
        (IN_ROWS, _) if is_eof => then(2, STATUS, 2),
        (AT_RESULT, OK) | (IN_COLUMNS | IN_ROWS, EOF) => then(0, AFFECTED_ROWS, 1),
        (AT_RESULT, LOCAL_INFILE) => {
            dialog.phase.set(UPLOADING);
            pass_over() | Marks::STREAMS
        }
        (AT_RESULT, _) => {
            stream.flags.set(IN_COLUMNS);
            pass_over()
        }
        (IN_DEFINITIONS, _) => expect_definitions(stream, stream.count.get().wrapping_sub(1)),
        _ => pass_over() | Marks::STREAMS,
    };
    marks | Marks::ANSWERING
}

#[inline(always)]
fn expect_definitions(stream: &Stream, count: u32) -> Marks {
    stream.count.set(count);
    stream.flags.set(IN_DEFINITIONS);
    after_packet(stream, if count == 0 { ANSWERED } else { Stream::BETWEEN_MESSAGES })
}

#[inline(always)]
fn read_detail(Reader { stream, dialog, .. }: Reader, field: Field) -> Marks {
    const IN_TRANSACTION: u64 = 1;
    const MORE_RESULTS: u64 = 8;
    const CURSOR_EXISTS: u64 = 0x40;
    /// MariaDB reports progress as an error with this code.
    const PROGRESS: Field = Field(0xffff);
    let go_on = |place| {
        stream.flags.set(place);
        after_packet(stream, Stream::BETWEEN_MESSAGES)
    };
    match stream.state.get() {
        ERROR_CODE if field == PROGRESS => go_on(stream.flags.get()),
        ERROR_CODE => after_packet(stream, ANSWERED),
        PREPARED => {
            expect_definitions(stream, field.little_endian(0, 2) + field.little_endian(2, 2))
        }
        state @ (AFFECTED_ROWS | INSERT_ID) => {
            stream.skip(match field.byte(0) {
                0xfc => 2,
                0xfd => 3,
                0xfe => 8,
                _ => 0,
            });
            let is_last = state == INSERT_ID;
            stream.expect(
                if is_last { STATUS } else { INSERT_ID },
                Want::bytes(1 + u8::from(is_last)),
            );
            Marks::NONE
        }
        STATUS_AFTER_COLUMNS if field.0 & CURSOR_EXISTS == 0 => go_on(IN_ROWS),
        _ if field.0 & MORE_RESULTS != 0 => go_on(AT_RESULT),
        _ => {
            dialog.is_transacting.set(field.0 & IN_TRANSACTION != 0);
            after_packet(stream, ANSWERED)
        }
    }
}
