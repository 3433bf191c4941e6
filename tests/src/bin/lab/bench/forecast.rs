//! What an operator is told, in the simulation: a dry run's figures, `load`, and an autoscaler fed with it.

use anyhow::Result;
use lab::{
    simulation::{Protection, simulate},
    workload::{
        Queue, Spread, Times, Workload, at_load, families, fleet,
        forecast::Forecast,
        score::{Need, Score, in_parallel},
    },
};

use super::{Figures, print_header, print_row};

pub fn run(seeds: std::ops::Range<u64>, only: &str) -> Result<()> {
    if "dry-run".contains(only) {
        dry_runs(seeds)?;
    }
    if "load".contains(only) {
        loads();
        fleets();
    }
    Ok(())
}

fn dry_runs(seeds: std::ops::Range<u64>) -> Result<()> {
    let drawn: Vec<_> =
        seeds.filter_map(|seed| families::draw(seed).transpose()).collect::<Result<_>>()?;
    let forecasts = in_parallel(&drawn, |(it, _)| {
        (Score::of(it).need == Need::Overload).then(|| Forecast::of(it))
    });
    let all: Vec<_> =
        drawn.iter().zip(forecasts).filter_map(|(it, forecast)| Some((it, forecast?))).collect();
    let verdict = |it: &Forecast| match it.doubt {
        Some(doubt) => format!("says that it cannot tell: {doubt:?}"),
        None if it.agrees() => "agrees".into(),
        None => "wrong".into(),
    };
    print_header(&[
        "overload",
        "refused % by tier, dry run",
        "enforced",
        "capacity",
        "enforced",
        "the dry run",
    ]);
    for ((workload, traits), it) in &all {
        let shares = [&it.dry, &it.enforced]
            .map(|it| it.refused.map(|it| format!("{:.0}", 100.0 * it)).join(" "));
        let capacities = [&it.dry, &it.enforced]
            .map(|it| it.capacity.map_or("–".into(), |it| format!("{it:.0}")));
        let name = format!("{}: {}", workload.seed, traits.join(", "));
        print_row(&[&[name][..], &shares, &capacities, &[verdict(it)]].concat());
    }
    let mut firsts: Vec<_> = all.iter().collect();
    firsts.sort_by_key(|((it, _), _)| families::family(it.seed));
    firsts.dedup_by_key(|((it, _), _)| families::family(it.seed));
    print_header(&[
        "overloads",
        "count",
        "agrees",
        "says that it cannot tell",
        "wrong",
        "in a tier by over 20 points",
        "in P0 or P1",
    ]);
    for (name, all) in [("the first of each family", firsts), ("all", all.iter().collect())] {
        let count = |is_it: fn(&Forecast) -> bool| {
            all.iter().filter(|(_, it)| is_it(it)).count().to_string()
        };
        print_row(&[
            name.into(),
            count(|_| true),
            count(|it| it.doubt.is_none() && it.agrees()),
            count(|it| it.doubt.is_some()),
            count(|it| it.doubt.is_none() && !it.agrees()),
            count(|it| it.doubt.is_none() && it.gap(0..4) > 0.2),
            count(|it| it.doubt.is_none() && it.gap(0..2) > 0.1),
        ]);
    }
    Ok(())
}

fn loads() {
    const LOADS: [Times; 5] = [0.5, 0.9, 1.5, 4.0, 10.0];
    let error = |workload: &Workload, truth: Times| {
        let load = simulate(workload, Protection::Shedder).load;
        100.0 * load.map_or(1.0, |it| (it.times / truth - 1.0).abs())
    };
    print_header(&["`load`'s error, %", "0.5× by the CPU", "0.5×", "0.9×", "1.5×", "4×", "10×"]);
    for (capacity, workers) in [(17.0, 1), (200.0, 8), (2000.0, 8)] {
        let server = |seed: u64| Workload {
            seed,
            computes: true,
            spread: Spread::Lognormal(0.7),
            queue: [Queue::Inside, Queue::Kernel, Queue::BehindProxy][seed as usize % 3],
            ..Workload::steady(capacity, workers, 0.5, 60.0)
        };
        let after_an_overload = |truth: Times, seed| {
            let demand = server(seed).demand.then(10.0, at_load(3.0)).then(25.0, at_load(truth));
            error(&Workload { demand, end: 80.0, ..server(seed) }, truth)
        };
        let cell = |error: &(dyn Fn(u64) -> f64 + Sync)| {
            Figures::of(&in_parallel(&[1, 2, 3, 4, 5, 6], |seed| error(*seed)), |it| *it)
                .and_highest(0)
        };
        let first =
            [format!("{capacity} requests a second"), cell(&|seed| error(&server(seed), 0.5))];
        print_row(
            &[&first[..], &LOADS.map(|truth| cell(&|seed| after_an_overload(truth, seed)))]
                .concat(),
        );
    }
}

fn fleets() {
    print_header(&["ten replicas under a threefold surge, scaled on", "replicas after each look"]);
    for (name, metric) in
        [("`shedder_load`", fleet::by_load as fn(&_) -> _), ("CPU", fleet::by_cpu)]
    {
        print_row(&[name.into(), shedder::text::list(fleet::scale(metric, 3.0, 8, 1))]);
    }
}
