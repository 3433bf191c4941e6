//! Overloads that the adaptive law holds, and loads that it leaves alone.

use crate::{
    host::run,
    outcome::Outcome,
    scenario::{Cost, Order, Queue, Scenario, at_load},
};

/// Asserts that a server of this capacity is kept busy and its high tiers served.
#[track_caller]
fn assert_protected(
    outcome: &Outcome,
    seconds: std::ops::Range<usize>,
    capacity: f64,
    p99: f64,
    what: &str,
) {
    let figures = [
        outcome.goodput(seconds.clone()) / capacity,
        outcome.served(seconds.clone(), 0),
        outcome.served(seconds.clone(), 1),
        outcome.p0_p99(seconds),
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
        let outcome = run(&Scenario::spike(capacity, cpus, load, 2.0..12.0, 17.0), seed);
        assert_protected(
            &outcome,
            5..12,
            capacity,
            0.06 + 8.0 / capacity + cpus as f64 / capacity,
            &what,
        );
        assert!(outcome.served(2..12, 0) >= 0.99, "{what}: P0 suffers at the start");
        assert_eq!((outcome.refused(0..1), outcome.refused(15..17)), (0.0, 0.0), "{what}");
    }
}

#[test]
fn goodput_recovers_from_stalls_during_overload() {
    for (stall, recovered) in [(0.1, 7), (0.4, 8), (3.0, 13)] {
        let stalls = std::iter::once(6.0..6.0 + stall).collect();
        let outcome =
            run(&Scenario { stalls, ..Scenario::spike(400.0, 1, 10.0, 1.0..20.0, 20.0) }, 1);
        assert_protected(
            &outcome,
            recovered..recovered + 4,
            400.0,
            0.1,
            &format!("after a stall of {stall} s"),
        );
        assert!(
            stall > 0.5 || outcome.served(5..9, 1) >= 0.99,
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
            let pace = move |now: f64| match now % 2.0 {
                phase if phase < lull => 0.0,
                phase if phase < lull + 0.02 => 1.0 + lull / 0.02,
                _ => 1.0,
            };
            let demand = Box::new(move |now: f64| match now < 3.0 {
                true => at_load(0.7),
                false => at_load(load).map(|share| share * pace(now)),
            });
            let scenario = Scenario { queue, demand, ..Scenario::steady(capacity, 10, 0.7, 15.0) };
            let what = format!("{queue:?}, {capacity}/s at {load}×, lulls of {lull} s");
            let outcome = run(&scenario, seed);
            // P1's own burst can be more than the service takes, and the server idles in a lull.
            let shares = [0, 1].map(|tier| outcome.served(5..15, tier));
            let (goodput, p99) = (outcome.goodput(5..15) / capacity, outcome.p0_p99(5..15));
            assert!(
                shares[0] == 1.0 && shares[1] > 0.93 && goodput > 0.9,
                "{what}: {shares:?}, {goodput}"
            );
            assert!(p99 < 2.0 * (scenario.response_time() + lull), "{what}: {p99}");
        }
    }
}

#[test]
fn capacity_is_found_again_when_requests_change_cost() {
    for factor in [1.5, 0.5, 0.1] {
        let cost_factor = Box::new(move |now| if now < 6.0 { 1.0 } else { factor });
        let outcome =
            run(&Scenario { cost_factor, ..Scenario::spike(400.0, 1, 20.0, 1.0..16.0, 16.0) }, 1);
        assert_protected(&outcome, 8..16, 400.0 / factor, 0.1, &format!("cost × {factor}"));
    }
}

#[test]
fn uneven_requests_and_distant_clients_are_handled() {
    let spike = |cpus| Scenario::spike(2_000.0, cpus, 5.0, 1.0..15.0, 15.0);
    assert_protected(
        &run(&Scenario { cost: Cost::Uneven, ..spike(1) }, 1),
        5..15,
        2_000.0,
        0.1,
        "uneven on 1 CPU",
    );
    assert_protected(
        &run(&Scenario { cost: Cost::Uneven, ..spike(32) }, 1),
        5..15,
        2_000.0,
        0.15,
        "uneven on 32 CPUs",
    );
    assert_protected(
        &run(&Scenario { round_trip: 0.1, ..spike(4) }, 1),
        5..15,
        2_000.0,
        0.3,
        "100 ms away",
    );
}

#[test]
fn a_short_accept_queue_is_kept_from_overflowing() {
    let outcome =
        run(&Scenario { backlog: 128, ..Scenario::spike(5_000.0, 8, 4.0, 1.0..10.0, 10.0) }, 1);
    assert_protected(&outcome, 4..10, 5_000.0, 0.05, "a backlog of 128");
}

#[test]
fn ramps_and_bursts_leave_p0_and_p1_served() {
    let ramp = Box::new(|now: f64| at_load(0.7 + (15.0 - (now - 15.0).abs()).max(0.0) / 5.0));
    let outcome =
        run(&Scenario { demand: ramp, ..Scenario::spike(400.0, 1, 0.0, 0.0..0.0, 36.0) }, 1);
    assert_protected(&outcome, 5..27, 400.0, 0.1, "ramp");
    assert_eq!(outcome.refused(32..36), 0.0);

    let bursts = Box::new(|now: f64| at_load(if now % 3.0 > 2.7 { 10.0 } else { 0.7 }));
    let outcome =
        run(&Scenario { demand: bursts, ..Scenario::spike(400.0, 1, 0.0, 0.0..0.0, 60.0) }, 1);
    assert!(outcome.served(0..60, 0) >= 0.999 && outcome.served(0..60, 1) >= 0.99);
}

#[test]
fn the_tier_that_capacity_falls_in_gets_what_is_left() {
    let demand = Box::new(|_| [0.3, 3.0, 1.0, 1.0]);
    let outcome = run(&Scenario { demand, ..Scenario::spike(1_000.0, 4, 0.0, 0.0..0.0, 12.0) }, 1);
    assert!(outcome.served(3..12, 0) >= 0.999 && outcome.goodput(3..12) >= 950.0);
    assert_eq!(outcome.sum(3..12, 2..4, |tally| tally.served), 0.0);
    assert_eq!(outcome.p0_overload_ticks, 0);
}

#[test]
fn p0_alone_over_capacity_is_reported_and_never_refused() {
    let demand = Box::new(|now| if now < 4.0 { [1.3, 0.2, 0.1, 0.1] } else { [0.1; 4] });
    let outcome = run(&Scenario { demand, ..Scenario::spike(400.0, 1, 0.0, 0.0..0.0, 14.0) }, 1);
    assert_eq!(outcome.sum(0..14, 0..1, |tally| tally.refused), 0.0);
    assert!(outcome.p0_overload_ticks > 100);
    assert_eq!(outcome.refused(9..14), 0.0);
}

#[test]
fn a_retry_storm_favours_first_attempts_and_ends_with_the_spike() {
    let outcome = run(
        &Scenario { deadline: 3.5, retries: 2, ..Scenario::spike(400.0, 1, 4.0, 2.0..14.0, 45.0) },
        1,
    );
    assert_protected(&outcome, 6..14, 400.0, 0.1, "retry storm");
    for tier in 2..4 {
        let share = |kind: usize| {
            let [sent, admitted] = [0, 1]
                .map(|count| outcome.sum(4..14, tier..tier + 1, |tally| tally.syns[kind][count]));
            admitted / sent
        };
        assert!(
            share(0) >= share(1),
            "P{tier}: {} of first attempts, {} of retransmissions",
            share(0),
            share(1)
        );
    }
    // The last clients of the spike keep trying for 10.5 s, and so do those that they crowd out.
    assert_eq!(outcome.refused(36..45), 0.0);
}

#[test]
fn syns_that_never_complete_do_not_use_up_real_clients_tokens() {
    for (tier, load) in [(1, 0.7), (0, 2.0), (1, 2.0), (2, 2.0)] {
        let flood = (
            Box::new(|now| if now > 3.0 { 100.0 } else { 0.0 }) as crate::scenario::ByTime<f64>,
            tier,
        );
        let outcome =
            run(&Scenario { flood, ..Scenario::spike(400.0, 1, load, 1.0..16.0, 16.0) }, 1);
        if load < 1.0 {
            assert_eq!(outcome.refused(0..16), 0.0);
        } else {
            assert_protected(&outcome, 6..16, 400.0, 0.25, &format!("a flood in P{tier}"));
        }
    }
}

#[test]
fn an_hour_of_overload_holds_latency() {
    let outcome = run(&Scenario::spike(400.0, 1, 3.0, 1.0..3600.0, 3600.0), 1);
    for start in [10, 1800, 3500] {
        assert_protected(&outcome, start..start + 100, 400.0, 0.06, &format!("from {start} s"));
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
        let scenario = Scenario {
            demand: Box::new(move |_| demand),
            cost: [Cost::Constant, Cost::Exponential, Cost::Lognormal][random.usize(..3)],
            ..Scenario::spike(capacity, cpus, 0.0, 0.0..0.0, 14.0)
        };
        let outcome = run(&scenario, seed);
        let (served, goodput) = (
            [0, 1, 2, 3].map(|tier| outcome.served(4..14, tier)),
            outcome.goodput(4..14) / capacity,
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
        let spike = Scenario::spike(400.0, 2, 4.0, 2.0..14.0, 14.0);
        let outcome = run(&Scenario { queue, order, uses_cpu: true, ..spike }, 1);
        assert_protected(&outcome, 8..14, 400.0, 0.3, &format!("{queue:?}, {order:?}"));
    }
}

#[test]
fn a_pool_inside_the_server_is_held_from_the_first_instant() {
    let inside = |load| Scenario {
        queue: Queue::Inside,
        ..Scenario::spike(400.0, 10, load, 3.0..11.0, 14.0)
    };
    let scenarios = [
        ("1.2×", inside(1.2)),
        ("10×", inside(10.0)),
        ("behind a proxy", Scenario { queue: Queue::BehindProxy, ..inside(4.0) }),
        ("beside long polls", Scenario { long_polls: (Box::new(|_| 0.3), 2.0), ..inside(4.0) }),
        ("beside static files", Scenario { instant: 3.0, ..inside(4.0) }),
    ];
    for (what, scenario) in scenarios {
        let outcome = run(&scenario, 1);
        assert_protected(&outcome, 6..11, 400.0, 2.0 * outcome.p0_p99(0..3) + 0.05, what);
        assert!(outcome.served(3..11, 0) >= 0.99 && outcome.refused(13..14) == 0.0, "{what}");
    }
}

#[test]
fn a_slow_server_is_held() {
    for queue in [Queue::Kernel, Queue::Inside] {
        let outcome =
            run(&Scenario { queue, ..Scenario::spike(20.0, 8, 4.0, 10.0..60.0, 60.0) }, 1);
        assert_protected(&outcome, 20..60, 20.0, 2.0 * outcome.p0_p99(0..10) + 0.05, "400 ms");
        assert!(outcome.served(10..60, 0) >= 0.99);
    }
}

#[test]
fn a_costly_tier_is_charged_what_it_costs() {
    for spike in [[0.2, 0.3, 1.25, 0.125], [0.2, 0.3, 0.1, 0.24]] {
        let demand = Box::new(move |now| if now < 3.0 { [0.2, 0.3, 0.1, 0.01] } else { spike });
        let steady = Scenario::steady(400.0, 10, 0.0, 12.0);
        let outcome = run(&Scenario { tier_cost: [1.0, 1.0, 1.0, 10.0], demand, ..steady }, 1);
        let work = outcome.goodput(6..12) + 9.0 * outcome.sum(6..12, 3..4, |it| it.served) / 6.0;
        let served = [0, 1].map(|tier| outcome.served(3..12, tier));
        assert!(work >= 360.0 && served[0] >= 0.999 && served[1] >= 0.99, "{work}, {served:?}");
    }
}

#[test]
fn a_backlog_of_16_and_a_hundredfold_step_cost_p0_nothing() {
    let spike = |load| Scenario::spike(400.0, 10, load, 3.0..12.0, 12.0);
    for (what, scenario) in
        [("16", Scenario { backlog: 16, ..spike(10.0) }), ("100×", spike(100.0))]
    {
        let outcome = run(&scenario, 1);
        assert_protected(&outcome, 6..12, 400.0, 0.15, what);
        assert!(outcome.served(3..12, 0) >= 0.99, "{what}: {}", outcome.served(3..12, 0));
    }
}

#[test]
fn a_measured_capacity_is_a_ceiling_for_the_next_spike() {
    let load = |now: f64| [0.7, 3.0, 3.0, 0.7, 0.7, 100.0][(now / 3.0) as usize % 6];
    let demand = Box::new(move |now| at_load(load(now)));
    let steady = Scenario::steady(400.0, 20, 0.0, 18.0);
    let outcome = run(&Scenario { queue: Queue::Inside, demand, ..steady }, 1);
    assert!(outcome.refused(11..15) == 0.0 && outcome.served(15..18, 0) >= 0.999);
}

#[test]
fn headroom_goes_by_what_was_delivered_and_not_by_the_search_for_more() {
    for seed in 0..100 {
        let demand = Box::new(|now| at_load(if (3.0..8.0).contains(&now) { 4.0 } else { 0.5 }));
        let queue = [Queue::Kernel, Queue::Inside][seed as usize / 20 % 2];
        let scenario = Scenario { demand, queue, ..Scenario::steady(200.0, 10, 0.0, 20.0) };
        let headroom = run(&scenario, seed).headroom;
        assert!(headroom.is_some_and(|it| (0.4..0.6).contains(&it)), "seed {seed}: {headroom:?}");
    }
}

#[test]
fn a_server_that_has_collapsed_before_the_daemon_starts_recovers() {
    for (queue, recovered) in [(Queue::Kernel, 7), (Queue::Inside, 11), (Queue::BehindProxy, 11)] {
        let steady = Scenario::steady(400.0, 10, 4.0, 16.0);
        let outcome = run(&Scenario { queue, daemon_starts: 1.0, ..steady }, 1);
        assert!(outcome.served(recovered..16, 0) >= 0.999, "{queue:?}\n{}", outcome.log);
        assert_protected(&outcome, recovered + 2..16, 400.0, 0.2, &format!("{queue:?}"));
    }
}

#[test]
fn requests_that_get_costlier_with_no_surge_are_an_overload() {
    for queue in [Queue::Kernel, Queue::Inside, Queue::BehindProxy] {
        let cost_factor = Box::new(|now| if now < 3.0 { 1.0 } else { 1.5 });
        let steady = Scenario::steady(400.0, 10, 0.9, 14.0);
        let outcome = run(&Scenario { queue, cost_factor, ..steady }, 1);
        assert_protected(&outcome, 9..14, 400.0 / 1.5, 0.3, &format!("{queue:?}"));
    }
}

#[test]
fn throughput_that_was_proven_with_quick_requests_does_not_hide_a_surge_of_slow_ones() {
    let load = |now| if (1.0..8.0).contains(&now) { 0.6 } else { 4.0 };
    let scenario = Scenario {
        queue: Queue::Inside,
        demand: Box::new(move |now| crate::scenario::at_load(load(now))),
        cost_factor: Box::new(|now| if now < 1.2 { 0.1 } else { 1.0 }),
        ..Scenario::steady(200.0, 10, 0.6, 12.0)
    };
    let outcome = run(&scenario, 1);
    assert!(outcome.served(8..12, 0) >= 0.99, "{}", outcome.log);
}
