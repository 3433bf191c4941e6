//! A thousand random hosts and loads, each with shedder and without.

use std::thread;

use fastrand::Rng;

use crate::{
    host::run,
    outcome::Outcome,
    scenario::{ByTime, Cost, Order, Queue, Scenario, at_load},
};

const ONSET: usize = 3;
const END: usize = 9;
/// By then an overload must be held.
const SETTLED: usize = 7;

fn between(random: &mut Rng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(random.f64())
}

fn step<T: Copy + Send + Sync + 'static>(before: T, after: T) -> ByTime<T> {
    Box::new(move |now| if now < ONSET as f64 { before } else { after })
}

fn host(random: &mut Rng) -> Scenario {
    let capacity = between(random, 120.0, 600.0);
    let workers = (capacity * between(random, 0.003, 0.06)).ceil() as usize;
    let queues = [Queue::Kernel, Queue::Unread, Queue::Inside, Queue::BehindProxy];
    let costs = [Cost::Constant, Cost::Exponential, Cost::Lognormal, Cost::Uneven];
    let (queue, cost) = (queues[random.usize(..4)], costs[random.usize(..4)]);
    let uses_cpu = workers <= 4 && random.bool();
    let is_shared = uses_cpu && queue == Queue::Inside && cost == Cost::Constant;
    let polls = if random.u8(..5) == 0 { 0.3 * random.f64() } else { 0.0 };
    Scenario {
        queue,
        cost,
        uses_cpu,
        order: if is_shared { Order::Shared } else { Order::OldestFirst },
        backlog: [128, 511, 4096][random.usize(..3)],
        round_trip: between(random, 0.0002, 0.02),
        long_polls: (Box::new(move |_| polls), 2.0),
        deadline: (25.0 * workers as f64 / capacity).max(0.9),
        ..Scenario::steady(capacity, workers, 0.0, END as f64)
    }
}

/// Every tenth is of a kind that shedding connections cannot hold, but must not make worse.
fn overload(seed: u64) -> (Scenario, bool) {
    let random = &mut Rng::with_seed(seed);
    let (calm, load) = (between(random, 0.4, 0.8), between(random, 1.5, 10.0));
    let scenario = Scenario { demand: step(at_load(calm), at_load(load)), ..host(random) };
    match seed % 20 {
        0 => (Scenario { kept_alive: true, queue: Queue::Inside, ..scenario }, false),
        10 => (Scenario { order: Order::NewestFirst, queue: Queue::Inside, ..scenario }, false),
        _ => (scenario, true),
    }
}

fn look_alike(seed: u64) -> Scenario {
    let random = &mut Rng::with_seed(seed);
    let (load, onset) = (between(random, 0.3, 0.75), ONSET as f64);
    let calm = Scenario { demand: step(at_load(load), at_load(load)), ..host(random) };
    match seed % 7 {
        0 => {
            let busy = at_load(between(random, 0.8, 0.9));
            Scenario { demand: step(busy, busy), ..calm }
        }
        1 => Scenario { demand: step(at_load(load / 10.0), at_load(load)), ..calm },
        2 => {
            let stalls = std::iter::once(onset..onset + between(random, 0.1, 3.0)).collect();
            Scenario { stalls, ..calm }
        }
        3 => {
            let polls = between(random, 0.1, 0.5);
            let before = if random.bool() { polls } else { 0.0 };
            Scenario { long_polls: (step(before, 3.0 * polls), 2.0), ..calm }
        }
        4 => {
            let slower = between(random, 5.0, 50.0);
            let workers = (calm.workers as f64 * slower) as usize;
            let (cost_factor, deadline) = (step(1.0 / slower, 1.0), calm.deadline * slower);
            Scenario { workers, cost_factor, deadline, uses_cpu: false, ..calm }
        }
        5 => Scenario { listeners: (random.usize(3..=8), onset), ..calm },
        _ => Scenario { kept_alive: true, stalls: vec![onset..onset + 1.0, 6.0..6.2], ..calm },
    }
}

/// Runs a scenario both ways, asserts that shedder is no worse for P0 and P1, and returns its outcome.
fn compare(seed: u64, scenario: Scenario) -> Outcome {
    let with = run(&scenario, seed);
    if with.refused(0..END) > 0.0 {
        let without = run(&scenario.unprotected(), seed);
        for tier in [0, 1] {
            let [with_it, alone] = [&with, &without].map(|outcome| outcome.served(0..END, tier));
            assert!(
                with_it >= alone - 0.02,
                "seed {seed}, P{tier}: {with_it} < {alone}\n{}",
                with.log
            );
        }
    }
    with
}

fn on_two_threads<T: Send>(seeds: u64, judge: impl Fn(u64) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let other = scope.spawn(|| (0..seeds / 2).map(&judge).collect::<Vec<_>>());
        let own: Vec<_> = (seeds / 2..seeds).map(&judge).collect();
        other.join().expect("it has said why").into_iter().chain(own).collect()
    })
}

#[test]
fn overloads_are_held_and_never_made_worse() {
    let figures = on_two_threads(500, |seed| {
        let (scenario, can_be_held) = overload(seed);
        let (capacity, outcome) = (scenario.capacity, compare(seed, scenario));
        let [p0, p1] = [0, 1].map(|tier| outcome.served(SETTLED..END, tier));
        can_be_held.then(|| (seed, [outcome.goodput(SETTLED..END) / capacity, p0, p1]))
    });
    let figures: Vec<_> = figures.into_iter().flatten().collect();
    let below = |least: [f64; 3]| -> Vec<_> {
        figures
            .iter()
            .filter(|(_, it)| it.iter().zip(least).any(|(it, least)| *it < least))
            .collect()
    };
    // Two seconds of a few hundred uneven requests are a tenth off capacity by chance alone.
    let (short, lost) = (below([0.85, 0.99, 0.99]), below([0.6, 0.9, 0.9]));
    let goodput = figures.iter().map(|(_, it)| it[0]).sum::<f64>() / figures.len() as f64;
    println!(
        "mean goodput {goodput:.3}; {} of {} fall short: {short:.2?}",
        short.len(),
        figures.len()
    );
    assert!(goodput >= 0.97 && short.len() * 20 <= figures.len() && lost.is_empty(), "{lost:.2?}");
}

#[test]
fn look_alikes_are_left_alone() {
    let refused =
        on_two_threads(500, |seed| (seed, compare(seed, look_alike(seed)).refused_share(0..END)));
    let mean = refused.iter().map(|(_, share)| share).sum::<f64>() / refused.len() as f64;
    let over: Vec<_> = refused.iter().filter(|(_, share)| *share > 0.001).collect();
    println!("mean share refused {mean:.5}; {} over a thousandth: {over:.4?}", over.len());
    assert!(mean <= 0.0005 && over.len() * 50 <= refused.len());
}
