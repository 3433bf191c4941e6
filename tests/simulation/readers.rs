//! However a conversation is cut into segments, a reader is right or says that it does not know.

use std::time::Duration;

use fastrand::Rng;
use lab::{
    millis, secs,
    tracked::{Tracked, spans},
    transcript::{PROTOCOLS, Transcript},
};
use shedder_common::{
    Tier,
    packet::{ACK, PSH},
    protocol::{Marks, Side},
};

/// In a dry run every segment passes, and those that would have been refused are seen.
const CONFIG: &str =
    "[[service]]\nname = 'a'\nports = ['80=P3']\nshed = 'requests'\ndry-run = true";
/// A protocol is known by an opening of this many bytes, in one segment.
const OPENING: usize = 16;

/// A request, by the messages with which it was asked and ended, and whether it failed.
type Found = (usize, usize, bool);

/// The requests that were timed, and the messages that were judged.
type Reading = (Vec<Found>, Vec<usize>);

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Repeat,
    Reorder,
    Drop,
}

/// `cuts` gives a message's inner cuts, and `fault` what befalls a segment.
fn play(
    host: &mut Tracked,
    transcript: &Transcript,
    mut cuts: impl FnMut(usize, usize) -> Vec<usize>,
    mut fault: impl FnMut() -> Option<Fault>,
) -> Reading {
    host.wait(secs(3600));
    host.events();
    let (mut talk, start) = (host.connect(80), host.now);
    host.maps.set_keep_tier(Tier::P0);
    let (mut judged, mut repeated) = (Vec::new(), Vec::new());
    for (number, (side, bytes)) in transcript.messages.iter().enumerate() {
        let bounds = [&[0], &cuts(number, bytes.len())[..], &[bytes.len()]].concat();
        let (mut frames, mut late) = (Vec::new(), Vec::new());
        for &[from, to] in bounds.array_windows().filter(|[from, to]| from < to) {
            let flags = if to == bytes.len() { PSH | ACK } else { ACK };
            let frame = match side {
                Side::Client => talk.send(flags, &bytes[from..to]),
                Side::Server => lab::frame::Frame { flags, ..talk.answer(&bytes[from..to]) },
            };
            let (frame, fault) = ((from, frame.bytes()), fault());
            repeated.extend((fault == Some(Fault::Repeat)).then(|| frame.1.clone()));
            match fault {
                Some(Fault::Reorder) => late.push(frame),
                Some(Fault::Drop) => {}
                _ => frames.push(frame),
            }
        }
        for (offset, frame) in frames.into_iter().chain(late) {
            if host.carry(&frame).is_turn {
                assert_eq!(offset, 0, "message {number} is judged midway");
                judged.push(number);
            }
        }
        assert!(repeated.iter().all(|frame| !host.carry(frame).is_turn));
        host.wait(millis(1));
    }
    // That is how it says that it knows no protocol.
    host.ring.retain(|it| !it.marks.has(Marks::GUESSED) || it.marks.has(Marks::ENCRYPTED));
    let message = |at: Duration| (at - start).as_millis() as usize;
    let spans = spans(&host.events());
    (spans.iter().map(|it| (message(it.asked), message(it.ended), it.has_failed)).collect(), judged)
}

/// Runs `check` on transcripts of each protocol, with what their requests are and where each may be refused.
fn for_each(seeds: u64, check: impl Fn(&mut Tracked, &Transcript, &Reading, &str)) {
    for (name, write) in PROTOCOLS {
        let host = &mut Tracked::new(CONFIG);
        // Under TLS, the port first has to show that it answers.
        (0..4)
            .for_each(|seed| _ = play(host, &Transcript::new(write, seed), |_, _| vec![], || None));
        for seed in 0..seeds {
            let transcript = Transcript::new(write, seed);
            let found = transcript.requests.iter().map(|it| (it.asked, it.ended, it.has_failed));
            let begun = transcript.requests.iter().map(|it| it.begun);
            let mut judged: Vec<_> = begun.chain(transcript.unfinished).collect();
            judged.sort_unstable();
            judged.dedup();
            check(host, &transcript, &(found.collect(), judged), &format!("{name}, seed {seed}"));
        }
    }
}

#[track_caller]
fn assert_is_part(found: &Reading, truth: &Reading, place: &str) {
    assert!(
        found.1.iter().all(|it| truth.1.contains(it)),
        "{place}: {:?} of {:?}",
        found.1,
        truth.1
    );
    assert!(
        found.0.iter().all(|it| truth.0.contains(it)),
        "{place}: {:?} of {:?}",
        found.0,
        truth.0
    );
}

#[test]
fn whole_messages_give_every_request_and_only_their_starts_are_judged() {
    for_each(100, |host, transcript, truth, name| {
        let (found, judged) = play(host, transcript, |_, _| vec![], || None);
        // The first was paid for by its SYN.
        assert_eq!((&found, &judged[..]), (&truth.0, &truth.1[1..]), "{name}");
    });
}

#[test]
fn a_cut_at_any_place_changes_nothing_beyond_the_opening() {
    for_each(4, |host, transcript, truth, name| {
        for (message, (_, bytes)) in transcript.messages.iter().enumerate() {
            for cut in 1..bytes.len() {
                let cuts = |number, _| (number == message).then_some(cut).into_iter().collect();
                let (found, place) =
                    (play(host, transcript, cuts, || None), format!("{name}, {message}:{cut}"));
                if message < 3 && cut < transcript.header_len + OPENING {
                    assert_is_part(&found, truth, &place);
                } else {
                    assert_eq!(found.0, truth.0, "{place}");
                }
            }
        }
    });
}

#[test]
fn one_byte_at_a_time_changes_nothing_either() {
    for_each(20, |host, transcript, truth, name| {
        let first = |number| if number < 3 { transcript.header_len + OPENING } else { 1 };
        let found = play(host, transcript, |number, len| (first(number)..len).collect(), || None);
        assert_eq!(found.0, truth.0, "{name}");
    });
}

#[test]
fn repeated_reordered_and_dropped_segments_are_never_misread() {
    for fault in [Fault::Repeat, Fault::Reorder, Fault::Drop] {
        let counts = std::cell::Cell::new([0; 2]);
        for_each(400, |host, transcript, truth, name| {
            let [mut cutting, mut failing] =
                [1, 2].map(|it| Rng::with_seed(host.now.as_secs() + it));
            let cuts = |number, len: usize| {
                let first = if number < 3 { transcript.header_len + OPENING } else { 1 };
                (first..len).filter(|_| cutting.u8(..60) == 0).collect()
            };
            let found = play(host, transcript, cuts, || (failing.u8(..25) == 0).then_some(fault));
            assert_is_part(&found, truth, name);
            assert!(fault != Fault::Repeat || found.0 == truth.0, "{name}");
            counts.update(|[some, all]| [some + found.0.len(), all + truth.0.len()]);
        });
        let [found, all] = counts.get();
        assert!(2 * found > all, "only {found} of {all} are timed");
    }
}
