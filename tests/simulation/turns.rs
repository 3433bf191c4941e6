//! Turns with both directions in sight, through the native logic.

use lab::{
    conversation::{Conversation, record},
    frame::Frame,
};
use shedder::{
    config::Source,
    rules::{Ids, compile, native::NativeMaps, native_ledger::note_turn},
};
use shedder_common::{
    Tier,
    packet::{ACK, PSH},
    verdict::{Verdict, decide},
};

const SECOND: u64 = 1_000_000_000;
const GET: &[u8] = b"GET / HTTP/1.1\r\n\r\n";
const OK: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

struct Host {
    maps: NativeMaps,
    with: Conversation,
}

impl Host {
    fn new(keys: &str) -> Self {
        Self::under("", keys)
    }

    fn under(top: &str, keys: &str) -> Self {
        let text =
            format!("{top}\n[[service]]\nname = 'a'\nports = ['80=P3']\nshed = 'requests'\n{keys}");
        let config = Source::default().parse(&text).unwrap();
        let mut maps =
            NativeMaps::new(compile(&config, &Ids::default().carried_to(&config)).unwrap());
        maps.set_time(100 * SECOND);
        let mut host = Self { maps, with: Conversation::new(Frame::syn(false, 80)) };
        host.connect();
        host
    }

    /// Opens another connection, and then sheds all but P0.
    fn connect(&mut self) {
        self.maps.set_keep_tier(Tier::P3);
        self.with = Conversation::new(Frame::syn(false, 80));
        assert_eq!(self.with.handshake().map(|frame| self.take(&frame)), [Verdict::Pass; 2]);
        self.maps.set_keep_tier(Tier::P0);
    }

    fn take(&self, frame: &Frame) -> Verdict {
        let bytes = frame.bytes();
        let verdict = decide(&bytes[..], &self.maps).verdict;
        if verdict == Verdict::Pass {
            note_turn(&self.maps, &bytes, bytes.len());
        }
        verdict
    }

    fn ask(&mut self, payload: &[u8]) -> Verdict {
        let frame = self.with.send(PSH | ACK, payload);
        self.take(&frame)
    }

    fn answer(&mut self, payload: &[u8]) {
        let frame = self.with.answer(payload);
        assert_eq!(self.take(&frame), Verdict::Pass);
    }
}

fn is_503(verdict: Verdict) -> bool {
    verdict == Verdict::Http503
}

fn is_reset(verdict: Verdict) -> bool {
    verdict == Verdict::Reset
}

/// A message with a random way of giving its length, and a body that looks like more messages.
fn message(random: &mut fastrand::Rng, first_line: &str) -> Vec<u8> {
    let body = [GET, OK, b"0\r\n\r\n"].concat().repeat(random.usize(..60));
    let filler = format!("X-Content-Length: 7\r\nCookie: {}\r\n", "t".repeat(random.usize(..3000)));
    let mut bytes = format!("{first_line}\r\n{filler}").into_bytes();
    if random.bool() {
        let name =
            random.choice(["Content-Length: ", "content-length:", "CONTENT-LENGTH:\t "]).unwrap();
        bytes.extend(format!("{name}{}\r\nAge: 12\r\n\r\n", body.len()).bytes().chain(body));
    } else {
        bytes.extend(b"Transfer-Encoding: chunked\r\n\r\n");
        for chunk in body.chunks(random.usize(30..900)) {
            let extension = if random.bool() { ";a=1" } else { "" };
            bytes.extend(
                [format!("{:X}{extension}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat(),
            );
        }
        bytes.extend(if random.bool() { &b"0\r\n\r\n"[..] } else { b"0\r\nSum: 1\r\n\r\n" });
    }
    bytes
}

fn pieces<'a>(random: &mut fastrand::Rng, mut bytes: &'a [u8]) -> Vec<&'a [u8]> {
    let mut pieces = Vec::new();
    while !bytes.is_empty() {
        let least = if pieces.is_empty() { 12 } else { 1 };
        pieces.extend(bytes.split_off(..random.usize(least..1400).min(bytes.len())));
    }
    pieces
}

#[test]
fn a_503_comes_exactly_when_every_earlier_answer_is_complete() {
    let (mut host, mut outcomes) = (Host::new("action = 'http-503'"), [0; 2]);
    for seed in 0..600 {
        let mut random = fastrand::Rng::with_seed(seed);
        host.connect();
        let (mut answers, count) = (Vec::new(), random.usize(1..=3));
        for _ in 0..count {
            let request = message(&mut random, "POST / HTTP/1.1");
            for piece in pieces(&mut random, &request) {
                assert_eq!(host.ask(piece), Verdict::Pass, "seed {seed}");
            }
            let answer = match random.u8(..4) {
                0 => b"HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n".to_vec(),
                _ => message(&mut random, "HTTP/1.1 200 OK"),
            };
            let hints = random.bool().then(|| b"HTTP/1.1 103 Early Hints\r\n\r\n".to_vec());
            answers.extend(hints.into_iter().chain([answer]));
        }
        let all: Vec<_> = answers.iter().flat_map(|it| pieces(&mut random, it)).collect();
        let heard = if random.bool() { all.len() } else { random.usize(1..=all.len()) };
        all[..heard].iter().for_each(|piece| host.answer(piece));
        let verdict = host.ask(GET);
        let is_settled = heard == all.len();
        assert!(if is_settled { is_503(verdict) } else { verdict == Verdict::Drop }, "seed {seed}");
        outcomes[usize::from(is_settled)] += 1;
    }
    assert!(outcomes.iter().all(|count| *count > 100), "{outcomes:?}");
}

#[test]
fn a_body_is_never_taken_for_a_request_whatever_the_server_says_meanwhile() {
    let mut host = Host::new("action = 'reset'");
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        host.connect();
        let request = message(&mut random, "PUT / HTTP/1.1");
        // A piece starts wherever the body looks like a request.
        let mut start = 0;
        for end in
            (1..=request.len()).filter(|at| request[*at..].starts_with(GET) || *at == request.len())
        {
            assert_eq!(host.ask(&request[start..end]), Verdict::Pass, "seed {seed}");
            host.answer(b"HTTP/1.1 102 Processing\r\n\r\n");
            start = end;
        }
        host.answer(OK);
        assert!(is_reset(host.ask(GET)), "seed {seed}");
    }
}

#[test]
fn head_has_no_body_and_an_upgraded_connection_is_no_longer_http() {
    let mut host = Host::new("action = 'http-503'");
    host.ask(b"HEAD / HTTP/1.1\r\n\r\n");
    host.answer(&OK[..OK.len() - 2]);
    assert!(is_503(host.ask(GET)));

    host.connect();
    host.ask(GET);
    host.answer(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n");
    assert!(is_reset(host.ask(b"\x81\x82masked")));
}

#[test]
fn a_connection_is_not_reset_while_an_answer_is_on_its_way() {
    let mut host = Host::new("action = 'reset'");
    host.ask(b"\x01 first");
    host.answer(b"the start");
    let second = host.with.send(PSH | ACK, b"\x02 second");
    host.answer(b"the rest");
    assert_eq!(host.take(&second), Verdict::Drop);
    assert!(is_reset(host.take(&Frame { ack: host.with.heard, ..second })));
}

#[test]
fn a_turn_is_held_until_max_hold_or_the_end_of_the_lease() {
    for (lease_at, is_cut) in [(102, true), (100, false)] {
        let mut host = Host::new("max-hold = '3s'");
        host.ask(GET);
        host.answer(OK);
        let held = host.with.send(PSH | ACK, GET);
        assert_eq!(host.take(&held), Verdict::Drop);
        host.maps.set_time(lease_at * SECOND);
        host.maps.set_keep_tier(Tier::P0);
        assert_eq!(host.take(&held), Verdict::Drop);
        host.maps.set_time(103 * SECOND);
        let verdict = host.take(&held);
        assert!(if is_cut { is_reset(verdict) } else { verdict == Verdict::Pass }, "{verdict:?}");
    }
}

#[test]
fn past_the_reply_rate_a_turn_is_held() {
    let mut host = Host::under("reply-rate = '1/h'", "action = 'reset'");
    let verdicts = [(); 2].map(|()| {
        host.connect();
        host.ask(GET);
        host.answer(OK);
        host.ask(GET)
    });
    assert!(is_reset(verdicts[0]) && verdicts[1] == Verdict::Drop, "{verdicts:?}");
}

#[test]
fn the_second_tls_request_is_judged_once_the_answer_to_the_first_is_seen() {
    let mut host = Host::new("");
    host.ask(&record(22, 512));
    host.answer(&[record(22, 90), record(23, 900)].concat());
    host.ask(&[record(20, 1), record(23, 53), record(23, 80)].concat());
    [250, 250, 100].into_iter().for_each(|len| host.answer(&record(23, len)));
    assert_eq!(host.ask(&record(23, 80)), Verdict::Drop);
}

#[test]
fn short_calls_of_one_length_are_judged_although_some_went_unanswered() {
    let mut host = Host::new("");
    for (len, verdict) in [(40, Verdict::Drop), (1024, Verdict::Pass)] {
        for is_tls in [false, true] {
            host.connect();
            let call = if is_tls { record(23, len) } else { vec![b'*'; len.into()] };
            if is_tls {
                host.ask(&record(22, 512));
                host.answer(&[record(22, 90), record(23, 900)].concat());
                host.ask(&[record(20, 1), record(23, 53)].concat());
            }
            assert_eq!([host.ask(&call), host.ask(&call)], [Verdict::Pass; 2]);
            [250, 100].into_iter().for_each(|len| host.answer(&record(23, len)));
            assert_eq!(host.ask(&call), verdict, "{len} bytes, TLS: {is_tls}");
        }
    }
}

#[test]
fn postgres_is_held_only_between_transactions() {
    let mut host = Host::new("");
    host.ask(b"\0\0\0\x10\0\x03\0\0user\0a\0\0");
    let answers: [&[u8]; 4] =
        [b"R\0\0\0\x08\0\0\0\x0a", b"C.Z\0\0\0\x05T", b"E.Z\0\0\0\x05E", b"G\0\0\0\x07copy"];
    for (answer, len) in answers.into_iter().zip(1..) {
        host.answer(answer);
        assert_eq!(
            host.ask(&[b"Q\0\0\0\x09".as_slice(), &vec![b' '; len]].concat()),
            Verdict::Pass
        );
    }
    host.answer(b"C.Z\0\0\0\x05I");
    assert_eq!(host.ask(b"Q\0\0\0\x0aBEGIN\0"), Verdict::Drop);
}
