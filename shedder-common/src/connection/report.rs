//! Choosing which requests the daemon hears of, and how much of each.

use super::{
    event::Event,
    sampling::Sampling,
    slot::{Slot, millis},
    tracker::{Place, Tracker},
};
use crate::{
    bucket,
    protocol::{Marks, Side},
    rules::ServiceId,
    word::Nanos,
};

/// A service reports at most 8,000 requests a second, and four times as many details of them.
const REQUEST_COST: Nanos = 125_000;
const DETAIL_COST: Nanos = REQUEST_COST / 4;
const BURST: Nanos = 100_000_000;
/// The alarm's bucket holds so many requests, and what leaks from it in so long.
const ALARM_REQUESTS: u64 = 8;
const ALARM_SLACK: Nanos = 50_000_000;
/// The least time between two reports of a long request.
const PIECE_GAP_MILLIS: u32 = 20;

/// In [`Slot::said`], beside the marks that have been: an afterword would be news.
const MAY_GO_ON: u8 = 1;

/// `heard` is where the server had got to before the request.
#[inline(always)]
fn is_in_sample(slot: &Slot, sampling: Sampling, heard: u32) -> bool {
    sampling.has_connection(slot.fingerprint.get()) && sampling.has_request(slot.id.get(), heard)
}

/// Whether such a request has to be read.
#[inline(always)]
pub(super) fn is_wanted(tracker: &impl Tracker, slot: &Slot, heard: u32) -> bool {
    may_be_refused(tracker, slot)
        || tracker.sampling(slot.service()).is_some_and(|it| is_in_sample(slot, it, heard))
}

#[inline(always)]
pub(super) fn may_be_refused(tracker: &impl Tracker, slot: &Slot) -> bool {
    !slot.is_observed.get() && has_turns(tracker, slot.port.get(), slot.service())
}

#[inline(always)]
pub(super) fn has_turns(tracker: &impl Tracker, port: u16, service: ServiceId) -> bool {
    tracker.rules().is_some_and(|rules| rules.has_turns(port, service, tracker.passing_features()))
}

#[inline(always)]
pub(super) fn tell(
    tracker: &impl Tracker,
    place: Place,
    slot: &Slot,
    marks: Marks,
    len: u32,
) -> Option<()> {
    let is_stream = marks.has(Marks::MULTIPLEXED);
    let is_pipelined = slot.is_http1() && slot.dialog.owed() > 1 && !marks.has(Marks::UNTIMED);
    let is_fresh = marks.has(Marks::BEGUN) && !is_pipelined;
    let is_first = is_fresh && slot.is_new.get();
    if is_first {
        slot.is_new.set(false);
        let is_counted = u64::from(may_be_refused(tracker, slot));
        tracker.count(slot.service(), |it| it.tiers[slot.tier().index()].first += is_counted);
    }
    if is_fresh {
        choose(tracker, place, slot, is_stream, is_first)?;
    }
    if !slot.is_reported.get()
        || is_stream && !slot.sampling.get().has_request(slot.id.get(), marks.request())
    {
        return None;
    }
    let marks = if is_stream { marks } else { news(tracker, place.side(), slot, marks)? };
    let ends_all =
        !is_stream && marks.has(Marks::CANCELLED | Marks::CLOSED | Marks::LOST | Marks::DROPPED);
    let is_free = !is_stream && (is_fresh || marks.has(Marks::COMPLETED)) || ends_all;
    let details = &tracker.budgets(slot.service())?.details;
    // Most of a stream's data is no news to the daemon, so that leaves half of the burst to the rest.
    let is_dispensable = marks.without(Marks::MULTIPLEXED).0 as u32 == Marks::STREAMS.0 as u32;
    let burst = if is_stream && is_dispensable { BURST / 2 } else { BURST };
    if is_free || bucket::take(details, tracker.now(), DETAIL_COST, burst) {
        let ends = !is_stream && marks.has(Marks::COMPLETED) && slot.dialog.owed() == 0;
        let is_alarm = u8::from(is_alarming(tracker, slot.service(), marks) == Some(true));
        let event = event(place, slot, marks | Marks::FIRST.when(is_first), len);
        tracker.emit(Event { is_alarm, ..event });
        // Set after the report, so that however the two directions race, an end follows it.
        slot.is_pending.set(!ends && !ends_all);
    } else if burst == BURST {
        drop_open(tracker, place, slot);
    }
    Some(())
}

/// A leaky bucket that requests fill and their answers nearly empty. It overflows when they pile up, or leap.
#[inline(always)]
fn is_alarming(tracker: &impl Tracker, service: ServiceId, marks: Marks) -> Option<bool> {
    let (alarm, gap) = (&tracker.budgets(service)?.alarm, tracker.alarm_gap(service)?);
    let now = tracker.now();
    if marks.has(Marks::COMPLETED) && alarm.get() > now {
        alarm.set(alarm.get().saturating_sub(gap - gap / 8));
    }
    Some(
        marks.has(Marks::BEGUN)
            && !bucket::take(alarm, now, gap, ALARM_REQUESTS * gap + ALARM_SLACK),
    )
}

/// Decides whether a request that begins is reported.
#[inline(always)]
fn choose(
    tracker: &impl Tracker,
    place: Place,
    slot: &Slot,
    is_stream: bool,
    is_first: bool,
) -> Option<()> {
    let sampling = tracker.sampling(slot.service())?;
    if is_stream {
        // A stream's end must be chosen as its beginning was.
        if sampling != slot.sampling.get() {
            drop_open(tracker, place, slot);
        }
        slot.sampling.set(sampling);
        slot.is_reported.set(sampling.has_connection(slot.fingerprint.get()));
        return Some(());
    }
    let sampling = if is_first { Sampling { request_shift: 0, ..sampling } } else { sampling };
    let requests = &tracker.budgets(slot.service())?.requests;
    let is_chosen = is_in_sample(slot, sampling, slot.heard.get())
        && bucket::take(requests, tracker.now(), REQUEST_COST, BURST);
    slot.sampling.set(sampling);
    slot.is_reported.set(is_chosen);
    slot.said.set(0);
    Some(())
}

/// What the daemon does not know yet, of a connection that has one answer under way at a time.
#[inline(always)]
fn news(tracker: &impl Tracker, side: Side, slot: &Slot, marks: Marks) -> Option<Marks> {
    let once = (Marks::ANSWERING | Marks::STREAMS).0 as u8;
    let said = slot.said.get();
    if marks.has(Marks::COMPLETED | Marks::PAUSED) {
        slot.said.set(u8::from(marks.has(Marks::AFTERWORD)) * MAY_GO_ON);
        Some(marks.without(Marks::AFTERWORD))
    } else if marks.has(Marks::AFTERWORD) {
        slot.said.set(0);
        (said & MAY_GO_ON != 0).then_some(marks)
    } else if marks.has(Marks::MAYBE_TICKET) {
        Some(marks)
    } else if marks.has(Marks::ASKED) {
        let is_due = marks.has(Marks::BEGUN)
            || slot.is_http1()
            || slot.pieces.get() != 0
            || slot.idle_millis(tracker.now()) >= PIECE_GAP_MILLIS;
        is_due.then(|| {
            slot.pieces.set(slot.pieces.get().saturating_sub(1));
            slot.touched.set(millis(tracker.now()));
            marks
        })
    } else if side == Side::Client && marks.has(Marks::BEGUN | Marks::STREAMS | Marks::UNTIMED) {
        Some(marks)
    } else {
        slot.said.set(said | marks.0 as u8 & once);
        let ending =
            Marks::GAVE_UP | Marks::CANCELLED | Marks::CLOSED | Marks::LOST | Marks::DROPPED;
        let is_news = marks.has(ending) || marks.0 as u8 & once & !said != 0;
        (is_news && slot.is_pending.get()).then_some(marks)
    }
}

#[inline(always)]
fn drop_open(tracker: &impl Tracker, place: Place, slot: &Slot) {
    slot.is_reported.set(false);
    if slot.is_pending.get() {
        slot.is_pending.set(false);
        tracker.emit(event(place, slot, Marks::DROPPED, 0));
    }
}

#[inline(always)]
fn event(place: Place, slot: &Slot, marks: Marks, len: u32) -> Event {
    let sampling = slot.sampling.get();
    let traits =
        Marks::OBSERVED.when(slot.is_observed.get()) | Marks::MPTCP.when(slot.is_multipath.get());
    Event {
        at: 0,
        marks: marks | traits,
        slot: place.slot(),
        connection: slot.id.get(),
        port: slot.port.get(),
        len: len.min(u16::MAX.into()) as u16,
        service: slot.service.get(),
        tier: slot.tier() as u8,
        shift: sampling.connection_shift.wrapping_add(sampling.request_shift),
        is_alarm: 0,
    }
}
