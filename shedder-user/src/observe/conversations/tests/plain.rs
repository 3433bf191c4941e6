use shedder_common::{
    Tier,
    mptcp::Mptcp,
    packet::{FIN, RST, SYN},
    protocol::Side::{Client, Server},
};

use super::network::Network;
use crate::engine::request::RequestKind;

pub const GET: &[u8] = b"GET / HTTP/1.1\r\nHost: example.com\r\nAccept: */*\r\n\r\n";
pub const OK: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

#[test]
fn an_answer_is_timed_to_its_first_byte_its_body_and_its_last_byte() {
    let mut net = Network::new();
    let it = &mut net.connect();
    net.wait(200);
    net.exchange(it, GET, 3, b"HTTP/1.1 103 Early Hints\r\n\r\n");
    let head = b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\n";
    for (gap, part) in [(300, &head[..]), (40, b"a"), (5, b"b"), (6, b"c")] {
        net.wait(gap);
        net.server(it, part);
    }
    net.exchange(it, GET, 7, OK);
    net.exchange(it, GET, 1, b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\n\r\n");
    let story =
        "First Answered+303 Streaming+40 Completed+11 Asked Answered+7 Asked Answered+1 Failed+0";
    assert_eq!(net.story(), story);

    net.exchange(it, GET, 2, b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n");
    net.wait(900);
    net.send(it, Server, FIN, &[]);
    assert_eq!(net.story(), "Asked Answered+2 Streaming+0 Completed+900");
}

#[test]
fn a_transaction_waits_for_the_server_only_while_its_client_is_prompt() {
    let mut net = Network::new();
    let it = &mut net.connect();
    let (query, open, idle) = (b"Q\0\0\0\x06;\0", b"Z\0\0\0\x05T", b"Z\0\0\0\x05I");
    net.exchange(it, b"\0\0\0\x09\0\x03\0\0\0", 50, idle);
    for (pause, story) in [
        (10, "First Answered+1 Completed+440"),
        (60, "Asked Answered+1 Streaming+320 Completed+270"),
        (5000, "Asked Answered+1 Streaming+0 Completed+15410"),
    ] {
        net.exchange(it, query, 1, open);
        for answer in [open, open, idle] {
            net.wait(pause);
            net.exchange(it, query, if answer == idle { 10 } else { 200 }, answer);
        }
        assert_eq!(net.story(), story);
    }
}

#[test]
fn pongs_are_no_requests_on_a_new_websocket_or_an_older_one() {
    let mut net = Network::answering();
    let (new, older) = (&mut net.connect(), &mut net.older(80));
    net.exchange(new, GET, 1, b"HTTP/1.1 101 Switching Protocols\r\n\r\n");
    assert_eq!(net.story(), "First Answered+1");
    for _ in 0..10 {
        for it in [&mut *new, &mut *older] {
            net.server(it, b"\x89\x02hi");
            net.wait(1);
            net.client(it, b"\x8a\x82maskhi");
        }
        net.wait(1000);
    }
    assert_eq!(net.story(), "");
}

#[test]
fn http_2_after_an_upgrade_is_timed_from_its_second_stream() {
    let mut net = Network::answering();
    let it = &mut net.connect();
    let headers = |stream| [0, 0, 1, 1, 5, 0, 0, 0, stream, 0x88];
    net.exchange(it, GET, 1, b"HTTP/1.1 101 Switching Protocols\r\n\r\n");
    assert_eq!(net.story(), "First Answered+1");
    net.exchange(it, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 2, &headers(1));
    net.exchange(it, &headers(3), 3, &headers(3));
    net.exchange(it, &headers(5), 4, &headers(5));
    assert_eq!(net.story(), "Asked Answered+4");
}

#[test]
fn a_request_has_its_port_and_tier_and_other_ports_have_none() {
    let mut net = Network::new();
    for port in [80, 81, 9000] {
        let it = net.older(port);
        let it = &mut net.accept(it);
        net.client(it, GET);
    }
    let asked = |tier, port, observed| RequestKind::Asked {
        tier,
        port,
        weight: 1.0,
        first: true,
        observed,
    };
    let events = net.take().events;
    assert_ne!(events[0].id, events[1].id);
    let kinds: Vec<_> = events.iter().map(|event| event.kind).collect();
    assert_eq!(kinds, [asked(Tier::P1, 80, false), asked(Tier::P2, 9000, true)]);
}

#[test]
fn a_greeting_is_no_answer_and_a_goodbye_no_request() {
    let mut net = Network::answering();
    let it = &mut net.connect();
    net.server(it, b"220 ready\r\n");
    net.wait(100);
    net.exchange(it, b"NOOP\r\n", 30, b"250 ok\r\n");
    net.client(it, b"QUIT\r\n");
    net.wait(1);
    net.send(it, Client, FIN, &[]);
    net.send(it, Server, FIN, &[]);
    assert_eq!(net.story(), "First Answered+30 Asked Forgotten+1");
}

#[test]
fn retransmissions_are_neither_requests_nor_answers() {
    let mut net = Network::new();
    let it = &mut net.connect();
    let (mut asking_again, mut answering_again) = (it.clone(), it.clone());
    net.client(it, GET);
    net.wait(200);
    net.client(&mut asking_again.clone(), GET);
    net.server(it, OK);
    net.client(&mut asking_again, GET);
    net.client(it, GET);
    net.wait(50);
    net.server(&mut answering_again, OK);
    net.wait(50);
    net.server(it, OK);
    assert_eq!(net.story(), "First Answered+200 Asked Answered+100");
}

#[test]
fn an_upload_waits_from_its_last_piece_and_100_continue_is_no_answer() {
    let mut net = Network::answering();
    for is_http in [true, false] {
        let it = &mut net.connect();
        if is_http {
            let head = b"PUT / HTTP/1.1\r\nContent-Length: 2800000\r\n\r\n";
            net.exchange(it, head, 1, b"HTTP/1.1 100 Continue\r\n\r\n");
        }
        for _ in 0..2000 {
            net.wait(if is_http { 1 } else { 0 });
            net.client(it, &[7; 1400]);
        }
        net.wait(100);
        net.server(it, OK);
        let story = net.story().replace("Continued+0 ", "");
        assert_eq!(story, "First Answered+100");
    }
}

#[test]
fn the_rest_of_an_upload_that_was_answered_early_is_no_request() {
    let mut net = Network::new();
    let it = &mut net.connect();
    net.exchange(it, b"PUT / HTTP/1.1\r\nContent-Length: 2800\r\n\r\n", 1, OK);
    net.client_crossing(it, OK.len(), &[7; 1400]);
    net.wait(50);
    net.client(it, &[7; 1400]);
    assert_eq!(net.story(), "First Answered+0");
}

#[test]
fn either_side_may_leave_before_the_answer() {
    for (leaver, flags, story) in [
        (Client, FIN, "First GaveUp+900 Answered+100"),
        (Client, RST, "First GaveUp+900 Forgotten+0"),
        (Server, FIN, "First Closed+900"),
        (Server, RST, "First Closed+900"),
    ] {
        let mut net = Network::new();
        let it = &mut net.connect();
        net.client(it, GET);
        net.wait(900);
        net.send(it, leaver, flags, &[]);
        net.wait(100);
        net.server(it, OK);
        assert_eq!(net.story(), story);
    }
}

#[test]
fn an_older_connection_is_timed_after_one_whole_exchange() {
    let mut net = Network::new();
    let it = &mut net.older(80);
    (0..2).for_each(|_| net.exchange(it, GET, 10, OK));
    net.exchange(it, GET, 20, OK);
    assert_eq!(net.story(), "Asked Answered+20");
}

#[test]
fn data_that_does_not_acknowledge_the_syn_ack_is_no_request() {
    let mut net = Network::new();
    let it = &mut net.older(80);
    net.send(it, Server, SYN, &[]);
    net.client_crossing(it, 1, GET);
    assert_eq!(net.story(), "");
}

#[test]
fn an_answer_that_went_unseen_is_never_a_slow_one() {
    let mut net = Network::new();
    // It left by another interface.
    let it = &mut net.connect();
    net.client(it, GET);
    it.next[1] += 100;
    net.wait(5);
    net.client(it, &[]);
    assert_eq!(net.story(), "First Forgotten+5");

    // The ring had no room for it, nor for the next request.
    let it = &mut net.connect();
    net.client(it, GET);
    net.wait(20);
    net.server(it, OK);
    net.client(it, GET);
    net.ring.clear();
    net.wait(1);
    net.server(it, OK);
    net.client(it, GET);
    net.wait(1);
    net.conversations.forget_all(net.now());
    net.server(it, OK);
    net.exchange(it, GET, 3, OK);
    assert_eq!(net.story(), "First Forgotten+22 Asked Answered+3");
}

#[test]
fn a_request_is_forgotten_when_its_tuple_is_used_again_or_it_is_too_old() {
    let mut net = Network::new();
    let mut it = net.connect();
    net.client(&mut it, GET);
    net.wait(10);
    it.next = [5, 5];
    let it = &mut net.accept(it);
    net.client(it, GET);
    net.wait(24_000);
    assert_eq!(net.story(), "First Forgotten+10 First");
    net.wait(5_000);
    assert_eq!(net.story(), "Forgotten+0");
    net.server(it, OK);
    assert_eq!(net.story(), "");
}

#[test]
fn connections_that_do_not_take_turns_are_counted_and_not_timed() {
    let mut net = Network::answering();
    assert_eq!(net.take().untimed_share, None);
    let (orderly, garbled, pipelined) =
        (&mut net.connect(), &mut net.connect(), &mut net.connect());
    net.exchange(garbled, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 1, &[0; 9]);
    assert_eq!(net.story(), "");
    for _ in 0..100 {
        net.take();
        net.exchange(garbled, &[9; 60], 1, &[9; 60]);
        net.client(pipelined, &[9; 60]);
        net.wait(5);
        net.exchange(pipelined, &[9; 60], 1, OK);
        net.exchange(orderly, GET, 2, OK);
    }
    assert_eq!(net.story(), "Asked Answered+2");
    let share = net.take().untimed_share.unwrap();
    assert!((share - 2.0 / 3.0).abs() < 0.02, "{share}");
    net.wait(30_000);
    assert_eq!(net.take().untimed_share, None);
}

#[test]
fn mptcp_is_timed_until_a_connection_adds_a_path() {
    let mut net = Network::new();
    let mut connect = |option| {
        let mut it = net.older(80);
        it.option = option;
        it
    };
    let (it, path, plain) =
        (connect(Mptcp(12)), connect(Mptcp::JOIN_SYN_ACK), connect(Mptcp::ABSENT));
    let (it, plain) = (&mut net.accept(it), &mut net.accept(plain));
    net.exchange(it, GET, 10, OK);
    net.client(it, GET);
    net.wait(5);
    net.accept(path);
    net.exchange(it, GET, 10, OK);
    net.exchange(it, GET, 10, OK);
    net.exchange(plain, GET, 20, OK);
    assert_eq!(net.story(), "First Answered+10 Asked Forgotten+5 First Answered+20");
}
