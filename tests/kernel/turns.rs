//! Where turns begin and what becomes of them, frame by frame: the loaded program beside the native
//! logic, with no sight of the server's side.

use std::net::IpAddr;

use anyhow::Result;
use lab::{
    conversation::{Conversation, record},
    frame::Frame,
    wire::XDP_TX,
};
use shedder_common::{
    Tier,
    packet::{ACK, FIN, PSH, RST},
    rules::ServiceId,
    turns::TURN_SLOTS,
};

use crate::rig::{PORT, Twins, manual};

crate::tests![
    only_the_start_of_a_turn_is_held_and_its_retransmission_gets_in,
    an_abandoned_turn_is_never_admitted,
    an_upload_is_not_cut_when_the_server_speaks,
    tls_handshakes_tickets_and_key_updates_begin_no_turn,
    an_older_connection_is_judged_after_one_whole_turn,
    a_full_table_refuses_nothing_wrongly,
];

const GET: &[u8] = b"GET / HTTP/1.1\r\nHost: example.com\r\n\r\n";
const PUSH: u8 = PSH | ACK;
const SERVICE: ServiceId = ServiceId::from_bits(0);

fn twins() -> Result<Twins> {
    Twins::new(&manual("shed = \"requests\""))
}

/// A P3 connection, admitted before everything but P0 began to be shed.
struct Talk<'a> {
    twins: &'a mut Twins,
    with: Conversation,
}

impl<'a> Talk<'a> {
    fn open(twins: &'a mut Twins, v6: bool) -> Result<Self> {
        let with = Conversation::new(Frame::syn(v6, PORT).marked(Tier::P3));
        for frame in with.handshake() {
            assert!(!twins.drops(Tier::P3, &frame.bytes(), "the handshake")?);
        }
        Ok(Self { twins, with })
    }

    fn is_dropped(&mut self, frame: &Frame) -> Result<bool> {
        self.twins.drops(Tier::P0, &frame.bytes(), "a segment")
    }

    #[track_caller]
    fn passes(&mut self, flags: u8, payload: &[u8]) -> Frame {
        let frame = self.with.send(flags, payload);
        assert!(!self.is_dropped(&frame).unwrap());
        frame
    }

    #[track_caller]
    fn is_held(&mut self, payload: &[u8]) -> Frame {
        let frame = self.with.send(PUSH, payload);
        assert!(self.is_dropped(&frame).unwrap());
        frame
    }

    fn hears(&mut self, len: usize) {
        self.with.answer(&vec![0; len]);
    }
}

fn only_the_start_of_a_turn_is_held_and_its_retransmission_gets_in() -> Result<()> {
    let mut twins = twins()?;
    for (v6, request) in [(false, GET), (true, GET), (false, b"*1\r\n$4\r\nPING\r\n")] {
        let mut talk = Talk::open(&mut twins, v6)?;
        let first = talk.passes(PUSH, request);
        talk.hears(1500);
        talk.passes(ACK, &[]);
        let [held, rest] = [talk.is_held(request), talk.is_held(b"more of it")];
        talk.passes(ACK, &[]);
        assert!(talk.is_dropped(&held)? && !talk.is_dropped(&first)?);
        assert!(!talk.twins.drops(Tier::P3, &held.bytes(), "the retransmission")?);
        assert!(!talk.is_dropped(&rest)? && !talk.is_dropped(&held)?);
        talk.hears(10);
        talk.is_held(request);
    }
    let counted = twins.kernel.counters.turns(SERVICE)?;
    assert_eq!(counted, twins.native.turn_counters(SERVICE));
    let p3 = counted.tiers[3];
    assert_eq!([p3.first, p3.admitted, p3.shed, p3.again], [3, 3, 6, 6]);
    assert_eq!(twins.kernel.counters.service(SERVICE)?.tiers.map(|it| it.shed), [0; 4]);
    Ok(())
}

fn an_abandoned_turn_is_never_admitted() -> Result<()> {
    let mut twins = twins()?;
    for (v6, goodbye) in [(false, FIN | ACK), (true, FIN | ACK), (false, RST)] {
        let mut talk = Talk::open(&mut twins, v6)?;
        talk.passes(PUSH, GET);
        talk.hears(100);
        let held = talk.is_held(GET);
        talk.twins.run(Tier::P0, &talk.with.send(goodbye, &[]).bytes())?;
        let (action, reply) = talk.twins.run(Tier::P3, &held.bytes())?;
        let tcp = &reply[if v6 { 54 } else { 34 }..];
        assert_eq!((action, tcp[13], &tcp[4..8]), (XDP_TX, RST, &held.ack.to_be_bytes()[..]));

        // Another connection with the same ports owes nothing to this one.
        let syn = Frame { seq: held.seq, ..talk.with.syn.clone() };
        for frame in [syn.clone(), syn.then(ACK, 0, 9, &[]), syn.then(PUSH, 0, 9, GET)] {
            assert_eq!(twins.run(Tier::P3, &frame.bytes())?.0, lab::wire::XDP_PASS);
        }
    }
    Ok(())
}

fn an_upload_is_not_cut_when_the_server_speaks() -> Result<()> {
    let mut twins = twins()?;
    let mut talk = Talk::open(&mut twins, false)?;
    talk.passes(PUSH, b"PUT / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 9999\r\n\r\n");
    talk.hears("HTTP/1.1 100 Continue\r\n\r\n".len());
    talk.passes(PUSH, GET);
    talk.hears(50);
    talk.passes(PUSH, b"more of the body");

    let mut talk = Talk::open(&mut twins, false)?;
    // Unpushed, then pushed in the middle of a long write, then lost and reordered.
    for flags in [ACK, PUSH, ACK] {
        talk.passes(flags, &[1; 1400]);
        talk.hears(50);
    }
    let late = talk.with.send(ACK, &[1; 1400]);
    talk.passes(PUSH, &[1; 700]);
    talk.hears(50);
    assert!(!talk.is_dropped(&late)?);
    talk.passes(PUSH, &[1; 300]);
    talk.hears(50);
    talk.is_held(&[1; 300]);
    Ok(())
}

fn tls_handshakes_tickets_and_key_updates_begin_no_turn() -> Result<()> {
    let mut twins = twins()?;
    let (hello, cipher, finished) = (record(22, 512), record(20, 1), record(23, 53));
    let flights = [
        vec![[&cipher[..], &finished].concat()],
        vec![finished.clone()],
        vec![[&cipher[..], &hello].concat(), finished.clone()],
    ];
    for flights in flights {
        let mut talk = Talk::open(&mut twins, false)?;
        for flight in [&hello].into_iter().chain(&flights) {
            talk.hears(2000);
            talk.passes(PUSH, flight);
        }
        // A ticket comes after the request's head, and another in its body.
        for len in [200, 900, 300] {
            talk.passes(PUSH, &record(23, len));
            talk.hears(if len == 300 { 27 } else { 255 });
        }
        // That was a key update. After a whole buffer, the server may say anything.
        for piece in record(23, 16_401).chunks(1400) {
            talk.passes(if piece.len() < 1400 { PUSH } else { ACK }, piece);
        }
        talk.hears(255);
        talk.passes(PUSH, &record(23, 40));
        talk.hears(100);
        talk.is_held(&record(23, 40));
    }

    let mut old = Talk::open(&mut twins, true)?;
    for flight in [hello, [record(22, 37), cipher, record(22, 40)].concat(), record(23, 90)] {
        old.passes(PUSH, &flight);
        old.hears(300);
    }
    old.is_held(&record(23, 90));
    Ok(())
}

fn an_older_connection_is_judged_after_one_whole_turn() -> Result<()> {
    let mut twins = twins()?;
    for tier in [Tier::P0, Tier::P3] {
        let with = Conversation::new(Frame::syn(false, PORT).marked(tier));
        let mut talk = Talk { twins: &mut twins, with };
        talk.passes(ACK, &[]);
        talk.hears(100);
        talk.passes(PUSH, GET);
        talk.hears(100);
        let second = talk.with.send(PUSH, GET);
        assert_eq!(talk.is_dropped(&second)?, tier == Tier::P3);
    }
    Ok(())
}

fn a_full_table_refuses_nothing_wrongly() -> Result<()> {
    let mut twins = Twins::new(&manual("shed = \"requests\"").replace("192.0.2.2", "10.0.0.0/8"))?;
    let connection = |number: u32| {
        let syn = Frame::syn(false, PORT).sent_by(IpAddr::from((10 << 24 | number).to_be_bytes()));
        Conversation::new(syn.marked(if number.is_multiple_of(2) { Tier::P1 } else { Tier::P3 }))
    };
    let mut early = Talk { twins: &mut twins, with: connection(1 << 23 | 1) };
    early.passes(PUSH, GET);
    early.hears(100);
    early.twins.run(Tier::P3, &early.with.send(PUSH, GET).bytes())?;
    let mut early = early.with;

    // The emulated machines are too slow for so many, and the table's size is not theirs to test.
    let count =
        if std::env::var_os("SHEDDER_IN_VM").is_some() { 20_000 } else { 5 * TURN_SLOTS / 4 };
    let mut held = [0; 2];
    for number in 0..count {
        let mut talk = connection(number as u32);
        let first = talk.send(PUSH, GET);
        talk.answer(b"ok");
        for frame in [first, talk.send(PUSH, GET)] {
            let action = twins.run(Tier::P1, &frame.bytes())?.0;
            held[number % 2] += usize::from(action != lab::wire::XDP_PASS);
        }
    }
    assert!(held[0] == 0 && (count / 4..count / 2).contains(&held[1]), "{held:?}");
    assert!(twins.kernel.counters.turns(SERVICE)?.untracked > 0);
    early.answer(b"ok");
    assert_eq!(twins.run(Tier::P1, &early.send(PUSH, GET).bytes())?.0, lab::wire::XDP_DROP);
    Ok(())
}
