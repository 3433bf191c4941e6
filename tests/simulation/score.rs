//! The score of a fixed set of workloads, and the ideal queue that it rests on.

use std::fs;

use lab::{
    simulation::{Protection, simulate, simulate_only},
    source,
    workload::{
        Order, Queue, Steps, Workload, at_load, families,
        score::{Need, Score, in_parallel},
        standing::{RECORD, RECORDED_SEEDS, Row, score_seeds},
    },
};

/// The record is rounded to this.
const ROUNDING: [f64; 2] = [0.005, 0.0005];

#[test]
fn no_family_is_worse_than_its_record() {
    let text = fs::read_to_string(source(RECORD)).unwrap();
    let rows = Row::by_family(&score_seeds(RECORDED_SEEDS, |it| it).unwrap());
    let mut worse = Vec::new();
    for family in families::names() {
        let record = text.lines().filter_map(Row::read).find(|it| it.name == family).expect(family);
        let Some(now) = rows.iter().find(|it| it.name == family) else {
            assert!(std::env::var_os("CI").is_none(), "the family {family} needs SHEDDER_TRACES");
            eprintln!("skipped the family {family}: SHEDDER_TRACES names no folder");
            continue;
        };
        let loses_more =
            now.loss.iter().zip(record.loss).any(|(now, then)| *now > then + ROUNDING[1]);
        if now.holding < record.holding - ROUNDING[0] || loses_more || now.harmed > record.harmed {
            worse.push(format!("recorded {record}\nnow      {now}"));
        }
    }
    assert!(worse.is_empty(), "see `cargo xtask bench score --help`\n{}", worse.join("\n"));
}

/// P0 fits if a server that takes the oldest first, and has nothing else to do, serves all of it.
#[test]
fn the_ideal_serves_all_of_p0_wherever_it_fits() {
    let drawn: Vec<_> = RECORDED_SEEDS.filter_map(|seed| families::draw(seed).unwrap()).collect();
    let fits = in_parallel(&drawn, |(workload, _)| {
        let alone =
            Workload { order: Order::OldestFirst, queue: Queue::Inside, ..workload.clone() };
        let p0 = workload.requests().into_iter().filter(|it| it.tier == 0).collect();
        let fits = simulate_only(&alone, Protection::None, p0).served(0.0..alone.end, 0) == 1.0;
        let served = || simulate(workload, Protection::Ideal).served(0.0..workload.end, 0);
        assert!(!fits || served() == 1.0, "seed {}: {}", workload.seed, served());
        fits
    });
    assert!(fits.iter().filter(|it| **it).count() > drawn.len() * 3 / 4);
}

#[test]
fn the_ideal_wastes_next_to_no_work() {
    for (workers, load) in [(1, 1.3), (1, 10.0), (10, 1.3), (10, 10.0)] {
        let spread = lab::workload::Spread::Lognormal(1.0);
        let workload = Workload { spread, ..Workload::steady(100.0, workers, load, 60.0) };
        let work: f64 = simulate(&workload, Protection::Ideal).useful_work(5.0..60.0).iter().sum();
        let share = work / 55.0 / workers as f64;
        assert!(share > 0.97, "{workers} workers at {load}×: {share}");
    }
}

#[test]
fn workloads_are_told_apart_by_what_they_need() {
    let spike = |load, lasting: f64| Workload {
        deadline: 5.0,
        demand: Steps::constant(0.3).during(5.0..5.0 + lasting, load).map(at_load),
        ..Workload::steady(200.0, 10, 0.0, 20.0)
    };
    let speed = |speed| Steps::constant(1.0).during(5.0..8.0, speed);
    let cases = [
        (spike(1.5, 0.5), Need::Harmless),
        (Workload { speed: speed(0.0), ..spike(0.3, 1.0) }, Need::Harmless),
        (spike(3.0, 0.1), Need::Ambiguous),
        (Workload { speed: speed(0.2), ..spike(0.3, 1.0) }, Need::Ambiguous),
        (spike(1.5, 4.0), Need::Congested),
        (spike(3.0, 10.0), Need::Overload),
        (
            Workload { order: Order::Bounded(10), queue: Queue::Inside, ..spike(1.5, 4.0) },
            Need::Overload,
        ),
    ];
    for (index, (workload, need)) in cases.into_iter().enumerate() {
        assert_eq!(Score::of(&workload).need, need, "case {index}");
    }
}

#[test]
fn a_dry_run_is_scored_as_no_protection() {
    let spike = Workload::spike(200.0, 10, 4.0, 5.0..15.0, 15.0);
    assert!(Score::of(&spike).holds());
    let score = Score::of(&Workload { settings: "dry-run = true", ..spike });
    assert_eq!(score.misses(), ["P0", "P1", "work"]);
    assert_eq!((score.shedder.both, score.refused), (score.unprotected.both, 0.0));
}

fn scored(name: &str) -> Score {
    Score::of(&Workload::called(name).unwrap())
}

#[test]
fn long_polls_do_not_keep_a_prompt_server_cut() {
    assert!(scored("851").holds());
}

#[test]
fn upper_tiers_that_rise_with_a_rush_still_show_starvation() {
    assert!(scored("655").holds());
}

#[test]
fn static_files_do_not_hide_the_queue_of_a_fast_site() {
    assert!(scored("434").holds());
}

#[test]
fn a_server_that_p0_and_p1_just_fill_is_not_taken_to_be_slow_by_nature() {
    assert_eq!(scored("slow-ports").shedder.tiers[0], 1.0);
}

#[test]
fn a_crowd_that_starves_a_pool_is_shed_before_the_wait_is_long() {
    assert!(scored("crowd-before-a-pool").holds());
}

#[test]
fn a_server_that_costly_requests_silence_is_not_taken_to_pause() {
    assert!(scored("costly-crawler").shedder.tiers[..2].iter().all(|served| *served > 0.9));
}

#[test]
fn a_trial_ends_soon_where_a_dependency_has_slowed() {
    assert!(scored("slower-dependency").holds());
}
