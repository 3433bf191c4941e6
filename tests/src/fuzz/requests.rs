//! QUIC's Initials and the tracking of requests, through the verdict code itself.

use std::{cell::RefCell, time::Duration};

use shedder::{
    config::Source,
    observe::Conversations,
    rules::{
        Ids, compile, native::NativeMaps, native_ledger::note_turn, native_timing::NativeTiming,
    },
};
use shedder_common::{
    Tier,
    mptcp::Mptcp,
    packet::{ACK, Headers, PSH},
    timing::{Segment, Side},
    verdict::{Verdict, decide},
};

use crate::{
    conversation::{Conversation, record},
    frame::Frame,
    packets,
};

const CONFIG: &str =
    "[[service]]\nname = 'web'\nports = ['80=P0', '81=P3', '443/quic']\nshed = 'requests'";
/// Longer than anything is remembered.
const BETWEEN_INPUTS: Duration = Duration::from_secs(3600);

struct Kernel {
    maps: NativeMaps,
    timing: NativeTiming,
    conversations: Conversations,
    now: Duration,
    port: u16,
}

thread_local! {
    /// Its tables are too large to make for each input.
    static KERNEL: RefCell<Kernel> = {
        let config = Source::default().parse(CONFIG).expect("it is valid");
        let maps = || NativeMaps::new(compile(&config, &Ids::default().carried_to(&config)).expect("it fits"));
        let (timing, conversations) = (NativeTiming::new(maps()), Conversations::default());
        RefCell::new(Kernel { maps: maps(), timing, conversations, now: Duration::ZERO, port: 0 })
    };
}

impl Kernel {
    fn wait(&mut self, lasting: Duration, keep: Tier) {
        // The clock must not overflow in a long run.
        self.now = Duration::from_nanos((self.now + lasting).as_nanos() as u64 % (1 << 62));
        self.maps.set_time(self.now.as_nanos() as u64);
        self.maps.set_keep_tier(keep);
    }

    /// Returns whether the frame passed.
    fn carry(&mut self, side: Side, frame: &Frame) -> bool {
        let bytes = frame.bytes();
        if side == Side::Client && decide(&bytes[..], &self.maps).verdict != Verdict::Pass {
            return false;
        }
        note_turn(&self.maps, &bytes, bytes.len());
        let headers = Headers::locate(&bytes[..]).expect("it is well formed");
        let segment =
            Segment::read(&bytes[..], bytes.len() as u32, &headers, side).expect("it is TCP");
        let events =
            self.timing.observe(side, &segment, &bytes[segment.payload as usize..], Mptcp::ABSENT);
        self.conversations.hear(self.now, &events);
        true
    }
}

pub fn quic_seeds() -> Vec<Vec<u8>> {
    vec![packets::quic(0xc0, 1), packets::quic(0xd0, 0x6b33_43cf), packets::quic(0x40, 1)]
}

pub fn quic(input: &[u8]) -> bool {
    let frame = Frame::datagram(input.len() % 2 == 1, 443, &input[..input.len().min(1400)]).bytes();
    let is_dropped = KERNEL.with_borrow_mut(|kernel| {
        kernel.wait(BETWEEN_INPUTS, Tier::P0);
        decide(&frame[..], &kernel.maps).verdict != Verdict::Pass
    });
    let is_initial = match *input {
        [first, 0, 0, 0, 1, ..] => first >> 7 == 1 && first >> 4 & 3 == 0,
        [first, 0x6b, 0x33, 0x43, 0xcf, ..] => first >> 7 == 1 && first >> 4 & 3 == 1,
        _ => false,
    };
    assert!(is_initial || !is_dropped, "something other than an Initial is dropped");
    is_dropped
}

/// Steps are parted by 0xfe. Each is a byte that says what happens, and a payload.
pub fn seeds() -> Vec<Vec<u8>> {
    let (get, good) = (
        &b"\0GET / HTTP/1.1\r\n\r\n"[..],
        &b"\x01HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"[..],
    );
    let post = b"\0POST / HTTP/1.1\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n";
    let tls = |step: u8, kind, len| [vec![step], record(kind, len)].concat();
    vec![
        [get, good, b"\x04", get, b"\x02", b"\x06", good].join(&0xfe),
        [
            &post[..],
            b"\x01HTTP/1.1 100 Continue\r\n\r\n",
            b"\x002\r\nhi\r\n0\r\n\r\n",
            good,
            b"\x03\x11",
        ]
        .join(&0xfe),
        [
            tls(0, 22, 60),
            tls(1, 22, 90),
            tls(0, 20, 1),
            tls(0, 23, 53),
            tls(1, 23, 40),
            tls(4, 0, 0),
            tls(0, 23, 70),
        ]
        .join(&0xfe),
        [
            &b"\0\0\0\0\x09\0\x03\0\0\0"[..],
            b"\x01Z\0\0\0\x05I",
            b"\0Q\0\0\0\x0abegin\0",
            b"\x01Z\0\0\0\x05T",
        ]
        .join(&0xfe),
    ]
}

/// Plays the steps on a P0 port, where everything must pass, and on a P3 port, where everything must
/// until something is shed.
pub fn check(input: &[u8]) -> bool {
    KERNEL.with_borrow_mut(|kernel| {
        for port in [80, 81] {
            kernel.wait(BETWEEN_INPUTS, Tier::P3);
            kernel.port = kernel.port.wrapping_add(1).max(1024);
            let mut syn = Frame::syn(false, port);
            syn.from.set_port(kernel.port);
            let (mut talk, mut may_refuse) = (Conversation::new(syn), false);
            assert!(talk.handshake().iter().all(|frame| kernel.carry(Side::Client, frame)));
            let mut last = talk.handshake()[1].clone();
            for step in input.split(|byte| *byte == 0xfe).take(64) {
                let [action, payload @ ..] = &step[..step.len().min(1400)] else { continue };
                match action % 8 {
                    0 => last = talk.send(PSH | ACK, payload),
                    1 => _ = kernel.carry(Side::Server, &talk.answer(payload)),
                    2 => {}
                    3 => {
                        last = talk.send(ACK | payload.first().map_or(0, |flags| flags & 0x3d), &[])
                    }
                    4 => (may_refuse, ()) = (port == 81, kernel.wait(Duration::ZERO, Tier::P0)),
                    5 => talk.sent = talk.sent.saturating_add_signed(i32::from(*action as i8)),
                    6 => kernel.wait(Duration::from_millis(u64::from(*action) * 40), Tier::P3),
                    _ => talk.heard = talk.heard.wrapping_add_signed(i32::from(*action as i8)),
                }
                if matches!(action % 8, 0 | 2 | 3) {
                    assert!(
                        kernel.carry(Side::Client, &last) || may_refuse,
                        "a segment is refused for nothing"
                    );
                }
            }
        }
        kernel.conversations.take(shedder_common::rules::ServiceId::from_bits(0));
    });
    true
}
