//! QUIC's Initials and the tracking of requests, through the verdict code itself.

use std::{cell::RefCell, time::Duration};

use shedder::engine::request::RequestKind;
use shedder_common::{
    Tier,
    packet::{ACK, PSH},
    protocol::Side,
    verdict::Verdict,
};

use crate::{
    frame::Frame,
    packets,
    tracked::Tracked,
    transcript::{PROTOCOLS, Transcript},
};

const CONFIG: &str =
    "[[service]]\nname = 'web'\nports = ['80=P0', '81=P3', '443/quic']\nshed = 'requests'";
/// Longer than anything is remembered.
const BETWEEN_INPUTS: Duration = Duration::from_secs(3600);
/// What parts the steps of an input.
const SEPARATOR: u8 = 0xf5;

thread_local! {
    /// Its tables are too large to make for each input.
    static HOST: RefCell<Tracked> = RefCell::new(Tracked::new(CONFIG));
}

pub fn quic_seeds() -> Vec<Vec<u8>> {
    vec![packets::quic(0xc0, 1), packets::quic(0xd0, 0x6b33_43cf), packets::quic(0x40, 1)]
}

pub fn quic(input: &[u8]) -> bool {
    let frame = Frame::datagram(input.len() % 2 == 1, 443, &input[..input.len().min(1400)]).bytes();
    let is_dropped = HOST.with_borrow_mut(|host| {
        host.wait(BETWEEN_INPUTS);
        host.maps.set_keep_tier(Tier::P0);
        host.carry(&frame).verdict != Verdict::Pass
    });
    let is_initial = match *input {
        [first, 0, 0, 0, 1, ..] => first >> 7 == 1 && first >> 4 & 3 == 0,
        [first, 0x6b, 0x33, 0x43, 0xcf, ..] => first >> 7 == 1 && first >> 4 & 3 == 1,
        _ => false,
    };
    assert!(is_initial || !is_dropped, "something other than an Initial is dropped");
    is_dropped
}

/// For one of [`PROTOCOLS`]. Each step is a byte that says what happens, and a payload.
pub fn seeds<const PROTOCOL: usize>() -> Vec<Vec<u8>> {
    let seed = |seed| {
        let step =
            |(side, bytes): (Side, Vec<u8>)| [vec![u8::from(side == Side::Server)], bytes].concat();
        let messages = Transcript::new(PROTOCOLS[PROTOCOL].1, seed).messages;
        let mut steps: Vec<_> = messages.into_iter().map(step).collect();
        steps.insert(steps.len() / 2, vec![4]);
        steps.join(&SEPARATOR)
    };
    (0..8).map(seed).collect()
}

/// Plays the steps on a P0 port, where everything must pass, and on a P3 port, where everything must
/// until something is shed. Returns whether any request was timed.
pub fn check(input: &[u8]) -> bool {
    HOST.with_borrow_mut(|host| {
        for port in [80, 81] {
            host.wait(BETWEEN_INPUTS);
            let (mut talk, mut may_refuse) = (host.connect(port), false);
            let mut last = talk.send(ACK, &[]);
            for step in input.split(|byte| *byte == SEPARATOR).take(64) {
                let [action, payload @ ..] = &step[..step.len().min(1400)] else { continue };
                match action % 8 {
                    0 => last = talk.send(PSH | ACK, payload),
                    1 => _ = host.carry(&talk.answer(payload).bytes()),
                    2 => {}
                    3 => last = talk.send(ACK | payload.first().map_or(0, |it| it & 0x3d), &[]),
                    4 => (may_refuse, ()) = (port == 81, host.maps.set_keep_tier(Tier::P0)),
                    5 => talk.sent = talk.sent.saturating_add_signed(i32::from(*action as i8)),
                    6 => host.wait(Duration::from_millis(u64::from(*action) * 40)),
                    _ => talk.heard = talk.heard.wrapping_add_signed(i32::from(*action as i8)),
                }
                if matches!(action % 8, 0 | 2 | 3) {
                    let passes = host.carry(&last.bytes()).verdict == Verdict::Pass;
                    assert!(passes || may_refuse, "a segment is refused for nothing");
                }
            }
        }
        let events = host.events();
        let mut asked = std::collections::BTreeSet::new();
        for event in &events {
            let is_asked = matches!(event.kind, RequestKind::Asked { .. });
            assert!(!is_asked || asked.insert(event.id), "a request is asked twice");
        }
        !asked.is_empty()
    })
}
