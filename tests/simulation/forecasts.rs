//! What an operator or an autoscaler is told: a dry run's figures, and `load`.

use lab::workload::{Queue, Spread, Workload, at_load, fleet, forecast::Forecast};
use shedder::engine::Doubt;

use crate::run;

#[test]
fn a_dry_run_on_a_slow_server_tells_what_enforcement_does() {
    for (queue, seed) in [Queue::Kernel, Queue::Inside, Queue::Unread].into_iter().zip(1..) {
        let spike = Workload::spike(33.0, 4, 4.0, 10.0..30.0, 30.0);
        let it = Forecast::of(&Workload { queue, seed, ..spike });
        assert!(it.agrees() && it.doubt.is_none(), "{queue:?}: {:?}", it.dry.refused);
        assert!(
            it.dry.capacity.is_some_and(|it| (28.0..38.0).contains(&it)),
            "{:?}",
            it.dry.capacity
        );
    }
}

#[test]
fn a_dry_run_says_so_where_it_cannot_tell() {
    let crowd = Workload::called("crowd-of-45").unwrap();
    let retrying = Workload { retries: 3, ..Workload::spike(200.0, 8, 3.0, 5.0..15.0, 15.0) };
    let doubts = [crowd, retrying].map(|it| Forecast::of(&it).doubt);
    assert_eq!(doubts, [Some(Doubt::ClientsWait), Some(Doubt::Retries)]);
}

#[test]
fn load_is_a_bound_by_the_cpu_until_an_overload_and_then_goes_past_one() {
    let calm = Workload {
        computes: true,
        spread: Spread::Lognormal(0.7),
        ..Workload::steady(200.0, 8, 0.5, 10.0)
    };
    let load = run(&calm, 1).load.expect("the CPU bounds capacity");
    assert!(load.is_bound && (0.35..0.65).contains(&load.times), "{load:?}");
    for times in [0.5, 2.0, 10.0] {
        let demand = calm.demand.clone().then(5.0, at_load(3.0)).then(12.0, at_load(times));
        // So patient that refused clients retransmit.
        let workload = Workload { demand, end: 30.0, deadline: 5.0, ..calm.clone() };
        let outcome = run(&workload, 1);
        let load = outcome.load.expect("it was measured");
        let truth = outcome.made(20.0..30.0).count() as f64 / 10.0 / workload.capacity;
        assert!(!load.is_bound && (load.times / truth - 1.0).abs() < 0.15, "{truth}: {load:?}");
    }
}

#[test]
fn an_autoscaler_on_load_has_enough_in_two_steps_and_on_cpu_has_not() {
    let replicas = fleet::scale(fleet::by_load, 3.0, 6, 1);
    assert!(replicas[1..].iter().all(|it| (27..=34).contains(it)), "{replicas:?}");
    assert!(fleet::scale(fleet::by_cpu, 3.0, 2, 1)[1] < 24);
}
