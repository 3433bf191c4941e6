//! What looks like an overload and is none, and shedding that turns out not to help.

use lab::workload::{Listeners, Network, Queue, Spread, Steps, Workload, at_load};
use shedder::engine::{Blindness, Inaction, Warning};

use crate::{goodput, run};

const QUEUES: [Queue; 4] = [Queue::Kernel, Queue::Unread, Queue::Inside, Queue::BehindProxy];

fn from_3s<T: Copy>(before: T, after: T) -> Steps<T> {
    Steps::constant(before).then(3.0, after)
}

fn with_stuck_listener() -> Network {
    Network { listeners: Listeners::OneStuck(4, 3.0), ..Network::default() }
}

#[track_caller]
fn assert_left_alone(workload: impl Fn() -> Workload) {
    for (seed, queue) in (1..).zip(QUEUES) {
        let workload = Workload { queue, ..workload() };
        let outcome = run(&workload, seed);
        let refused = outcome.refused(0.0..workload.end);
        assert!(refused <= 0.001, "{queue:?}: {refused}\n{}", outcome.log);
        assert_eq!(outcome.evicted, 0, "{queue:?}\n{}", outcome.log);
    }
}

#[test]
fn high_loads_with_uneven_costs() {
    for (capacity, workers, spread, load) in [
        (100.0, 1, Spread::Constant, 0.9),
        (400.0, 1, Spread::Uneven, 0.8),
        (400.0, 10, Spread::Exponential, 0.9),
    ] {
        let steady = || Workload::steady(capacity, workers, load, 20_000.0 / capacity);
        assert_left_alone(|| Workload { spread, ..steady() });
    }
}

/// By chance its wait passes `max-wait` now and then.
#[test]
fn a_slow_server_at_a_high_load_is_seldom_refused() {
    for (seed, queue) in (1..).zip(QUEUES) {
        let steady = Workload::steady(20.0, 8, 0.8, 1000.0);
        let outcome = run(&Workload { queue, spread: Spread::Lognormal(1.0), ..steady }, seed);
        assert!(outcome.refused(0.0..1000.0) <= 0.005, "{queue:?}\n{}", outcome.log);
    }
}

#[test]
fn pauses() {
    for (pause, backlog) in [(0.05, 4096), (0.4, 16), (1.5, 4096), (3.0, 128), (3.0, 4096)] {
        let speed =
            || Steps::constant(1.0).during(3.0..3.0 + pause, 0.0).during(15.0..15.0 + pause, 0.0);
        let steady = || Workload::steady(400.0, 10, 0.6, 25.0);
        assert_left_alone(|| Workload { speed: speed(), backlog, ..steady() });
    }
}

/// Afterwards the server works for clients that have left, while its accept queue drains.
#[test]
fn a_reload_that_outlasts_its_clients() {
    for (capacity, seed) in (1..=20).flat_map(|seed| [(60.0, seed), (200.0, seed)]) {
        let reload = Workload {
            queue: Queue::Unread,
            deadline: 0.9,
            spread: Spread::Lognormal(0.5),
            speed: Steps::constant(1.0).during(3.0..6.0, 0.0),
            ..Workload::steady(capacity, 6, 0.3, 12.0)
        };
        assert_eq!(run(&reload, seed).refused(0.0..12.0), 0.0, "{capacity}, seed {seed}");
    }
}

#[test]
fn what_a_stalled_host_dammed_up_is_no_surge() {
    let outcome = run(&Workload::called("host-stalls").unwrap(), 1);
    assert!(outcome.refused(0.0..125.0) <= 0.001, "{}", outcome.log);
}

#[test]
fn pauses_evict_nothing() {
    for (pause, load, computes) in
        [(1.5, 0.3, false), (1.5, 0.3, true), (0.25, 0.85, false), (3.0, 0.8, true)]
    {
        assert_left_alone(|| Workload {
            settings: "evict = ['P3']",
            pools: Some(100),
            speed: Steps::constant(1.0).during(3.0..3.0 + pause, 0.0),
            computes,
            ..Workload::steady(400.0, 4, load, 25.0)
        });
    }
}

#[test]
fn a_capacity_that_was_measured_in_a_slow_spell_is_dropped_once_beaten() {
    // The load before the spell, between it and the rise, and then.
    for loads in [[0.1, 0.1, 0.6], [0.1, 0.02, 0.5]] {
        for queue in [Queue::Kernel, Queue::Inside] {
            let workload = Workload {
                queue,
                speed: Steps::constant(1.0).during(10.0..16.0, 0.05),
                demand: Steps::constant(loads[0])
                    .then(16.0, loads[1])
                    .then(130.0, loads[2])
                    .map(at_load),
                ..Workload::steady(800.0, 8, 0.0, 140.0)
            };
            let outcome = run(&workload, 1);
            assert!(outcome.refused(10.0..17.0) > 0.0, "{queue:?}: the spell measured nothing");
            assert_eq!(
                (outcome.refused(30.0..140.0), outcome.headroom),
                (0.0, None),
                "{}",
                outcome.log
            );
        }
    }
}

#[test]
fn a_tenfold_rise_within_capacity() {
    for spread in [Spread::Constant, Spread::Lognormal(1.0)] {
        let demand = || from_3s(at_load(0.08), at_load(0.8));
        assert_left_alone(|| Workload {
            spread,
            demand: demand(),
            ..Workload::steady(400.0, 20, 0.0, 9.0)
        });
    }
}

#[test]
fn traffic_that_reaches_a_server_which_only_had_health_checks() {
    assert_left_alone(|| Workload {
        spread: Spread::Lognormal(1.0),
        speed: from_3s(100.0, 1.0),
        demand: from_3s([0.02, 0.0, 0.0, 0.0], at_load(0.7)),
        ..Workload::steady(400.0, 80, 0.0, 12.0)
    });
}

#[test]
fn long_polls_that_begin_or_triple() {
    for (before, after) in [(0.0, 400.0), (240.0, 720.0)] {
        let long_polls = || (from_3s(before, after), 2.0);
        assert_left_alone(|| Workload {
            long_polls: long_polls(),
            ..Workload::steady(400.0, 10, 0.2, 12.0)
        });
    }
}

#[test]
fn an_upstream_that_gets_fifty_times_slower() {
    for spread in [Spread::Constant, Spread::Lognormal(1.0)] {
        let steady = || Workload::steady(400.0, 200, 0.5, 12.0);
        assert_left_alone(|| Workload { spread, speed: from_3s(50.0, 1.0), ..steady() });
    }
}

#[test]
fn a_stuck_listener_is_named_and_the_others_are_not_shed() {
    let outcome = run(
        &Workload { network: with_stuck_listener(), ..Workload::steady(400.0, 10, 0.3, 60.0) },
        1,
    );
    assert_eq!(outcome.refused(0.0..60.0), 0.0, "{}", outcome.log);
    assert_eq!(outcome.warnings, [Warning::Stuck("port 8080".into(), Some(1))]);
}

#[test]
fn an_overload_beside_a_stuck_listener_is_still_held() {
    let spike = Workload::spike(400.0, 10, 4.0, 6.0..14.0, 14.0);
    let outcome = run(&Workload { network: with_stuck_listener(), ..spike }, 1);
    assert!(
        outcome.served(9.0..14.0, 1) > 0.7 && goodput(&outcome, 9.0..14.0) > 340.0,
        "{}",
        outcome.log
    );
}

#[test]
fn a_latency_limit_out_of_reach_gets_a_warning() {
    let outcome = run(
        &Workload {
            settings: "signals.latency.limit = \"250ms\"",
            long_polls: (Steps::constant(1.0), 5.0),
            ..Workload::steady(400.0, 10, 0.5, 30.0)
        },
        1,
    );
    assert_eq!(outcome.refused(0.0..30.0), 0.0);
    assert!(outcome.log.contains("shedding would not meet it"), "{}", outcome.log);
}

#[test]
fn a_server_that_never_answers_again_is_tried_once_and_let_go() {
    let steady = Workload { queue: Queue::Inside, ..Workload::steady(200.0, 10, 0.6, 90.0) };
    let outcome = run(&Workload { dependency: (1.0, from_3s(0.01, 1e6)), ..steady.clone() }, 1);
    assert_eq!(
        (outcome.refused(0.0..14.0), outcome.refused(30.0..90.0)),
        (0.0, 0.0),
        "{}",
        outcome.log
    );
    assert!(outcome.log.contains("stopped shedding, since the server answers nothing"));

    // One that does not even accept is working for nobody.
    let frozen = run(&Workload { speed: from_3s(1.0, 0.0), backlog: 1 << 16, ..steady }, 1);
    assert_eq!((frozen.refused(0.0..90.0), frozen.warnings), (0.0, vec![Warning::Stalled]));
}

#[test]
fn an_upstream_that_slows_in_an_overload_is_given_the_time_it_needs() {
    for slower in [2.0, 10.0] {
        let workload = Workload {
            queue: Queue::Inside,
            speed: Steps::constant(1.0).then(7.0, 1.0 / slower),
            demand: from_3s(at_load(0.1).map(|it| it / slower), [0.02, 0.03, 2.0, 2.0]),
            ..Workload::steady(2000.0, 40, 0.0, 22.0)
        };
        let outcome = run(&workload, 1);
        let goodput = goodput(&outcome, 15.0..22.0) / (2000.0 / slower);
        assert!(goodput > 0.9 && outcome.served(15.0..22.0, 0) > 0.999, "{slower}: {goodput}");
    }
}

#[test]
fn a_spike_that_only_meets_a_slower_upstream_is_let_in_again() {
    let workload = Workload {
        queue: Queue::Inside,
        speed: from_3s(20.0, 1.0),
        demand: from_3s(at_load(0.2), at_load(0.7)),
        ..Workload::steady(1000.0, 200, 0.0, 30.0)
    };
    let outcome = run(&workload, 1);
    assert_eq!(outcome.refused(10.0..30.0), 0.0, "{}", outcome.log);
}

#[test]
fn a_server_whose_requests_cannot_be_timed_is_blind() {
    let outcome = run(
        &Workload {
            network: Network { is_timed: false, ..Network::default() },
            ..Workload::steady(400.0, 10, 0.5, 2.0)
        },
        1,
    );
    let blind = Warning::Blind(Blindness::Untimed("it cannot attach".into()));
    assert!(outcome.warnings.contains(&blind), "{:?}", outcome.warnings);
}

#[test]
fn failures_that_refusing_would_not_help_are_reported_within_ten_seconds() {
    let warnings = |dependency, demand, settings| {
        let steady = Workload::steady(200.0, 10, 0.5, 13.0);
        run(&Workload { queue: Queue::Inside, dependency, demand, settings, ..steady }, 1).warnings
    };
    let (quick, hung) = ((0.5, Steps::constant(0.01)), (0.5, from_3s(0.01, 1e6)));
    let (calm, spike) = (Steps::constant(at_load(0.5)), from_3s(at_load(0.5), at_load(4.0)));
    assert_eq!(warnings(quick.clone(), calm.clone(), ""), []);
    assert_eq!(warnings(quick.clone(), spike.clone(), ""), []);
    assert_eq!(warnings(hung, calm, ""), [Warning::Failing(Inaction::NoSurge)]);
    assert_eq!(warnings(quick, spike, "dry-run = true"), [Warning::Failing(Inaction::NotEnforced)]);
}
