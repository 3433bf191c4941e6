//! Workloads that stand for situations which were met on real servers.

use fastrand::Rng;

use super::{
    Class, Crowd, Listeners, NEVER, Network, Order, Queue, Seconds, Spread, Steps, Workload,
    at_load,
};

/// One core of a small site, with users at a third of its 17 pages a second. They wait 2 s.
fn small_site(end: Seconds) -> Workload {
    Workload {
        onset: 10.0,
        computes: true,
        queue: Queue::BehindProxy,
        spread: Spread::Lognormal(0.3),
        demand: Steps::constant([0.1, 0.1, 0.13, 0.0]),
        deadline: 2.0,
        ..Workload::steady(17.0, 1, 0.0, end)
    }
}

fn crawled_by(size: usize, joining: Seconds) -> Workload {
    let crowd = Crowd { size, joins: 10.0..10.0 + joining, is_kept_alive: true };
    Workload { crowd: Some(crowd), ..small_site(40.0 + joining) }
}

/// Ten workers of 50 ms behind a queue inside the server, with `load` from 5 s on.
fn pool(load: f64, end: Seconds) -> Workload {
    Workload { queue: Queue::Inside, ..Workload::spike(200.0, 10, load, 5.0..end, end) }
}

fn calm_pool(load: f64, end: Seconds) -> Workload {
    Workload { demand: Steps::constant(at_load(load)), ..pool(load, end) }
}

/// Twice the capacity for half a second in every five.
fn brief_peaks() -> Workload {
    let peak = |demand: Steps<_>, start: f64| demand.during(start..start + 0.5, at_load(2.0));
    let demand = (1..6).map(|it| 5.0 * f64::from(it)).fold(Steps::constant(at_load(0.4)), peak);
    Workload { demand, deadline: 2.0, ..pool(0.4, 30.0) }
}

/// The clients stall with the server, for a fifth of the time and 100 ms on average, and then catch up at once.
fn host_stalls() -> Workload {
    const CATCHING_UP: Seconds = 0.005;
    let (mut it, mut random, mut start) = (calm_pool(0.7, 125.0), Rng::with_seed(1), 5.0);
    while start < it.end {
        let [stall, gap] = [0.1, 0.4].map(|mean| mean * Spread::Exponential.draw(&mut random));
        let (end, dammed_up) =
            (start + stall, at_load(0.7).map(|load| load * (1.0 + stall / CATCHING_UP)));
        it.speed = it.speed.during(start..end, 0.0);
        it.demand =
            it.demand.during(start..end, [0.0; 4]).during(end..end + CATCHING_UP, dammed_up);
        start = end + CATCHING_UP + gap;
    }
    Workload { deadline: 2.0, ..it }
}

#[rustfmt::skip]
pub fn all() -> Vec<(&'static str, Workload)> {
    let slowing = |span, speed| Steps::constant(1.0).during(span, speed);
    let p3_rises = |calm: [f64; 4], at, load| Steps::constant(calm).then(at, [calm[0], calm[1], calm[2], load]);
    vec![
        ("pause-with-eviction", Workload {
            settings: "evict = ['P3']", pools: Some(100), computes: true, speed: slowing(5.0..6.5, 0.0),
            ..calm_pool(0.3, 20.0)
        }),
        ("rise-after-slow-spell", Workload {
            onset: 120.0, speed: slowing(10.0..16.0, 0.05),
            demand: Steps::constant(at_load(0.1)).then(130.0, at_load(0.6)),
            ..Workload::steady(800.0, 8, 0.0, 140.0)
        }),
        ("hung-dependency", Workload {
            dependency: (0.95, Steps::constant(0.01).then(5.0, NEVER)), ..calm_pool(0.5, 45.0)
        }),
        ("brief-peaks", brief_peaks()),
        ("slower-dependency", Workload {
            dependency: (1.0, Steps::constant(0.03).then(5.0, 1.5)), deadline: 5.0, onset: 5.0, queue: Queue::Inside,
            demand: Steps::constant(at_load(0.02)).then(5.0, at_load(0.04)),
            ..Workload::steady(5000.0, 5, 0.0, 25.0)
        }),
        ("host-stalls", host_stalls()),
        ("slow-ports", Workload {
            network: Network { listeners: Listeners::PortByTier, ..Network::default() },
            demand: Steps::constant([0.2; 4]), speed: Steps::constant(1.0).then(5.0, 0.4),
            capacity: 20.0, workers: 2, deadline: 5.0, ..calm_pool(0.8, 40.0)
        }),
        ("crowd-of-150", crawled_by(150, 0.1)),
        ("crowd-of-150-requests", Workload { settings: "shed = 'requests'", ..crawled_by(150, 0.1) }),
        ("crowd-of-45", crawled_by(45, 0.1)),
        ("crowd-that-grows", crawled_by(120, 240.0)),
        ("crowd-before-a-pool", Workload {
            capacity: 250.0, order: Order::Shared, pools: Some(10), settings: "shed = 'requests'", deadline: 0.9,
            demand: Steps::constant([0.0, 0.2, 0.0, 0.0]), network: Network { upper_pool: 10, ..Network::default() },
            ..crawled_by(80, 0.3)
        }),
        ("crawler-3x", Workload {
            classes: Class::WITH_STATIC_FILES, demand: p3_rises([0.1, 0.1, 0.13, 0.0], 10.0, 3.0), ..small_site(20.0)
        }),
        ("costly-crawler", Workload {
            tier_cost: [1.0, 1.0, 1.0, 15.0], demand: p3_rises([0.2, 0.3, 0.1, 0.0], 5.0, 2.4), ..pool(3.0, 20.0)
        }),
        ("partial-pool-4x", Workload { classes: Class::PARTLY_POOLED, ..pool(4.0, 20.0) }),
        ("quick-503s-4x", Workload { order: Order::Bounded(20), ..pool(4.0, 20.0) }),
        ("newest-first-4x", Workload { order: Order::NewestFirst, ..pool(4.0, 20.0) }),
        ("head-first-3x", Workload { sends_head_first: true, ..pool(3.0, 15.0) }),
        ("300-websockets-4x", Workload { websockets: 300, ..pool(4.0, 15.0) }),
        ("600-websockets-4x", Workload { websockets: 600, ..pool(4.0, 15.0) }),
        ("pools-4x", Workload { pools: Some(0), ..pool(4.0, 15.0) }),
        ("opened-pools-4x", Workload { pools: Some(64), settings: "shed = 'requests'", capacity: 100.0, ..pool(4.0, 10.0) }),
        ("costlier-for-5s", Workload { speed: slowing(20.0..25.0, 0.25), deadline: 10.0, onset: 20.0, ..pool(4.0, 100.0) }),
        ("late-daemon", Workload { daemon_starts: 6.2, queue: Queue::BehindProxy, ..pool(4.0, 25.0) }),
    ]
}
