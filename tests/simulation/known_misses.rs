//! Where the law is known to be wrong. Each case asserts
//! the miss, so that a law which does better has to say so here.

use crate::{
    host::run,
    scenario::{Order, Queue, Scenario},
};

#[test]
fn a_pool_inside_the_server_collapses_unseen() {
    let outcome = run(
        &Scenario { queue: Queue::Inside, ..Scenario::spike(400.0, 10, 4.0, 3.0..9.0, 9.0) },
        1,
    );
    assert!(outcome.served(5..9, 0) < 0.05 && outcome.refused(0..9) == 0.0);
}

#[test]
fn load_over_kept_alive_connections_is_not_held() {
    let spike = Scenario::spike(400.0, 10, 4.0, 3.0..9.0, 9.0);
    let outcome = run(&Scenario { queue: Queue::Inside, kept_alive: true, ..spike }, 1);
    assert!(outcome.served(5..9, 0) < 0.05);
}

#[test]
fn a_pause_of_all_workers_is_taken_for_overload() {
    let stalls = std::iter::once(3.0..4.5).collect();
    let outcome = run(&Scenario { stalls, ..Scenario::steady(400.0, 10, 0.6, 10.0) }, 1);
    assert!(outcome.refused_share(3..10) > 0.02);
}

#[test]
fn one_stuck_listener_sheds_the_healthy_ones() {
    let scenario = || Scenario { listeners: (4, 3.0), ..Scenario::steady(400.0, 10, 0.3, 12.0) };
    let [with, without] = [scenario(), scenario().unprotected()].map(|it| run(&it, 1));
    assert!(with.served(6..12, 2) < 0.1 && without.served(6..12, 2) > 0.7);
}

#[test]
fn a_costly_p3_hurts_p0_as_the_spike_begins() {
    let spike = Scenario::spike(400.0, 10, 3.0, 3.0..8.0, 8.0);
    let demand =
        Box::new(|now| if now < 3.0 { [0.2, 0.3, 0.1, 0.01] } else { [0.2, 0.3, 1.25, 1.25] });
    let outcome = run(&Scenario { tier_cost: [1.0, 1.0, 1.0, 10.0], demand, ..spike }, 1);
    assert!(outcome.served(3..8, 1) < 0.99);
}

#[test]
fn a_server_that_takes_the_newest_first_starves_p0_unseen() {
    let spike = Scenario::spike(400.0, 10, 4.0, 3.0..9.0, 9.0);
    let outcome = run(&Scenario { queue: Queue::Inside, order: Order::NewestFirst, ..spike }, 1);
    assert!(outcome.served(5..8, 0) < 0.5);
}
