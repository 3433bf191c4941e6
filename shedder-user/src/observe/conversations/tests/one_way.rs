//! Ports that answer nothing or little, and how others are told from them.

use shedder_common::{
    packet::{FIN, RST},
    protocol::Side::{Client, Server},
};

use super::{
    encrypted::{ANSWER, CHANGE, CLOSE_NOTIFY, FINISHED, REQUEST, TICKET, greeted, tls},
    network::{Connection, Network},
    plain::{GET, OK},
};

const LINE: &[u8] = b"servers.web-1.cpu.load.one-minute 0.42 1700000000\n";

fn close(net: &mut Network, it: &mut Connection) {
    net.send(it, Client, FIN, &[]);
    net.send(it, Server, FIN, &[]);
}

/// Connections that each send this, and close 100 ms later.
fn write(net: &mut Network, connections: usize, line: &[u8]) {
    let mut all: Vec<_> = (0..connections).map(|_| net.connect()).collect();
    all.iter_mut().for_each(|it| net.client(it, line));
    net.wait(100);
    all.iter_mut().for_each(|it| close(net, it));
}

fn ask(net: &mut Network, times: usize) {
    let it = &mut net.connect();
    (0..times).for_each(|_| net.exchange(it, LINE, 1, b"ok\n"));
}

#[track_caller]
fn assert_untimed(net: &mut Network) {
    let requests = net.take();
    // Nor is the port taken for one of HTTP/2.
    assert_eq!((requests.events, requests.untimed_share), (vec![], Some(0.0)));
}

#[test]
fn lines_that_nobody_answers_are_no_requests_however_many() {
    for line in [LINE, b"up 1\n", b"GET /index.html 200 0.003\n", b"POST /login 302\r\n"] {
        let mut net = Network::new();
        for connections in [5, 5, 50, 50] {
            write(&mut net, connections, line);
        }
        assert_untimed(&mut net);
    }
}

#[test]
fn nor_are_they_on_connections_that_stay_open() {
    let mut net = Network::new();
    let mut all: Vec<_> = (0..50).map(|_| net.connect()).collect();
    for gap in [30_000, 1000, 1000, 100, 100, 100] {
        net.wait(gap);
        all.iter_mut().for_each(|it| net.client(it, LINE));
    }
    assert_untimed(&mut net);
}

#[test]
fn nor_under_tls_whose_handshakes_and_tickets_answer_nothing() {
    for (tickets, is_hasty) in [(0, true), (1, false), (2, false), (2, true)] {
        let mut net = Network::new();
        for round in 0..50 {
            let it = &mut greeted(&mut net);
            let mut flights = [(Server, vec![TICKET; tickets]), (Client, vec![REQUEST])];
            flights.rotate_left(is_hasty.into());
            net.client(it, &tls(&[CHANGE, FINISHED]));
            flights.iter().for_each(|(side, records)| net.send(it, *side, 0, &tls(records)));
            net.wait(100);
            net.client(it, &tls(&[CLOSE_NOTIFY]));
            // A client that has not read its tickets closes with a reset.
            net.send(it, Client, if round % 2 == 0 { RST } else { FIN }, &[]);
            net.server(it, &tls(&[CLOSE_NOTIFY]));
        }
        assert_untimed(&mut net);
    }
}

#[test]
fn a_lone_ticket_after_the_first_line_does_not_make_requests_of_the_next() {
    let mut net = Network::new();
    for connections in [50, 50, 500] {
        let mut all: Vec<_> = (0..connections).map(|_| greeted(&mut net)).collect();
        for it in &mut all {
            net.exchange(it, &tls(&[CHANGE, FINISHED, REQUEST]), 0, &tls(&[TICKET]));
        }
        for _ in 0..2 {
            net.wait(1000);
            all.iter_mut().for_each(|it| net.client(it, &tls(&[REQUEST])));
        }
        all.iter_mut().for_each(|it| close(&mut net, it));
        // The first few cannot be told from clients that were answered.
        assert!(net.take().events.is_empty() || connections == 50);
    }
}

#[test]
fn a_minority_that_is_answered_does_not_speak_for_the_rest() {
    let mut net = Network::new();
    // It even comes first.
    (0..10).for_each(|_| ask(&mut net, 1));
    write(&mut net, 10, LINE);
    let talkative = &mut net.connect();
    for _ in 0..100 {
        ask(&mut net, 3);
        (0..20).for_each(|_| net.exchange(talkative, LINE, 1, b"ok\n"));
        (0..20).for_each(|_| {
            let it = &mut net.connect();
            net.exchange(it, GET, 0, OK);
        });
        net.take();
        write(&mut net, 4, LINE);
        assert_untimed(&mut net);
    }
    net.exchange(talkative, LINE, 7, b"ok\n");
    assert_eq!(net.story(), "Asked Answered+7");
}

#[test]
fn an_answered_login_does_not_make_requests_of_what_follows() {
    let mut net = Network::new();
    for _ in 0..50 {
        let it = &mut net.connect();
        net.exchange(it, b"CONNECT sensor-7", 1, b"ok");
        net.client(it, LINE);
        net.wait(100);
        close(&mut net, it);
    }
    assert_untimed(&mut net);
}

#[test]
fn writers_that_were_taken_for_askers_are_let_go() {
    let mut net = Network::answering();
    let it = &mut net.connect();
    net.client(it, LINE);
    net.wait(100);
    net.client(it, LINE);
    assert_eq!(net.story(), "First Forgotten+100");
}

#[test]
fn http_is_timed_before_anything_is_answered() {
    let post = b"POST /orders HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}";
    for request in [GET, post, b"HEAD / HTTP/1.0\r\n\r\n"] {
        let mut net = Network::new();
        write(&mut net, 100, LINE);
        let it = &mut net.connect();
        net.client(it, b"PROXY TCP4 192.0.2.7 192.0.2.1 40000 80\r\n");
        net.client(it, request);
        net.wait(900);
        close(&mut net, it);
        assert_eq!(net.story(), "First GaveUp+900 Closed+0");
    }
}

#[test]
fn other_protocols_are_timed_after_a_few_answers() {
    let (request, answer) = (tls(&[REQUEST]), tls(&[ANSWER]));
    for (ask, answer) in [(&b"get the-key-of-a-page\r\n"[..], &b"END\r\n"[..]), (&request, &answer)]
    {
        for (connections, turns, story) in [(1, 5, "Asked Answered+9"), (4, 1, "First Answered+9")]
        {
            let mut net = Network::new();
            for _ in 0..connections {
                let it = &mut net.connect();
                (0..turns).for_each(|_| net.exchange(it, ask, 9, answer));
                net.client(it, b"QUIT");
                net.send(it, Client, FIN, &[]);
            }
            assert!(net.story().contains(story));
        }
    }
}

#[test]
fn a_collapse_does_not_undo_what_a_port_has_shown() {
    let mut net = Network::new();
    (0..150).for_each(|_| ask(&mut net, 1));
    (0..15).for_each(|_| write(&mut net, 100, LINE));
    net.take();
    write(&mut net, 1, LINE);
    assert_eq!(net.story(), "First GaveUp+100 Closed+0");
}

#[test]
fn connections_that_have_gone_quiet_take_no_more_memory() {
    let mut net = Network::new();
    (0..500).for_each(|_| ask(&mut net, 1));
    assert!(net.conversations.awake() > 100);
    net.wait(3000);
    assert_eq!(net.conversations.awake(), 0);
}

#[test]
fn a_login_is_remembered_through_a_long_quiet() {
    let mut net = Network::new();
    let mut all: Vec<_> = (0..50).map(|_| net.connect()).collect();
    all.iter_mut().for_each(|it| net.exchange(it, LINE, 1, b"ok\n"));
    for gap in [10_000, 10_000, 10_000] {
        net.wait(gap);
        all.iter_mut().for_each(|it| net.client(it, LINE));
    }
    net.take();
    write(&mut net, 5, LINE);
    assert_eq!(net.take().events, vec![]);
}
