use std::collections::HashSet;

use shedder_common::{packet::FIN, protocol::Side};

use super::{
    network::{Connection, MILLI, Network},
    plain::{GET, OK},
};
use crate::engine::request::RequestKind;

/// Makes requests for a second, on the connections of `pool` or else on new ones. Returns the
/// weight of those that were timed, each of which must have been answered.
fn one_second(net: &mut Network, rate: u64, pool: &mut [Connection]) -> f32 {
    for index in 0..rate as usize {
        net.wait_nanos(1000 * MILLI / rate);
        if let Some(index) = index.checked_rem(pool.len()) {
            net.exchange(&mut pool[index], GET, 0, OK);
        } else {
            let it = &mut net.connect();
            net.exchange(it, GET, 0, OK);
            net.send(it, Side::Server, FIN, &[]);
        }
    }
    let (mut open, mut sum) = (HashSet::new(), 0.0);
    for event in net.take().events {
        match event.kind {
            RequestKind::Asked { weight, .. } if open.insert(event.id) => sum += weight,
            RequestKind::Answered if open.contains(&event.id) => {}
            RequestKind::Completed if open.remove(&event.id) => {}
            _ => panic!("{event:?}"),
        }
    }
    assert_eq!(open.len(), 0);
    sum
}

#[test]
fn any_load_gives_a_bounded_sample_whose_weights_add_up() {
    for kept_alive in [0, 1, 500] {
        let mut net = Network::new();
        let pool = &mut (0..kept_alive).map(|_| net.connect()).collect::<Vec<_>>();
        for rate in [400, 4_000, 100_000, 400] {
            net.events_made = 0;
            one_second(&mut net, rate, pool);
            assert!(net.events_made < 9_000, "{} events on the way to {rate}", net.events_made);
            net.events_made = 0;
            let estimate = one_second(&mut net, rate, pool) / rate as f32;
            assert!((0.9..1.1).contains(&estimate), "{estimate} of {rate} on {kept_alive}");
            assert!((780..=4_200).contains(&net.events_made), "{} at {rate}", net.events_made);
        }
    }
}

#[test]
fn more_requests_at_once_than_the_budget_allows_leave_none_open() {
    let mut net = Network::answering();
    let mut pool: Vec<_> = (0..5_000).map(|_| net.connect()).collect();
    for _ in 0..20 {
        pool.iter_mut().for_each(|it| net.client(it, &[7; 1400]));
        net.wait(30);
    }
    pool.iter_mut().for_each(|it| net.server(it, OK));
    let mut open = HashSet::new();
    let events = net.take().events;
    for event in &events {
        assert!(match event.kind {
            RequestKind::Asked { .. } => open.insert(event.id),
            RequestKind::Continued | RequestKind::Answered => open.contains(&event.id),
            _ => open.remove(&event.id),
        });
    }
    assert!(open.is_empty() && (1_600..20_000).contains(&events.len()), "{}", events.len());
}
