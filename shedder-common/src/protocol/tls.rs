//! TLS 1.2 and 1.3, by the kinds and lengths of records. Requests and answers are guessed.

use super::{
    client_hello::{self, OFFERS_HTTP1},
    dialog::Dialog,
    field::{Field, text},
    marks::Marks,
    reader::Reader,
    stream::Stream,
};

// Phases. In `Dialog::READY` the handshake is over, and was not seen.
const OPEN_1_2: u8 = 1;
const OPEN_1_3: u8 = 2;
/// It carries HTTP/2.
const MULTIPLEXED: u8 = 3;
/// TLS 1.3 until the first answer.
const TICKETS: u8 = 4;
pub(super) const HELLO: u8 = 5;
const CIPHER_CHANGED: u8 = 6;
/// The client has sent encrypted records of TLS 1.3, but not visibly its Finished.
const FINISHING: u8 = 7;

const CHANGE_CIPHER: u8 = 20;
const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
/// In TLS 1.3, also all that is encrypted of the handshake, and alerts.
const DATA: u8 = 23;

/// What encryption adds to a message: in TLS 1.3, and in 1.2 with AES-GCM and with ChaCha20.
const OVERHEAD_1_3: u32 = 17;
const OVERHEAD_GCM: u32 = 24;
const OVERHEAD_CHACHA: u32 = 16;
const ALERT_1_3: u32 = 2 + OVERHEAD_1_3;
const KEY_UPDATE: u32 = 5 + OVERHEAD_1_3;
/// With its header.
pub(crate) const KEY_UPDATE_RECORD: u32 = 5 + KEY_UPDATE;
const FINISHED_SHA_256: u32 = 36 + OVERHEAD_1_3;
const FINISHED_SHA_384: u32 = 52 + OVERHEAD_1_3;
/// Longer than the Finished of TLS 1.2 with any cipher, and shorter than a hello.
const LONGEST_FINISHED_1_2: u32 = 100;
const LONGEST_RECORD: u32 = (1 << 14) + 2048;

/// A connection has a few short tickets, which differ in length by at most a cipher's block.
const MOST_TICKETS: u32 = 4;
const LONGEST_TICKET: u32 = 4096;
const TICKET_SPREAD: u32 = 16;

/// HTTP/2's acknowledgement of settings, which a client sends among its first few records.
const SETTINGS_ACK: u32 = 9;
const EARLY_RECORDS: u32 = 8;
/// Its window update, and its cancellation of a stream.
const WINDOW_UPDATE: u32 = 13;

/// The client's last record was full.
const FULL: u8 = 1;
/// Its hello has begun.
const GREETED: u8 = 4;

/// A record that starts a ClientHello.
#[inline(always)]
pub(super) fn is_hello([first, second]: [Field; 2]) -> bool {
    first.first(2) == text!(&[HANDSHAKE, 3])
        && first.byte(2) <= 3
        && first.after(5).first(2) == text!(&[1, 0])
        && second.byte(1) == 3
}

#[inline(always)]
pub(super) fn is_data(start: Field) -> bool {
    start.first(3) == text!(&[DATA, 3, 3])
        && (KEY_UPDATE + 1..=LONGEST_RECORD).contains(&start.big_endian(3, 2))
}

#[inline(always)]
pub(super) fn begins_request(dialog: &Dialog, client: &Stream, start: Field) -> bool {
    let phase = dialog.phase.get();
    phase < HELLO
        && !client.has(FULL)
        && is_data(start)
        && !is_slight(phase, start.big_endian(3, 2))
}

/// HTTP/2 shows itself within its first exchange, by acknowledging the server's settings.
#[inline(always)]
pub(crate) fn carries_http1(dialog: &Dialog, client: &Stream) -> bool {
    client.has(OFFERS_HTTP1) && dialog.phase.get() != MULTIPLEXED && client.count.get() != 0
}

/// Whether a record holds a whole buffer of the usual sizes, as all but the last of a long message do.
#[inline(always)]
fn is_full(len: u32) -> bool {
    len >= 1 << 14 || len > 4096 && (len - 16) % 4096 <= 8
}

/// Whether a record may hold a message of this length.
#[inline(always)]
fn holds(phase: u8, record: u32, message: u32) -> bool {
    let overhead = record.wrapping_sub(message);
    !matches!(phase, OPEN_1_3 | TICKETS) && matches!(overhead, OVERHEAD_GCM | OVERHEAD_CHACHA)
        || phase != OPEN_1_2 && overhead == OVERHEAD_1_3
}

/// Too like something that gets no answer to be taken for a request.
#[inline(always)]
fn is_slight(phase: u8, len: u32) -> bool {
    len <= KEY_UPDATE || holds(phase, len, SETTINGS_ACK) || holds(phase, len, WINDOW_UPDATE)
}

#[inline(always)]
pub(super) fn read(reader: Reader, header: Field) -> Marks {
    if reader.stream.state.get() != Stream::BETWEEN_MESSAGES {
        client_hello::read(reader.stream, header);
        return Marks::NONE;
    }
    let (kind, len) = (header.byte(0), header.big_endian(3, 2));
    if kind & !3 != CHANGE_CIPHER || header.byte(1) != 3 || len > LONGEST_RECORD {
        return Marks::LOST;
    }
    if reader.is_client() && kind == HANDSHAKE && !reader.stream.has(GREETED) {
        reader.stream.raise(GREETED);
        reader.dialog.phase.set(HELLO);
        client_hello::begin(reader.stream, len);
        return Marks::NONE;
    }
    reader.stream.finish(len);
    let marks = if kind == ALERT || kind == DATA && len == ALERT_1_3 {
        if reader.is_client() { Marks::GAVE_UP } else { Marks::CLOSED }
    } else if reader.is_client() {
        ask(reader, kind, len)
    } else {
        answer(reader, kind, len)
    };
    (marks | Marks::GUESSED | Marks::ENCRYPTED).when(marks != Marks::NONE)
}

/// `count` has the records since the handshake.
#[inline(always)]
fn ask(Reader { stream, dialog, .. }: Reader, kind: u8, len: u32) -> Marks {
    let phase = dialog.phase.get();
    stream.flags.set(stream.flags.get() & !FULL | (u8::from(is_full(len)) * FULL));
    if kind != DATA || phase >= HELLO {
        dialog.phase.set(match kind {
            CHANGE_CIPHER => CIPHER_CHANGED,
            HANDSHAKE if phase == CIPHER_CHANGED && len <= LONGEST_FINISHED_1_2 => OPEN_1_2,
            HANDSHAKE => HELLO,
            _ if matches!(len, FINISHED_SHA_256 | FINISHED_SHA_384) => TICKETS,
            _ => FINISHING,
        });
        return Marks::NONE;
    }
    let count = stream.count.get();
    stream.count.set(count.saturating_add(1));
    // MySQL closes a statement in as many bytes.
    if count < EARLY_RECORDS && holds(phase, len, SETTINGS_ACK) && !dialog.may_be_database.get() {
        dialog.phase.set(MULTIPLEXED);
        return Marks::UNTIMED;
    }
    (Marks::ASKED | Marks::UNTIMED.when(phase == MULTIPLEXED)).when(!is_slight(phase, len))
}

/// `count` has the records that may have been tickets, and `length` the length of the last.
#[inline(always)]
fn answer(Reader { stream, dialog, .. }: Reader, kind: u8, len: u32) -> Marks {
    let (phase, count) = (dialog.phase.get(), stream.count.get());
    if phase == FINISHING {
        // Either the client's records were early data, or its Finished was among them.
        dialog.phase.set(if kind == DATA { OPEN_1_3 } else { HELLO });
    }
    if kind != DATA || phase >= HELLO {
        return Marks::NONE;
    }
    if phase == TICKETS {
        let is_alike = count == 0 || len.abs_diff(stream.length.get()) <= TICKET_SPREAD;
        if is_alike && count < MOST_TICKETS && len < LONGEST_TICKET {
            stream.count.set(count + 1);
            stream.length.set(len);
            return (Marks::MAYBE_TICKET | Marks::BREAK).of(len);
        }
        dialog.phase.set(OPEN_1_3);
    }
    Marks::ANSWERING | if is_full(len) { Marks::STREAMS } else { Marks::COMPLETED }
}
