//! Which requests `shed = "auto"` holds, through the native logic.

use lab::{
    conversation::record,
    frame::Frame,
    millis,
    tracked::Tracked,
    transcript::{PROTOCOLS, Transcript},
};
use shedder_common::{
    Tier,
    gate::Meter,
    packet::{ACK, PSH},
    protocol::Side,
    rules::ServiceId,
    verdict::Verdict,
};

const HOLDING: Meter = Meter { max_hold_millis: 5000, ..Meter::NONE };

/// Whether any message is refused on a connection of P3, while only P0 is kept under this meter.
fn refuses(messages: &[(Side, Vec<u8>)], meter: Meter) -> bool {
    let mut host = Tracked::new("[[service]]\nname = 'a'\nports = ['80=P3']");
    let mut talk = host.connect(80);
    host.maps.set_gate(ServiceId::from_bits(0), Tier::P0, meter);
    messages.iter().any(|(side, bytes)| {
        let frame: Frame = match side {
            Side::Client => talk.send(PSH | ACK, bytes),
            Side::Server => talk.answer(bytes),
        };
        host.wait(millis(1));
        host.carry(&frame.bytes()).verdict != Verdict::Pass
    })
}

/// A hello that offers these protocols, after another extension.
fn client_hello(offered: &[&str]) -> Vec<u8> {
    let sized = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes(), bytes].concat();
    let names = offered.iter().flat_map(|name| [&[name.len() as u8], name.as_bytes()].concat());
    let alpn = [&[0, 16], &sized(&sized(&names.collect::<Vec<_>>()))[..]].concat();
    let extensions = [&[0, 0], &sized(b"\x08http/1.1")[..], &alpn].concat();
    let fixed = [&[3, 3][..], &[7; 32], &[0], &sized(&[0x13, 1]), &[1, 0]].concat();
    let hello = [&[1, 0], &sized(&[fixed, sized(&extensions)].concat())[..]].concat();
    [&[22, 3, 1], &sized(&hello)[..]].concat()
}

#[test]
fn only_http1_is_held_and_only_on_the_word_of_the_law() {
    for (name, write) in PROTOCOLS {
        for seed in 0..40 {
            let messages = Transcript::new(write, seed).messages;
            assert_eq!(refuses(&messages, HOLDING), name == "http1", "{name}, seed {seed}");
            assert!(!refuses(&messages, Meter::NONE), "{name}, seed {seed}");
        }
    }
    let exchange = [(Side::Client, vec![b'~'; 40]), (Side::Server, vec![b'~'; 90])];
    assert!(!refuses(&[exchange.clone(), exchange.clone(), exchange].concat(), HOLDING));
}

#[test]
fn tls_is_held_if_it_offered_http1_and_takes_turns() {
    let session = |offered, acknowledges_settings: bool| {
        let mut messages = vec![
            (Side::Client, client_hello(offered)),
            (Side::Server, [record(22, 90), record(23, 900)].concat()),
            (Side::Client, [record(20, 1), record(23, 53), record(23, 80)].concat()),
            (Side::Server, record(23, 250)),
        ];
        messages.extend(acknowledges_settings.then(|| (Side::Client, record(23, 26))));
        for _ in 0..4 {
            messages.extend([(Side::Server, record(23, 300)), (Side::Client, record(23, 80))]);
        }
        refuses(&messages, HOLDING)
    };
    assert!(session(&["http/1.1"], false) && session(&["h2", "http/1.1"], false));
    assert!(!session(&["h2", "http/1.1"], true));
    assert!(!session(&["h2"], false) && !session(&["postgresql"], false) && !session(&[], false));
}
