use shedder_common::{packet::FIN, protocol::Side};

use super::network::{Connection, Network};

pub const CHANGE: (u8, u16) = (20, 1);
const HELLO: (u8, u16) = (22, 512);
const FINISHED_1_2: (u8, u16) = (22, 40);
pub const FINISHED: (u8, u16) = (23, 69);
pub const TICKET: (u8, u16) = (23, 282);
pub const REQUEST: (u8, u16) = (23, 90);
pub const ANSWER: (u8, u16) = (23, 170);
pub const CLOSE_NOTIFY: (u8, u16) = (23, 19);

/// Records of these kinds and lengths.
pub fn tls(records: &[(u8, u16)]) -> Vec<u8> {
    let record = |&(kind, len): &(u8, u16)| {
        // It starts as a ClientHello would.
        let body = [1, 0, 0, 0, 3, 3].into_iter().chain(std::iter::repeat(0xa5)).take(len.into());
        [kind, 3, 3].into_iter().chain(len.to_be_bytes()).chain(body)
    };
    records.iter().flat_map(record).collect()
}

/// A connection in TLS 1.3, on which the client's Finished is next.
pub fn greeted(net: &mut Network) -> Connection {
    let mut it = net.connect();
    net.exchange(&mut it, &tls(&[HELLO]), 40, &tls(&[(22, 122), CHANGE, (23, 23), (23, 900)]));
    it
}

/// The request comes with Finished, and the tickets only after it.
fn hasty(net: &mut Network, tickets: usize, answer: (u8, u16)) -> String {
    let it = &mut greeted(net);
    net.client(it, &tls(&[CHANGE, FINISHED, REQUEST]));
    (0..tickets).for_each(|_| net.server(it, &tls(&[TICKET])));
    net.wait(300);
    net.server(it, &tls(&[answer]));
    net.story()
}

#[test]
fn a_tls_1_2_handshake_is_no_request_even_with_a_false_start() {
    let mut net = Network::answering();
    for is_false_start in [false, true] {
        let it = &mut net.connect();
        net.exchange(it, &tls(&[HELLO]), 40, &tls(&[(22, 90), (22, 900), (22, 300), (22, 4)]));
        net.client(it, &tls(&[(22, 37), CHANGE, FINISHED_1_2]));
        let mut flights =
            [(Side::Server, vec![(22, 200), CHANGE, FINISHED_1_2]), (Side::Client, vec![REQUEST])];
        flights.rotate_left(is_false_start.into());
        flights.iter().for_each(|(side, records)| net.send(it, *side, 0, &tls(records)));
        net.wait(300);
        net.server(it, &tls(&[ANSWER]));
        net.client(it, &tls(&[(21, 26)]));
        assert_eq!(net.story(), "First Answered+300");
    }
}

#[test]
fn tickets_that_come_unasked_are_known_at_once() {
    let mut net = Network::answering();
    let it = &mut greeted(&mut net);
    net.exchange(it, &tls(&[CHANGE, FINISHED]), 1, &tls(&[TICKET]));
    net.client_crossing(it, tls(&[TICKET]).len(), &tls(&[REQUEST]));
    net.server(it, &tls(&[TICKET]));
    net.wait(300);
    net.server(it, &tls(&[ANSWER]));
    // Past the first answer, nothing is a ticket.
    net.exchange(it, &tls(&[REQUEST]), 20, &tls(&[TICKET]));
    net.client(it, &tls(&[CLOSE_NOTIFY]));
    assert_eq!(net.story(), "First Answered+300 Asked Answered+20");
    assert_eq!(hasty(&mut net, 2, ANSWER), "First Answered+300");
}

#[test]
fn until_tickets_are_learnt_a_first_request_is_left_unjudged() {
    for (tickets, lessons) in [(0, 4), (1, 2), (2, 2)] {
        let mut net = Network::answering();
        for _ in 0..lessons {
            assert!(hasty(&mut net, tickets, ANSWER).starts_with("First Forgotten"));
        }
        assert_eq!(hasty(&mut net, tickets, ANSWER), "First Answered+300");
    }
}

#[test]
fn an_answer_as_long_as_a_ticket_is_known_once_there_have_been_too_many() {
    let mut net = Network::answering();
    (0..2).for_each(|_| _ = hasty(&mut net, 2, ANSWER));
    assert_eq!(hasty(&mut net, 4, TICKET), "First Answered+300");
}

#[test]
fn answers_whose_head_comes_long_before_the_rest_are_noticed() {
    for (gap, is_noticed) in [(1, false), (50, true)] {
        let mut net = Network::answering();
        let it = &mut greeted(&mut net);
        net.exchange(it, &tls(&[CHANGE, FINISHED]), 1, &tls(&[TICKET]));
        for _ in 0..50 {
            net.exchange(it, &tls(&[REQUEST]), 1, &tls(&[ANSWER]));
            net.wait(gap);
            net.server(it, &tls(&[(23, 900)]));
        }
        assert_eq!(net.take().answers_in_parts, is_noticed);
    }
}

#[test]
fn a_missed_request_does_not_make_its_answer_pass_for_a_ticket() {
    let mut net = Network::answering();
    (0..4).for_each(|_| _ = hasty(&mut net, 0, ANSWER));
    // A certificate and Finished in one record hide where the handshake ends.
    let it = &mut greeted(&mut net);
    net.exchange(it, &tls(&[CHANGE, (23, 1200), REQUEST]), 10, &tls(&[ANSWER]));
    assert_eq!(hasty(&mut net, 0, ANSWER), "First Answered+300");
}

#[test]
fn an_alert_is_a_goodbye_from_either_side() {
    let mut net = Network::answering();
    let it = &mut greeted(&mut net);
    net.client(it, &tls(&[CHANGE, FINISHED, REQUEST]));
    net.wait(900);
    net.client(it, &tls(&[CLOSE_NOTIFY]));
    net.send(it, Side::Client, FIN, &[]);
    net.wait(10);
    net.server(it, &tls(&[CLOSE_NOTIFY]));
    assert_eq!(net.story(), "First GaveUp+900 Closed+10");
}

#[test]
fn http_2_is_known_by_its_acknowledgement_of_settings() {
    let mut net = Network::answering();
    let it = &mut greeted(&mut net);
    net.exchange(it, &tls(&[CHANGE, FINISHED, (23, 41), REQUEST]), 1, &tls(&[(23, 57)]));
    net.client(it, &tls(&[(23, 26)]));
    net.take();
    net.server(it, &tls(&[ANSWER]));
    net.exchange(it, &tls(&[REQUEST]), 10, &tls(&[ANSWER]));
    let requests = net.take();
    assert_eq!((requests.events, requests.untimed_share), (vec![], Some(1.0)));
}
