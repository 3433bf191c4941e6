//! Running a connection's reader, and acting on what it finds.

use super::{
    report,
    slot::Slot,
    tracker::{Place, Span, Tracker},
};
use crate::protocol::{self, Dialog, Marks, Protocol, Reader, Side};

/// The most steps in one stride, and strides in one segment. With more to read, the place is lost.
const STEPS: u32 = 64;
const STRIDES: u32 = 256;
/// Under TLS, a longer first segment is more than an answer's head.
const LONGEST_HEAD: u32 = 2048;

#[inline(always)]
pub fn step(tracker: &impl Tracker, place: Place, span: Span) -> Marks {
    let Some(slot) = tracker.slot(place.slot()) else { return Marks::NONE };
    let (stream, peer) = slot.streams(place.side());
    let at = stream.next.get().wrapping_sub(span.seq);
    let Some(left) = span.len.checked_sub(at) else { return Marks::NONE };
    let reader = Reader { side: place.side(), stream, peer, dialog: &slot.dialog, left };
    protocol::step(reader, |len, block| tracker.load(span.offset.wrapping_add(at), len, block))
}

/// Steps on until the segment is used up, or what follows may be about another request.
#[inline(always)]
pub fn stride(tracker: &impl Tracker, place: Place, span: Span) -> Marks {
    let mut marks = Marks::NONE;
    for _ in 0..STEPS {
        let found = tracker.step(place, span);
        marks = marks.without(Marks::MORE) | found;
        if found.has(Marks::BREAK) || !found.has(Marks::MORE) {
            break;
        }
    }
    marks
}

/// Reads a payload, and acts on what is found. `known` are marks that it has whatever that is.
#[inline(always)]
pub fn read(tracker: &impl Tracker, place: Place, span: Span, known: Marks) {
    let (mut marks, crossed) = (known.without(Marks::CROSSED), Marks(known.0 & Marks::CROSSED.0));
    for _ in 0..STRIDES {
        let found = tracker.stride(place, span);
        marks |= found.without(Marks::MORE);
        if found.has(Marks::BREAK) || !found.has(Marks::MORE) {
            if marks != Marks::NONE {
                tracker.apply(place, marks | crossed, span.len);
            }
            marks = Marks::NONE;
        }
        if !found.has(Marks::MORE) {
            return;
        }
    }
    tracker.apply(place, Marks::LOST, span.len);
}

/// `len` is that of the segment that the marks are from.
#[inline(always)]
pub fn apply(tracker: &impl Tracker, place: Place, marks: Marks, len: u32) -> Option<()> {
    let slot = tracker.slot(place.slot())?;
    let dialog = &slot.dialog;
    let marks = match place.side() {
        _ if marks.has(Marks::LOST) => {
            dialog.start(Protocol::LOST, Dialog::READY);
            slot.is_new.set(false);
            Marks::LOST
        }
        _ if !marks.has(Marks::GUESSED) => marks.without(Marks::CROSSED),
        Side::Client => guess_request(slot, marks, len),
        Side::Server => guess_answer(slot, marks.without(Marks::CROSSED), len),
    };
    if dialog.is_on_probation.get() && !marks.has(Marks::UNTIMED) {
        let is_borne_out = marks.has(Marks::COMPLETED | Marks::PAUSED)
            && dialog.owed() == 0
            && slot.client.is_between_messages();
        dialog.is_on_probation.set(!is_borne_out);
        return None;
    }
    report::tell(tracker, place, slot, marks.without(Marks::BREAK), len)
}

/// All that a client sends until the server next answers is one request.
#[inline(always)]
fn guess_request(slot: &Slot, marks: Marks, len: u32) -> Marks {
    if slot.is_pong(len) {
        Marks::NONE
    } else if marks.has(Marks::ASKED) && slot.dialog.owed() == 0 {
        marks | slot.dialog.ask()
    } else {
        marks
    }
}

#[inline(always)]
fn guess_answer(slot: &Slot, marks: Marks, len: u32) -> Marks {
    let dialog = &slot.dialog;
    if marks.has(Marks::MAYBE_TICKET) {
        marks
    } else if dialog.owed() == 0 {
        let is_afterword = marks.has(Marks::ANSWERING) && marks.has(Marks::ENCRYPTED);
        (Marks::GUESSED | Marks::AFTERWORD).when(is_afterword)
    } else if marks.has(Marks::COMPLETED | Marks::CLOSED) {
        dialog.settle();
        let may_be_head = marks.has(Marks::ENCRYPTED) && len < LONGEST_HEAD;
        // With an answer, it says only that one may follow.
        marks | Marks::AFTERWORD.when(may_be_head && marks.has(Marks::COMPLETED))
    } else {
        marks
    }
}
