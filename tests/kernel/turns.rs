//! Where turns begin and what becomes of them, frame by frame: the loaded programs beside the native
//! logic.

use std::net::IpAddr;

use anyhow::Result;
use lab::{
    conversation::{Conversation, record},
    frame::Frame,
    transcript::{PROTOCOLS, Transcript},
    wire::XDP_TX,
};
use shedder_common::{
    Tier,
    connection::CONNECTION_SLOTS,
    packet::{ACK, FIN, PSH, RST},
    protocol::Side,
    rules::ServiceId,
};

use crate::rig::{PORT, Twins, manual};

crate::tests![
    only_the_start_of_a_turn_is_held_and_its_retransmission_gets_in,
    an_abandoned_turn_is_never_admitted,
    an_upload_is_not_cut_when_the_server_speaks,
    tls_handshakes_tickets_and_key_updates_begin_no_turn,
    an_older_connection_is_judged_after_one_whole_exchange,
    a_full_table_refuses_nothing_wrongly,
    every_reader_finds_in_the_kernel_what_it_finds_natively,
];

const GET: &[u8] = b"GET / HTTP/1.1\r\nHost: example.com\r\n\r\n";
const OK: &[u8] = b"HTTP/1.1 204 No Content\r\n\r\n";
const PUSH: u8 = PSH | ACK;
const SERVICE: ServiceId = ServiceId::from_bits(0);

fn twins() -> Result<Twins> {
    Twins::tracking(&manual("shed = \"requests\""))
}

/// A P3 connection, admitted before everything but P0 began to be shed.
struct Talk<'a> {
    twins: &'a mut Twins,
    with: Conversation,
}

impl<'a> Talk<'a> {
    fn open(twins: &'a mut Twins, v6: bool) -> Result<Self> {
        let with = Conversation::new(Frame::syn(v6, PORT).marked(Tier::P3));
        let [syn, syn_ack, ack] = with.handshake().map(|frame| frame.bytes());
        assert!(!twins.drops(Tier::P3, &syn, "the SYN")?);
        twins.track(Side::Server, &syn_ack)?;
        assert!(!twins.drops(Tier::P3, &ack, "the handshake's end")?);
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

    fn hears(&mut self, answer: &[u8]) {
        self.twins.track(Side::Server, &self.with.answer(answer).bytes()).unwrap();
    }
}

fn only_the_start_of_a_turn_is_held_and_its_retransmission_gets_in() -> Result<()> {
    let mut twins = twins()?;
    let redis = (false, &b"*1\r\n$4\r\nPING\r\n"[..], &b"+PONG\r\n"[..]);
    for (v6, request, answer) in [(false, GET, OK), (true, GET, OK), redis] {
        let mut talk = Talk::open(&mut twins, v6)?;
        let first = talk.passes(PUSH, request);
        talk.hears(answer);
        talk.passes(ACK, &[]);
        let [held, rest] = [talk.is_held(request), talk.is_held(request)];
        talk.passes(ACK, &[]);
        assert!(talk.is_dropped(&held)? && !talk.is_dropped(&first)?);
        assert!(!talk.twins.drops(Tier::P3, &held.bytes(), "the retransmission")?);
        assert!(!talk.is_dropped(&rest)? && !talk.is_dropped(&held)?);
        talk.hears(&answer.repeat(2));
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
        talk.hears(OK);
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
    talk.hears(b"HTTP/1.1 100 Continue\r\n\r\n");
    talk.passes(PUSH, GET);
    talk.hears(OK);
    talk.passes(PUSH, b"more of the body");

    let mut talk = Talk::open(&mut twins, false)?;
    // Unpushed, then pushed in the middle of a long write, then lost and reordered.
    for flags in [ACK, PUSH, ACK] {
        talk.passes(flags, &[1; 1400]);
        talk.hears(OK);
    }
    let late = talk.with.send(ACK, &[1; 1400]);
    talk.passes(PUSH, &[1; 700]);
    talk.hears(OK);
    assert!(!talk.is_dropped(&late)?);
    talk.passes(PUSH, &[1; 300]);
    talk.hears(OK);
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
        talk.passes(PUSH, &hello);
        for flight in &flights {
            talk.hears(&record(22, 900));
            talk.passes(PUSH, flight);
        }
        // A ticket comes after the request's head, and another in its body.
        for len in [200, 900, 300] {
            talk.passes(PUSH, &record(23, len));
            talk.hears(&record(23, if len == 300 { 22 } else { 250 }));
        }
        // That was a key update. After a whole buffer, the server may say anything.
        for piece in record(23, 16_401).chunks(1400) {
            talk.passes(if piece.len() < 1400 { PUSH } else { ACK }, piece);
        }
        talk.hears(&record(23, 250));
        talk.passes(PUSH, &record(23, 40));
        talk.hears(&record(23, 100));
        talk.is_held(&record(23, 40));
    }

    let mut old = Talk::open(&mut twins, true)?;
    let finished = [record(22, 37), cipher, record(22, 40)].concat();
    for (flight, kind) in [(hello, 22), (finished, 22), (record(23, 90), 23)] {
        old.passes(PUSH, &flight);
        old.hears(&record(kind, 300));
    }
    old.is_held(&record(23, 90));
    Ok(())
}

fn an_older_connection_is_judged_after_one_whole_exchange() -> Result<()> {
    let mut twins = twins()?;
    for tier in [Tier::P0, Tier::P3] {
        let with = Conversation::new(Frame::syn(false, PORT).marked(tier));
        let mut talk = Talk { twins: &mut twins, with };
        for _ in 0..2 {
            talk.passes(PUSH, GET);
            talk.hears(OK);
        }
        let third = talk.with.send(PUSH, GET);
        assert_eq!(talk.is_dropped(&third)?, tier == Tier::P3);
    }
    Ok(())
}

fn a_full_table_refuses_nothing_wrongly() -> Result<()> {
    let mut twins =
        Twins::tracking(&manual("shed = \"requests\"").replace("192.0.2.2", "10.0.0.0/8"))?;
    let connection = |number: u32| {
        let syn = Frame::syn(false, PORT).sent_by(IpAddr::from((10 << 24 | number).to_be_bytes()));
        Conversation::new(syn.marked(if number.is_multiple_of(2) { Tier::P1 } else { Tier::P3 }))
    };
    let mut early = Talk { twins: &mut twins, with: connection(1 << 23 | 1) };
    early.hears(OK);
    early.passes(PUSH, GET);
    let mut early = early.with;

    // The emulated machines are too slow for so many, and the table's size is not theirs to test.
    let count =
        if std::env::var_os("SHEDDER_IN_VM").is_some() { 20_000 } else { 5 * CONNECTION_SLOTS / 4 };
    let mut held = [0; 2];
    for number in 0..count {
        let mut talk = connection(number as u32);
        twins.track(Side::Server, &talk.answer(OK).bytes())?;
        twins.track(Side::Client, &talk.send(PUSH, GET).bytes())?;
        twins.track(Side::Server, &talk.answer(OK).bytes())?;
        let action = twins.run(Tier::P1, &talk.send(PUSH, GET).bytes())?.0;
        held[number % 2] += usize::from(action != lab::wire::XDP_PASS);
    }
    assert!(held[0] == 0 && (count / 4..count / 2).contains(&held[1]), "{held:?}");
    assert!(twins.kernel.counters.turns(SERVICE)?.untracked > 0);
    twins.track(Side::Server, &early.answer(OK).bytes())?;
    assert_eq!(twins.run(Tier::P1, &early.send(PUSH, GET).bytes())?.0, lab::wire::XDP_DROP);
    Ok(())
}

fn every_reader_finds_in_the_kernel_what_it_finds_natively() -> Result<()> {
    let (mut twins, mut random) = (twins()?, fastrand::Rng::with_seed(1));
    for ((name, write), seed) in PROTOCOLS.into_iter().cycle().zip(0..30) {
        let Talk { twins, mut with } = Talk::open(&mut twins, seed % 5 == 0)?;
        let mut events = 0;
        for (side, bytes) in Transcript::new(write, seed / 6).messages {
            for piece in bytes.chunks(random.usize(60..600)) {
                let frame =
                    if side == Side::Client { with.send(PUSH, piece) } else { with.answer(piece) };
                let [in_kernel, natively] = twins.track(side, &frame.bytes())?;
                assert_eq!(in_kernel, natively, "{name}, seed {seed}");
                events += in_kernel.len();
            }
        }
        assert!(events >= 10, "{name}: {events}");
    }
    Ok(())
}
