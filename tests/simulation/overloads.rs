//! Overloads that the adaptive law holds, and loads that it leaves alone.

use std::ops::Range;

use lab::workload::{
    Class, Crowd, Network, Order, Outcome, Queue, Seconds, Spread, Steps, Workload, at_load,
};
use shedder::engine::Warning;

use crate::{goodput, run};

fn p0_p99(outcome: &Outcome, span: Range<Seconds>) -> Seconds {
    outcome.latency(span, 0..1, 99)
}

/// Asserts that a server of this capacity is kept busy and its high tiers served.
#[track_caller]
fn assert_protected(
    outcome: &Outcome,
    seconds: Range<Seconds>,
    capacity: f64,
    p99: f64,
    what: &str,
) {
    let figures = [
        goodput(outcome, seconds.clone()) / capacity,
        outcome.served(seconds.clone(), 0),
        outcome.served(seconds.clone(), 1),
        p0_p99(outcome, seconds),
    ];
    println!("{what}: goodput, P0, P1, p99 = {figures:.3?}");
    assert!(
        figures[0] >= 0.90 && figures[1] >= 0.999 && figures[2] >= 0.99 && figures[3] <= p99,
        "{what}: {figures:.3?}"
    );
}

#[test]
fn a_step_is_absorbed_at_every_size_and_shedding_ends_with_it() {
    let sizes = [
        (100.0, 1, 10.0),
        (400.0, 1, 1.4),
        (400.0, 1, 2.0),
        (400.0, 1, 10.0),
        (400.0, 16, 4.0),
        (3_000.0, 8, 10.0),
        (20_000.0, 64, 10.0),
        (100_000.0, 64, 2.0),
    ];
    for (seed, (capacity, cpus, load)) in (1..).zip(sizes) {
        let what = format!("{capacity}/s on {cpus} CPUs at {load}×");
        let outcome = run(&Workload::spike(capacity, cpus, load, 2.0..12.0, 17.0), seed);
        assert_protected(
            &outcome,
            5.0..12.0,
            capacity,
            0.06 + (8.0 + 2.0 * cpus as f64) / capacity,
            &what,
        );
        assert!(outcome.served(2.0..12.0, 0) >= 0.99, "{what}: P0 suffers at the start");
        assert_eq!((outcome.refused(0.0..1.0), outcome.refused(15.0..17.0)), (0.0, 0.0), "{what}");
    }
}

#[test]
fn goodput_recovers_from_stalls_during_overload() {
    for (stall, recovered) in [(0.1, 7.0), (0.4, 8.0), (3.0, 13.0)] {
        let speed = Steps::constant(1.0).during(6.0..6.0 + stall, 0.0);
        let outcome =
            run(&Workload { speed, ..Workload::spike(400.0, 1, 10.0, 1.0..20.0, 20.0) }, 1);
        assert_protected(
            &outcome,
            recovered..recovered + 4.0,
            400.0,
            0.1,
            &format!("after a stall of {stall} s"),
        );
        assert!(
            stall > 0.5 || outcome.served(5.0..9.0, 1) >= 0.99,
            "P1 is shed for a stall of {stall} s"
        );
    }
}

#[test]
fn a_lull_in_a_spike_does_not_open_the_gate_for_what_was_dammed_up() {
    for (seed, queue) in (1..).zip([Queue::Kernel, Queue::Inside]) {
        for (capacity, load, lull) in [(100.0, 10.0, 0.1), (200.0, 4.0, 0.2), (2_000.0, 10.0, 0.15)]
        {
            // Every two seconds the clients pause, and then catch up within 20 ms.
            let dammed_up = at_load(load).map(|share| share * (1.0 + lull / 0.02));
            let spike = Steps::constant(at_load(0.7)).then(3.0, at_load(load));
            let demand = (2..8).map(|it| 2.0 * f64::from(it)).fold(spike, |demand, start| {
                let end = start + lull;
                demand.during(start..end, [0.0; 4]).during(end..end + 0.02, dammed_up)
            });
            let workload = Workload { queue, demand, ..Workload::steady(capacity, 10, 0.7, 15.0) };
            let what = format!("{queue:?}, {capacity}/s at {load}×, lulls of {lull} s");
            let outcome = run(&workload, seed);
            // P1's own burst can be more than the service takes, and the server idles in a lull.
            let shares = [0, 1].map(|tier| outcome.served(5.0..15.0, tier));
            let (goodput, p99) =
                (goodput(&outcome, 5.0..15.0) / capacity, p0_p99(&outcome, 5.0..15.0));
            assert!(
                shares[0] == 1.0 && shares[1] > 0.93 && goodput > 0.9,
                "{what}: {shares:?}, {goodput}"
            );
            assert!(p99 < 3.0 * (workload.response_time() + lull), "{what}: {p99}");
        }
    }
}

#[test]
fn capacity_is_found_again_when_requests_change_cost() {
    for factor in [1.5, 0.5, 0.1] {
        let speed = Steps::constant(1.0).then(6.0, 1.0 / factor);
        let outcome =
            run(&Workload { speed, ..Workload::spike(400.0, 1, 20.0, 1.0..16.0, 16.0) }, 1);
        assert_protected(&outcome, 8.0..16.0, 400.0 / factor, 0.1, &format!("cost × {factor}"));
    }
}

#[test]
fn uneven_requests_and_distant_clients_are_handled() {
    let spike = |cpus| Workload::spike(2_000.0, cpus, 5.0, 1.0..15.0, 15.0);
    assert_protected(
        &run(&Workload { spread: Spread::Uneven, ..spike(1) }, 1),
        5.0..15.0,
        2_000.0,
        0.1,
        "uneven on 1 CPU",
    );
    assert_protected(
        &run(&Workload { spread: Spread::Uneven, ..spike(32) }, 1),
        5.0..15.0,
        2_000.0,
        0.15,
        "uneven on 32 CPUs",
    );
    assert_protected(
        &run(
            &Workload { network: Network { round_trip: 0.1, ..Network::default() }, ..spike(4) },
            1,
        ),
        5.0..15.0,
        2_000.0,
        0.3,
        "100 ms away",
    );
}

#[test]
fn a_short_accept_queue_is_kept_from_overflowing() {
    let outcome =
        run(&Workload { backlog: 128, ..Workload::spike(5_000.0, 8, 4.0, 1.0..10.0, 10.0) }, 1);
    assert_protected(&outcome, 4.0..10.0, 5_000.0, 0.05, "a backlog of 128");
}

#[test]
fn ramps_and_bursts_leave_p0_and_p1_served() {
    let load = |share: f64| at_load(3.7 - 6.0 * (share - 0.5).abs());
    let ramp = Steps::constant(at_load(0.7)).ramp(0.0..30.0, load);
    let outcome = run(&Workload { demand: ramp, ..Workload::steady(400.0, 1, 0.0, 36.0) }, 1);
    assert_protected(&outcome, 6.0..27.0, 400.0, 0.1, "ramp");
    assert_eq!(outcome.refused(32.0..36.0), 0.0);

    let burst = |demand: Steps<_>, end: f64| demand.during(end - 0.3..end, at_load(10.0));
    let bursts = (1..=20).map(|it| 3.0 * f64::from(it)).fold(Steps::constant(at_load(0.7)), burst);
    let outcome = run(&Workload { demand: bursts, ..Workload::steady(400.0, 1, 0.0, 60.0) }, 1);
    assert!(outcome.served(0.0..60.0, 0) >= 0.999 && outcome.served(0.0..60.0, 1) >= 0.99);
}

#[test]
fn the_tier_that_capacity_falls_in_gets_what_is_left() {
    let demand = Steps::constant([0.3, 3.0, 1.0, 1.0]);
    let outcome = run(&Workload { demand, ..Workload::steady(1_000.0, 4, 0.0, 12.0) }, 1);
    assert!(outcome.served(3.0..12.0, 0) >= 0.999 && goodput(&outcome, 3.0..12.0) >= 950.0);
    assert_eq!(outcome.served_of(3.0..12.0, 2..4), 0.0);
    assert_eq!(outcome.p0_overload_ticks, 0);
}

#[test]
fn p0_alone_over_capacity_is_reported_and_never_refused() {
    let demand = Steps::constant([1.3, 0.2, 0.1, 0.1]).then(4.0, [0.1; 4]);
    let outcome = run(&Workload { demand, ..Workload::steady(400.0, 1, 0.0, 14.0) }, 1);
    assert!(outcome.refusals(0.0..14.0).all(|it| it.tier > 0));
    assert!(outcome.p0_overload_ticks > 100);
    assert_eq!(outcome.refused(9.0..14.0), 0.0);
}

#[test]
fn a_retry_storm_favours_first_attempts_and_ends_with_the_spike() {
    let outcome = run(
        &Workload { deadline: 3.5, retries: 2, ..Workload::spike(400.0, 1, 4.0, 2.0..14.0, 45.0) },
        1,
    );
    assert_protected(&outcome, 6.0..14.0, 400.0, 0.1, "retry storm");
    for tier in 2..4 {
        let [first, again] = [false, true].map(|is_retransmission| {
            let judged = outcome.verdicts.iter().filter(|it| (4.0..14.0).contains(&it.at));
            let sent =
                judged.filter(|it| (it.tier, it.is_retransmission) == (tier, is_retransmission));
            sent.clone().filter(|it| it.is_admitted).count() as f64 / sent.count() as f64
        });
        let is_favoured = if tier == 2 { first > 2.0 * again } else { first >= again };
        assert!(is_favoured, "P{tier}: {first} of first attempts, {again} of retransmissions");
    }
    // The last clients of the spike keep trying for 10.5 s, and so do those that they crowd out.
    assert_eq!(outcome.refused(36.0..45.0), 0.0);
}

#[test]
fn syns_that_never_complete_do_not_use_up_real_clients_tokens() {
    for (tier, load) in [(1, 0.7), (0, 2.0), (1, 2.0), (2, 2.0)] {
        let flood = (Steps::constant(0.0).then(3.0, 40_000.0), tier);
        let network = Network { flood, ..Network::default() };
        let outcome =
            run(&Workload { network, ..Workload::spike(400.0, 1, load, 1.0..16.0, 16.0) }, 1);
        if load < 1.0 {
            assert_eq!(outcome.refused(0.0..16.0), 0.0);
        } else {
            assert_protected(&outcome, 6.0..16.0, 400.0, 0.25, &format!("a flood in P{tier}"));
        }
    }
}

#[test]
fn an_hour_of_overload_holds_latency() {
    let outcome = run(&Workload::spike(400.0, 1, 3.0, 1.0..3600.0, 3600.0), 1);
    for start in [10.0, 1800.0, 3500.0] {
        assert_protected(&outcome, start..start + 100.0, 400.0, 0.06, &format!("from {start} s"));
    }
}

#[test]
fn random_overloads_keep_the_order_of_tiers() {
    for seed in 0..25 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (capacity, cpus) = (200.0 * 20_f64.powf(random.f64()), 1 << random.u8(..5));
        let demand = [
            0.05 + 0.3 * random.f64(),
            0.1 + 2.0 * random.f64(),
            0.1 + 3.0 * random.f64(),
            1.0 + 3.0 * random.f64(),
        ];
        let workload = Workload {
            demand: Steps::constant(demand),
            spread: [Spread::Constant, Spread::Exponential, Spread::Lognormal(1.0)]
                [random.usize(..3)],
            ..Workload::steady(capacity, cpus, 0.0, 14.0)
        };
        let outcome = run(&workload, seed);
        let (served, goodput) = (
            [0, 1, 2, 3].map(|tier| outcome.served(4.0..14.0, tier)),
            goodput(&outcome, 4.0..14.0) / capacity,
        );
        let what = format!(
            "seed {seed}: {capacity:.0}/s on {cpus}, demand {demand:.2?}, served {served:.3?}, goodput {goodput:.2}"
        );
        assert!(
            served[0] >= 0.999
                && served.is_sorted_by(|higher, lower| higher + 0.001 >= *lower)
                && goodput >= 0.85,
            "{what}"
        );
    }
}

#[test]
fn requests_that_wait_unread_or_for_the_cpu_are_seen_too() {
    let servers = [
        (Queue::Unread, Order::OldestFirst),
        (Queue::Inside, Order::OldestFirst),
        (Queue::Inside, Order::Shared),
    ];
    for (queue, order) in servers {
        let spike = Workload::spike(400.0, 2, 4.0, 2.0..14.0, 14.0);
        let outcome = run(&Workload { queue, order, computes: true, ..spike }, 1);
        assert_protected(&outcome, 8.0..14.0, 400.0, 0.3, &format!("{queue:?}, {order:?}"));
    }
}

#[test]
fn a_pool_inside_the_server_is_held_from_the_first_instant() {
    let inside = |load| Workload {
        queue: Queue::Inside,
        ..Workload::spike(400.0, 10, load, 3.0..11.0, 14.0)
    };
    let workloads = [
        ("10×", inside(10.0)),
        ("behind a proxy", Workload { queue: Queue::BehindProxy, ..inside(4.0) }),
        (
            "beside long polls",
            Workload { long_polls: (Steps::constant(120.0), 2.0), ..inside(4.0) },
        ),
        ("beside static files", Workload { classes: Class::WITH_STATIC_FILES, ..inside(4.0) }),
    ];
    for (what, workload) in workloads {
        let outcome = run(&workload, 1);
        assert_protected(&outcome, 6.0..11.0, 400.0, 2.0 * p0_p99(&outcome, 0.0..3.0) + 0.05, what);
        assert!(
            outcome.served(3.0..11.0, 0) >= 0.99 && outcome.refused(13.0..14.0) == 0.0,
            "{what}"
        );
    }
}

#[test]
fn a_slight_overload_is_held_before_the_wait_reaches_max_wait() {
    for (settings, max_wait) in [("", 1.0), ("max-wait = '200ms'", 0.2)] {
        let spike = Workload::spike(400.0, 10, 1.2, 3.0..15.0, 18.0);
        let outcome = run(&Workload { queue: Queue::Inside, settings, ..spike }, 1);
        assert_protected(&outcome, 9.0..15.0, 400.0, 0.11, settings);
        let longest = outcome.latency(3.0..15.0, 0..1, 99);
        assert!((max_wait / 2.0..max_wait).contains(&longest), "{settings}: {longest}");
        assert!(outcome.served(3.0..15.0, 0) >= 0.99 && outcome.refused(17.0..18.0) == 0.0);
    }
}

#[test]
fn a_slow_server_is_held() {
    for queue in [Queue::Kernel, Queue::Inside] {
        let outcome =
            run(&Workload { queue, ..Workload::spike(20.0, 8, 4.0, 10.0..60.0, 60.0) }, 1);
        assert_protected(&outcome, 20.0..60.0, 20.0, p0_p99(&outcome, 0.0..10.0) + 0.8, "400 ms");
        assert!(outcome.served(10.0..60.0, 0) >= 0.99);
    }
}

#[test]
fn a_costly_tier_is_charged_what_it_costs() {
    for spike in [[0.2, 0.3, 1.25, 1.25], [0.2, 0.3, 0.1, 2.4]] {
        let demand = Steps::constant([0.2, 0.3, 0.1, 0.1]).then(3.0, spike);
        let steady = Workload::steady(400.0, 10, 0.0, 12.0);
        let outcome =
            run(&Workload { tier_cost: [1.0, 1.0, 1.0, 10.0], demand, ..steady.clone() }, 1);
        let work =
            outcome.useful_work(6.0..12.0).iter().sum::<f64>() / 6.0 / steady.response_time();
        let served = [0, 1].map(|tier| outcome.served(3.0..12.0, tier));
        assert!(work >= 360.0 && served[0] >= 0.999 && served[1] >= 0.99, "{work}, {served:?}");
    }
}

#[test]
fn a_backlog_of_16_and_a_hundredfold_step_cost_p0_nothing() {
    let spike = |load| Workload::spike(400.0, 10, load, 3.0..12.0, 12.0);
    for (what, workload) in
        [("16", Workload { backlog: 16, ..spike(10.0) }), ("100×", spike(100.0))]
    {
        let outcome = run(&workload, 1);
        assert_protected(&outcome, 6.0..12.0, 400.0, 0.15, what);
        assert!(outcome.served(3.0..12.0, 0) >= 0.99, "{what}: {}", outcome.served(3.0..12.0, 0));
    }
}

#[test]
fn a_measured_capacity_is_a_ceiling_for_the_next_spike() {
    let demand = Steps::constant(0.7).during(3.0..9.0, 3.0).then(15.0, 100.0).map(at_load);
    let steady = Workload::steady(400.0, 20, 0.0, 18.0);
    let outcome = run(&Workload { queue: Queue::Inside, demand, ..steady }, 1);
    assert!(outcome.refused(11.0..15.0) == 0.0 && outcome.served(15.0..18.0, 0) >= 0.999);
    assert_eq!(outcome.headroom, Some(0.0));
}

#[test]
fn headroom_goes_by_what_was_delivered_and_not_by_the_search_for_more() {
    for seed in 0..100 {
        let demand = Steps::constant(0.5).during(3.0..8.0, 4.0).map(at_load);
        let queue = [Queue::Kernel, Queue::Inside][seed as usize / 20 % 2];
        let workload = Workload { demand, queue, ..Workload::steady(200.0, 10, 0.0, 20.0) };
        let headroom = run(&workload, seed).headroom;
        assert!(headroom.is_some_and(|it| (0.4..0.6).contains(&it)), "seed {seed}: {headroom:?}");
    }
}

#[test]
fn a_server_that_has_collapsed_before_the_daemon_starts_recovers() {
    for (queue, recovered) in
        [(Queue::Kernel, 7.0), (Queue::Inside, 11.0), (Queue::BehindProxy, 11.0)]
    {
        let steady = Workload::steady(400.0, 10, 4.0, 16.0);
        let outcome = run(&Workload { queue, daemon_starts: 1.0, ..steady }, 1);
        assert!(outcome.served(recovered..16.0, 0) >= 0.999, "{queue:?}\n{}", outcome.log);
        assert_protected(&outcome, recovered + 2.0..16.0, 400.0, 0.2, &format!("{queue:?}"));
    }
}

#[test]
fn requests_that_get_costlier_with_no_surge_are_an_overload() {
    for queue in [Queue::Kernel, Queue::Inside, Queue::BehindProxy] {
        let speed = Steps::constant(1.0).then(3.0, 1.0 / 1.5);
        let steady = Workload::steady(400.0, 10, 0.9, 14.0);
        let outcome = run(&Workload { queue, speed, ..steady }, 1);
        assert_protected(&outcome, 10.0..14.0, 400.0 / 1.5, 0.3, &format!("{queue:?}"));
    }
}

#[test]
fn throughput_that_was_proven_with_quick_requests_does_not_hide_a_surge_of_slow_ones() {
    let workload = Workload {
        queue: Queue::Inside,
        demand: Steps::constant(4.0).during(1.0..8.0, 0.6).map(at_load),
        speed: Steps::constant(10.0).then(1.2, 1.0),
        ..Workload::steady(200.0, 10, 0.6, 12.0)
    };
    let outcome = run(&workload, 1);
    assert!(outcome.served(8.0..12.0, 0) >= 0.99, "{}", outcome.log);
}

#[test]
fn the_admitted_rate_settles_soon_after_a_tenfold_step() {
    let outcome = run(&Workload::spike(4000.0, 8, 10.0, 3.0..7.0, 8.0), 1);
    let rate = |from: Seconds, lasting: Seconds| {
        let within = outcome.verdicts.iter().filter(|it| (from..from + lasting).contains(&it.at));
        within.filter(|it| it.is_admitted).count() as f64 / lasting
    };
    // Each tenth of a second from 800 ms after the step is within a fifth of the final rate.
    for start in (0..60).map(|step| 3.8 + 0.02 * f64::from(step)) {
        let ratio = rate(start, 0.1) / rate(5.0, 2.0);
        assert!((0.8..=1.2).contains(&ratio), "{ratio} at {start} s\n{}", outcome.log);
    }
}

#[test]
fn requests_on_pooled_connections_are_shed() {
    for action in ["shed = 'requests'", "shed = 'requests'\naction = 'reset'"] {
        let spike = Workload::spike(200.0, 10, 4.0, 3.0..12.0, 12.0);
        let pooled = Workload { queue: Queue::Inside, pools: Some(0), settings: action, ..spike };
        let outcome = run(&pooled, 1);
        assert_protected(&outcome, 5.0..12.0, 200.0, 0.2, action);
        assert!(outcome.served(3.0..12.0, 0) >= 0.99, "{action}");
    }
}

#[test]
fn eviction_makes_room_beside_a_crowd_that_waits_for_its_answers() {
    let crowded = |settings| Workload {
        settings,
        queue: Queue::Inside,
        computes: true,
        pools: Some(250),
        crowd: Some(Crowd { size: 250, joins: 3.0..3.1, is_kept_alive: true }),
        ..Workload::steady(200.0, 1, 0.3, 14.0)
    };
    let [with, without] = ["shed = 'connections'\nevict = ['P3']", "shed = 'connections'"]
        .map(|settings| run(&crowded(settings), 1));
    assert!(with.served_of(10.0..14.0, 0..2) >= 0.99 && with.evicted > 100, "{}", with.log);
    assert!(without.served_of(10.0..14.0, 0..2) < 0.5 && without.evicted == 0);
    assert!(without.warnings.contains(&Warning::OpenConnections), "{:?}", without.warnings);
    let by_default = run(&crowded(""), 1);
    assert!(by_default.served_of(10.0..14.0, 0..2) >= 0.99 && by_default.evicted == 0);
}

#[test]
fn a_calm_service_is_seldom_looked_at_and_its_spike_at_once() {
    for (capacity, seed) in
        [200.0, 2000.0].into_iter().flat_map(|it| (1..4).map(move |seed| (it, seed)))
    {
        let outcome = run(&Workload::spike(capacity, 10, 10.0, 60.0..61.0, 61.0), seed);
        let calm = outcome.ticks.iter().filter(|at| (10.0..60.0).contains(*at)).count();
        let first = outcome.ticks.iter().find(|at| **at >= 60.0).unwrap();
        assert!(calm < 50 * 8 && *first < 60.02, "{calm} ticks, and then one at {first}");
    }
}
