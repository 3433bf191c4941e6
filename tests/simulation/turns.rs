//! What becomes of requests on open connections, through the native logic.

use lab::{
    conversation::{Conversation, record},
    frame::Frame,
    secs,
    tracked::Tracked,
};
use shedder_common::{
    Tier,
    packet::{ACK, PSH},
    verdict::Verdict,
};

const GET: &[u8] = b"GET / HTTP/1.1\r\n\r\n";
const OK: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

struct Host {
    tracked: Tracked,
    with: Conversation,
}

impl Host {
    fn new(keys: &str) -> Self {
        Self::under("", keys)
    }

    fn under(top: &str, keys: &str) -> Self {
        let config =
            format!("{top}\n[[service]]\nname = 'a'\nports = ['80=P3']\nshed = 'requests'\n{keys}");
        let with = Conversation::new(Frame::syn(false, 80));
        let mut host = Self { tracked: Tracked::new(&config), with };
        host.connect();
        host
    }

    /// Opens another connection, and then sheds all but P0.
    fn connect(&mut self) {
        self.with = self.tracked.connect(80);
        self.tracked.maps.set_keep_tier(Tier::P0);
    }

    fn take(&mut self, frame: &Frame) -> Verdict {
        self.tracked.carry(&frame.bytes()).verdict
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
    let filler = format!("X-Content-Length: 7\r\nCookie: {}\r\n", "t".repeat(random.usize(..9000)));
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
        let least = if pieces.is_empty() { 16 } else { 1 };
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
        assert!(if is_settled { is_503(verdict) } else { verdict == Verdict::Pass }, "seed {seed}");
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
    host.ask(b"\x01 the first request");
    host.answer(b"the start");
    let second = host.with.send(PSH | ACK, b"\x02 second");
    host.answer(b"the rest");
    assert_eq!(host.take(&second), Verdict::Pass);
    host.answer(b"the next");
    assert!(is_reset(host.ask(b"\x03 third")));
}

#[test]
fn a_turn_is_held_until_max_hold_or_the_end_of_the_lease() {
    for (lease_at, is_cut) in [(2, true), (0, false)] {
        let mut host = Host::new("max-hold = '3s'");
        host.ask(GET);
        host.answer(OK);
        let held = host.with.send(PSH | ACK, GET);
        assert_eq!(host.take(&held), Verdict::Drop);
        host.tracked.wait(secs(lease_at));
        host.tracked.maps.set_keep_tier(Tier::P0);
        assert_eq!(host.take(&held), Verdict::Drop);
        host.tracked.wait(secs(3 - lease_at));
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
            let call = if is_tls { record(23, len) } else { vec![b'~'; len.into()] };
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
fn a_database_under_tls_is_never_held() {
    let greeting = b"\x0a\0\0\0\x0a8.0.36\0ab";
    let mysql: [&[u8]; 3] = [greeting, b"\x04\0\0\x01\0\x08\0\0", b""];
    for [first, request, reply] in [mysql, [b"", b"\0\0\0\x08\x04\xd2\x16\x2f", b"S"]] {
        let mut host = Host::new("action = 'drop'");
        host.answer(first);
        host.ask(request);
        host.answer(reply);
        host.ask(&record(22, 512));
        host.answer(&[record(22, 90), record(23, 900)].concat());
        host.ask(&[record(20, 1), record(23, 53), record(23, 80)].concat());
        [250, 100].into_iter().for_each(|len| host.answer(&record(23, len)));
        assert!(is_reset(host.ask(&record(23, 80))));
    }
}

#[test]
fn a_long_redis_pipeline_is_not_cut_between_its_parts() {
    let (mut host, ping) = (Host::new("action = 'reset'"), b"*1\r\n$4\r\nPING\r\n");
    for commands in [430, 431, 432, 1] {
        assert_eq!(host.ask(&ping.repeat(commands)), Verdict::Pass);
        host.answer(&b"+PONG\r\n".repeat(commands));
    }
    assert!(is_reset(host.ask(ping)));
}

#[test]
fn a_proxy_header_changes_nothing_of_a_503() {
    let mut host = Host::new("action = 'http-503'");
    host.ask(&[b"PROXY TCP4 192.0.2.7 192.0.2.1 40000 80\r\n", GET].concat());
    host.answer(OK);
    assert!(is_503(host.ask(GET)));
}

#[test]
fn a_syn_pays_only_for_a_first_request_that_follows_soon() {
    for (idle, payload, verdict) in [
        (100, GET, Verdict::Pass),
        (300, GET, Verdict::Drop),
        (300, b"GET key\r\n", Verdict::Pass),
        (300, b"SSH-2.0-OpenSSH\r\n", Verdict::Pass),
    ] {
        let mut host = Host::new("");
        host.tracked.wait(lab::millis(idle));
        assert_eq!(host.ask(payload), verdict, "{idle} ms, {}", payload.escape_ascii());
    }
}
