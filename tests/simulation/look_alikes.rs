//! What looks like an overload and is none, and shedding that turns out not to help.

use shedder::engine::{Blindness, Warning};

use crate::{
    host::run,
    scenario::{ByTime, Cost, Queue, Scenario, at_load},
};

const QUEUES: [Queue; 4] = [Queue::Kernel, Queue::Unread, Queue::Inside, Queue::BehindProxy];

fn from_3s<T: Copy + Send + Sync + 'static>(before: T, after: T) -> ByTime<T> {
    Box::new(move |now| if now < 3.0 { before } else { after })
}

#[track_caller]
fn assert_left_alone(scenario: impl Fn() -> Scenario) {
    for (seed, queue) in (1..).zip(QUEUES) {
        let scenario = Scenario { queue, ..scenario() };
        let outcome = run(&scenario, seed);
        let refused = outcome.refused_share(0..scenario.seconds as usize);
        assert!(refused <= 0.001, "{queue:?}: {refused}\n{}", outcome.log);
        assert_eq!(outcome.evicted, 0, "{queue:?}\n{}", outcome.log);
    }
}

#[test]
fn high_loads_with_uneven_costs() {
    for (capacity, workers, cost, load) in [
        (20.0, 8, Cost::Lognormal, 0.8),
        (100.0, 1, Cost::Constant, 0.9),
        (400.0, 1, Cost::Uneven, 0.8),
        (400.0, 10, Cost::Exponential, 0.9),
    ] {
        let steady = || Scenario::steady(capacity, workers, load, 20_000.0 / capacity);
        assert_left_alone(|| Scenario { cost, ..steady() });
    }
}

#[test]
fn pauses() {
    for (pause, backlog) in [(0.05, 4096), (0.4, 16), (1.5, 4096), (3.0, 128), (3.0, 4096)] {
        let stalls = || vec![3.0..3.0 + pause, 15.0..15.0 + pause];
        let steady = || Scenario::steady(400.0, 10, 0.6, 25.0);
        assert_left_alone(|| Scenario { stalls: stalls(), backlog, ..steady() });
    }
}

#[test]
fn pauses_evict_nothing() {
    for (pause, load, uses_cpu) in
        [(1.5, 0.3, false), (1.5, 0.3, true), (0.25, 0.85, false), (3.0, 0.8, true)]
    {
        assert_left_alone(|| Scenario {
            settings: Some("evict = ['P3']"),
            evictable: [0, 0, 0, 100],
            stalls: std::iter::once(3.0..3.0 + pause).collect(),
            uses_cpu,
            ..Scenario::steady(400.0, 4, load, 25.0)
        });
    }
}

#[test]
fn a_capacity_that_was_measured_in_a_slow_spell_is_dropped_once_beaten() {
    // The load before the spell, between it and the rise, and then.
    for loads in [[0.1, 0.1, 0.6], [0.1, 0.02, 0.5]] {
        for queue in [Queue::Kernel, Queue::Inside] {
            let load = move |now: f64| loads[usize::from(now > 16.0) + usize::from(now > 130.0)];
            let scenario = Scenario {
                queue,
                cost_factor: Box::new(|now| if (10.0..16.0).contains(&now) { 20.0 } else { 1.0 }),
                demand: Box::new(move |now| at_load(load(now))),
                ..Scenario::steady(800.0, 8, 0.0, 140.0)
            };
            let outcome = run(&scenario, 1);
            assert!(outcome.refused(10..17) > 0.0, "{queue:?}: the spell measured nothing");
            assert_eq!(
                (outcome.refused(30..140), outcome.headroom),
                (0.0, None),
                "{}",
                outcome.log
            );
        }
    }
}

#[test]
fn a_tenfold_rise_within_capacity() {
    for cost in [Cost::Constant, Cost::Lognormal] {
        let demand = || from_3s(at_load(0.08), at_load(0.8));
        assert_left_alone(|| Scenario {
            cost,
            demand: demand(),
            ..Scenario::steady(400.0, 20, 0.0, 9.0)
        });
    }
}

#[test]
fn traffic_that_reaches_a_server_which_only_had_health_checks() {
    assert_left_alone(|| Scenario {
        cost: Cost::Lognormal,
        cost_factor: from_3s(0.01, 1.0),
        demand: from_3s([0.02, 0.0, 0.0, 0.0], at_load(0.7)),
        ..Scenario::steady(400.0, 80, 0.0, 12.0)
    });
}

#[test]
fn long_polls_that_begin_or_triple() {
    for (before, after) in [(0.0, 1.0), (0.6, 1.8)] {
        let long_polls = || (from_3s(before, after), 2.0);
        assert_left_alone(|| Scenario {
            long_polls: long_polls(),
            ..Scenario::steady(400.0, 10, 0.2, 12.0)
        });
    }
}

#[test]
fn an_upstream_that_gets_fifty_times_slower() {
    for cost in [Cost::Constant, Cost::Lognormal] {
        let steady = || Scenario::steady(400.0, 200, 0.5, 12.0);
        assert_left_alone(|| Scenario { cost, cost_factor: from_3s(0.02, 1.0), ..steady() });
    }
}

#[test]
fn a_stuck_listener_is_named_and_the_others_are_not_shed() {
    let outcome =
        run(&Scenario { listeners: (4, 3.0), ..Scenario::steady(400.0, 10, 0.3, 60.0) }, 1);
    assert_eq!(outcome.refused(0..60), 0.0, "{}", outcome.log);
    assert_eq!(outcome.warnings, [Warning::Stuck("port 8080".into(), Some(1))]);
}

#[test]
fn an_overload_beside_a_stuck_listener_is_still_held() {
    let spike = Scenario::spike(400.0, 10, 4.0, 6.0..14.0, 14.0);
    let outcome = run(&Scenario { listeners: (4, 3.0), ..spike }, 1);
    assert!(outcome.served(9..14, 1) > 0.7 && outcome.goodput(9..14) > 340.0, "{}", outcome.log);
}

#[test]
fn a_latency_limit_out_of_reach_gets_a_warning() {
    let outcome = run(
        &Scenario {
            settings: Some("signals.latency.limit = \"250ms\""),
            long_polls: (Box::new(|_| 0.0025), 5.0),
            ..Scenario::steady(400.0, 10, 0.5, 30.0)
        },
        1,
    );
    assert_eq!(outcome.refused(0..30), 0.0);
    assert!(outcome.log.contains("shedding would not meet it"), "{}", outcome.log);
}

#[test]
fn a_server_that_never_answers_again_is_tried_once_and_let_go() {
    let stalls = std::iter::once(3.0..100.0).collect();
    let outcome =
        run(&Scenario { stalls, backlog: 1 << 16, ..Scenario::steady(200.0, 10, 0.6, 90.0) }, 1);
    assert_eq!((outcome.refused(0..14), outcome.refused(30..90)), (0.0, 0.0), "{}", outcome.log);
    assert!(outcome.log.contains("stopped shedding, since the server answers nothing"));
}

#[test]
fn an_upstream_that_slows_in_an_overload_is_given_the_time_it_needs() {
    for slower in [2.0, 10.0] {
        let scenario = Scenario {
            queue: Queue::Inside,
            cost_factor: Box::new(move |now| if now < 7.0 { 1.0 } else { slower }),
            demand: from_3s(at_load(0.1).map(|it| it / slower), [0.02, 0.03, 2.0, 2.0]),
            ..Scenario::steady(2000.0, 40, 0.0, 22.0)
        };
        let outcome = run(&scenario, 1);
        let goodput = outcome.goodput(15..22) / (2000.0 / slower);
        assert!(goodput > 0.9 && outcome.served(15..22, 0) > 0.999, "{slower}: {goodput}");
    }
}

#[test]
fn a_spike_that_only_meets_a_slower_upstream_is_let_in_again() {
    let scenario = Scenario {
        queue: Queue::Inside,
        cost_factor: from_3s(0.05, 1.0),
        demand: from_3s(at_load(0.2), at_load(0.7)),
        ..Scenario::steady(1000.0, 200, 0.0, 30.0)
    };
    let outcome = run(&scenario, 1);
    assert_eq!(outcome.refused(10..30), 0.0, "{}", outcome.log);
}

#[test]
fn a_server_whose_requests_cannot_be_timed_is_blind() {
    let outcome = run(&Scenario { is_timed: false, ..Scenario::steady(400.0, 10, 0.5, 2.0) }, 1);
    let blind = Warning::Blind(Blindness::Untimed("it cannot attach".into()));
    assert!(outcome.warnings.contains(&blind), "{:?}", outcome.warnings);
}
