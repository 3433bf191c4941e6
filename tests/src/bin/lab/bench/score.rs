//! The score: workloads in the simulation, with no protection, with shedder and with an ideal queue.

use std::{fs, path::Path, time::Instant};

use anyhow::Result;
use lab::{
    simulation::{Protection, simulate},
    source,
    workload::{
        Outcome, Share, Workload, named,
        score::{Need, Score, in_parallel, three_ways},
        standing::{HEADER, RECORD, RECORDED_SEEDS, Row, Scored, score_seeds},
    },
};

use shedder::config::Source;

use super::{plot, print_header, print_row};

const WORST_LISTED: usize = 15;
const PLOTTED_INTERVALS: u32 = 40;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// How many workloads to draw
    #[arg(long, default_value_t = 1000)]
    workloads: u64,
    /// The first one's seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// The service's keys in place of each workload's own, such as "law = 'ladder'"
    #[arg(long, value_name = "TOML")]
    set: Option<String>,
    /// Show one workload, by its seed or name, and plot it
    #[arg(long, value_name = "SEED")]
    replay: Option<String>,
    /// With --replay, print every tick of the engine
    #[arg(long, requires = "replay")]
    ticks: bool,
    /// Write the figures that the tests hold each family to
    #[arg(long, conflicts_with_all = ["workloads", "from", "set", "replay"])]
    record: bool,
}

impl Options {
    pub fn seeds(&self) -> std::ops::Range<u64> {
        self.from..self.from + self.workloads
    }

    pub fn run(&self, plots: &Path) -> Result<()> {
        let settings = self.set.clone().map(|keys| &*keys.leak());
        let adjust = |it: Workload| Workload { settings: settings.unwrap_or(it.settings), ..it };
        Source::default().parse(&adjust(Workload::steady(1.0, 1, 0.0, 0.0)).config("::/0"))?;
        if let Some(name) = &self.replay {
            return self.replay(name, &adjust(Workload::called(name)?), plots);
        }
        if std::env::var_os("SHEDDER_TRACES").is_none() {
            anyhow::ensure!(
                !self.record,
                "set SHEDDER_TRACES, or that family would not be recorded"
            );
            eprintln!("skipped the family `traces`: SHEDDER_TRACES names no folder");
        }
        if self.record {
            let rows = Row::by_family(&score_seeds(RECORDED_SEEDS, adjust)?);
            let rows: String = rows.iter().map(|row| format!("{row}\n")).collect();
            return Ok(fs::write(source(RECORD), format!("{HEADER}\n{rows}"))?);
        }
        let (start, all) = (Instant::now(), score_seeds(self.seeds(), adjust)?);
        let took = start.elapsed();
        let of_need = |need| Row::of(need, all.iter().filter(move |it| it.score.need == need));
        let needs = [Need::Harmless, Need::Ambiguous, Need::Congested, Need::Overload].map(of_need);
        println!("{HEADER}");
        let totals = needs.into_iter().chain([Row::of("all", all.iter())]).flatten();
        Row::by_family(&all).into_iter().chain(totals).for_each(|row| println!("{row}"));

        let (names, workloads): (Vec<_>, Vec<_>) = named::all().into_iter().unzip();
        print_scores(
            "workload",
            names.into_iter().zip(&in_parallel(&workloads, |it| Score::of(&adjust(it.clone())))),
        );
        print_worst(&all);
        println!("\n{} workloads took {took:.0?}. `--replay SEED` shows one.", all.len());
        Ok(())
    }

    fn replay(&self, name: &str, workload: &Workload, plots: &Path) -> Result<()> {
        let outcomes = three_ways(workload);
        let traced = self.ticks.then(|| simulate(workload, Protection::TracedShedder));
        let Outcome { log, warnings, .. } = traced.as_ref().unwrap_or(&outcomes[1]);
        println!("{workload:.3?}\n\n{log}");
        warnings.iter().for_each(|warning| println!("at the end: {warning}"));
        print_scores("workload", [(name, &Score::judge(workload, &outcomes))].into_iter());

        let width = workload.end / f64::from(PLOTTED_INTERVALS);
        let point = |outcome: &Outcome, start: f64| {
            let work = outcome.useful_work(start..start + width);
            (start + width / 2.0, work.map(|it| 100.0 * it / width / workload.workers as f64))
        };
        let points =
            |it| (0..PLOTTED_INTERVALS).map(|at| point(it, width * f64::from(at))).collect();
        let titles = ["no protection", "shedder", "ideal"];
        let panels: Vec<_> = titles.into_iter().zip(outcomes.iter().map(points)).collect();
        let path = plots.join(format!("workload-{name}.svg"));
        plot::stacked(&path, "seconds", workload.end, &panels)?;
        println!("\nThe plot is in {}.", path.display());
        Ok(())
    }
}

/// Harm comes first, since it is worse than failing to help.
fn print_worst(all: &[Scored]) {
    let mut missing: Vec<_> = all.iter().filter(|it| !it.score.holds()).collect();
    let badness = |it: &Scored| 10.0 * it.score.harm() + it.score.loss().iter().sum::<f64>();
    missing.sort_by(|left, right| badness(right).total_cmp(&badness(left)));
    let worst = missing.iter().take(WORST_LISTED);
    print_scores(
        "the worst",
        worst.map(|it| (format!("{}: {}", it.seed, it.traits.join(", ")), &it.score)),
    );
}

fn print_scores<'a>(title: &str, scores: impl Iterator<Item = (impl ToString, &'a Score)>) {
    print_header(&[
        title,
        "is",
        "P0 % (unprotected, ideal)",
        "P1 %",
        "work, % of ideal",
        "P0 median ms",
        "refused %",
        "misses",
    ]);
    let percent = |share: Share| format!("{:.0}", 100.0 * share);
    for (name, score) in scores {
        let ways = [score.shedder, score.unprotected, score.ideal];
        let tier = |tier: usize| {
            let [shedder, unprotected, ideal] = ways.map(|it| percent(it.tiers[tier]));
            format!("{shedder} ({unprotected}, {ideal})")
        };
        let work = percent(score.shedder.useful_work / score.ideal.useful_work);
        let refused = format!("{:.1}", 100.0 * score.refused);
        print_row(&[
            name.to_string(),
            score.need.to_string(),
            tier(0),
            tier(1),
            work,
            Some(score.p0_median)
                .filter(|it| it.is_finite())
                .map_or("–".into(), |it| format!("{:.0}", 1e3 * it)),
            refused,
            score.misses().join(", "),
        ]);
    }
}
