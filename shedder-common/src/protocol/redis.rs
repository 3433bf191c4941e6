//! Redis's protocol, RESP 2 and 3. A request is a pipeline, or all from `MULTI` to `EXEC`.
//!
//! `count` has the elements that are left of a message. Strings of a megabyte are not followed.

use super::{
    field::{Field, text},
    marks::Marks,
    reader::Reader,
    stream::{Stream, Want},
};

const ELEMENT: u8 = 1;
/// The start of a command's name or first argument, whose length is in `length`.
const WORD: u8 = 2;
const END: u8 = 3;

/// The client's next string is a command's name, or says what `CLIENT` is to do.
const NAMES: u8 = 1;
/// The server's message answers nothing.
const PUSHED: u8 = 1;

// The first eight letters of commands.
const MULTI: Field = text!(b"multi");
const EXEC: Field = text!(b"exec");
const DISCARD: Field = text!(b"discard");
const RESET: Field = text!(b"reset");
const SUBSCRIBE: Field = text!(b"subscrib");
const PSUBSCRIBE: Field = text!(b"psubscri");
const SSUBSCRIBE: Field = text!(b"ssubscri");
const MONITOR: Field = text!(b"monitor");
const SYNC: Field = text!(b"sync");
const PSYNC: Field = text!(b"psync");
const CLIENT_REPLY: Field = text!(b"reply");

/// An array of under a hundred strings.
#[inline(always)]
pub(super) fn is_command(start: Field) -> bool {
    let rest = if start.byte(2).is_ascii_digit() { start.after(3) } else { start.after(2) };
    start.byte(0) == b'*' && start.byte(1).is_ascii_digit() && rest.first(3) == text!(b"\r\n$")
}

#[inline(always)]
pub(super) fn read(reader: Reader, field: Field) -> Marks {
    let Reader { stream, dialog, .. } = reader;
    let marks = match stream.state.get() {
        WORD => return read_word(reader, field),
        END => return end_message(reader),
        ELEMENT => Marks::NONE,
        _ if reader.is_client() => {
            stream.count.set(1);
            stream.flags.set(NAMES);
            dialog.ask() | Marks::LOST.when(field.byte(0) != b'*')
        }
        _ => {
            let is_pushed = field.byte(0) == b'>';
            stream.count.set(1);
            stream.flags.set(u8::from(is_pushed) * PUSHED);
            // For a connection that was recognised after its `MULTI`.
            if field == text!(b"+QUEUED\r") && dialog.owed() == 1 {
                dialog.is_transacting.set(true);
            }
            let answers = Marks::ANSWERING | Marks::STREAMS | Marks::LOST.when(dialog.owed() == 0);
            answers.when(!is_pushed)
        }
    };
    marks | read_element(reader, field)
}

#[inline(always)]
fn next_element(stream: &Stream, skips_line: bool) {
    let (state, want) =
        if stream.count.get() == 0 { (END, Want::NOTHING) } else { (ELEMENT, Want::text(8)) };
    stream.expect(state, if skips_line { want.on_next_line() } else { want });
}

#[inline(always)]
fn read_element(reader: Reader, field: Field) -> Marks {
    let (stream, kind) = (reader.stream, field.byte(0));
    let left = stream.count.get().wrapping_sub(1);
    stream.count.set(left);
    let is_line = matches!(kind, b'+' | b'-' | b':' | b'_' | b'#' | b',' | b'(');
    if is_line || field.after(1) == text!(b"-1\r") {
        next_element(stream, true);
        return Marks::NONE;
    }
    if !field.byte(1).is_ascii_digit() || field.byte(7).is_ascii_digit() {
        return Marks::LOST;
    }
    stream.length.set(0);
    stream.read_number(field.after(1), 10);
    let number = stream.length.get();
    // The line feed.
    stream.skip(1);
    match kind {
        b'$' if reader.is_client() && stream.has(NAMES) => {
            stream.expect(WORD, Want::bytes(number.min(8) as u8));
            return Marks::NONE;
        }
        b'$' | b'!' | b'=' => stream.skip(number + 2),
        b'*' | b'~' | b'>' => stream.count.set(left.wrapping_add(number)),
        b'%' => stream.count.set(left.wrapping_add(2 * number)),
        // Attributes come before the element that they describe.
        b'|' => stream.count.set(left.wrapping_add(2 * number + 1)),
        _ => return Marks::LOST,
    }
    next_element(stream, false);
    Marks::NONE
}

#[inline(always)]
fn read_word(Reader { stream, dialog, .. }: Reader, field: Field) -> Marks {
    let len = stream.length.get();
    let word = field.lowered(len.min(8));
    stream.skip(len.saturating_sub(8) + 2);
    stream.flags.set(u8::from(word == text!(b"client")) * NAMES);
    next_element(stream, false);
    match word {
        MULTI => dialog.is_transacting.set(true),
        EXEC | DISCARD | RESET => dialog.is_transacting.set(false),
        // After these, replies no longer match commands.
        SUBSCRIBE | PSUBSCRIBE | SSUBSCRIBE | MONITOR | SYNC | PSYNC | CLIENT_REPLY => {
            return dialog.fall_silent();
        }
        _ => {}
    }
    // Such as BLPOP, BRPOP, BZPOPMIN, XREAD and WAIT.
    let blocks = word.byte(0) == b'b' && matches!(word.byte(1), b'l' | b'r' | b'z')
        || word.first(5) == text!(b"xread")
        || word.first(4) == text!(b"wait");
    Marks::STREAMS.when(blocks)
}

#[inline(always)]
fn end_message(reader: Reader) -> Marks {
    reader.stream.finish(0);
    if reader.is_client() {
        Marks::ASKED
    } else if reader.stream.has(PUSHED) {
        Marks::NONE
    } else {
        reader.dialog.settle()
    }
}
