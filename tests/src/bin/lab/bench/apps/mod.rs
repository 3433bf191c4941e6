//! Real applications under a crawler: shedder beside no protection, `limit_conn` and HAProxy's queue.

mod app;
mod browser;
pub mod calm;
mod guard;
mod outcome;
pub mod rehearsal;
mod traffic;

use anyhow::{Result, ensure};
use app::{App, Recipe};
use guard::Guard::{
    self, AskedByRoute, AskedBySource, Haproxy, LimitConn, Nothing, Shedder, ShedderOnRequests,
};
use lab::{host::Side, load::raise_descriptor_limit, millis, secs};
use outcome::{COLUMNS, Outcome};
use traffic::{Crawler, ONSET, Traffic, USUAL_CALM};

use super::{Steal, figures::busy_percent, interleave, print_header, print_row};

/// Redmine is held out: do not tune the control law on it.
const APPS: [Recipe; 2] = [
    Recipe { name: "wordpress", keeps_backlog: true, tuned: [LimitConn(2), Haproxy(1, 500)] },
    Recipe { name: "redmine", keeps_backlog: false, tuned: [LimitConn(1), Haproxy(1, 1000)] },
];
const CRAWLERS: [Crawler; 3] = [Crawler::Fixed, Crawler::Crowd(30), Crawler::Crowd(150)];
const CANDIDATES: [Guard; 9] = [
    LimitConn(1),
    LimitConn(2),
    LimitConn(3),
    LimitConn(6),
    Haproxy(1, 500),
    Haproxy(1, 1000),
    Haproxy(1, 1500),
    Haproxy(2, 1000),
    Haproxy(5, 1000),
];

#[derive(clap::Args)]
pub struct Apps {
    /// Make pages cost 50% more, with the same load and settings
    #[arg(long)]
    costlier: bool,
    /// How long the crawler goes on
    #[arg(long, default_value = "10", value_parser = clap::value_parser!(u64).range(2..=60))]
    seconds: u64,
    /// Begin with a minute of calm, in place of ten seconds
    #[arg(long)]
    quiet_minute: bool,
    /// Compare settings of limit_conn and HAProxy instead
    #[arg(long)]
    tune: bool,
}

impl Apps {
    pub fn run(&self, rounds: usize, only: &str) -> Result<()> {
        raise_descriptor_limit()?;
        let apps = APPS.iter().map(|recipe| (recipe, self.rows(recipe, only)));
        let apps: Vec<_> = apps.filter(|(_, rows)| !rows.is_empty()).collect();
        ensure!(!apps.is_empty(), "no row's name has {only:?}");
        apps.iter().try_for_each(|(recipe, rows)| self.compare(recipe, rows, rounds))
    }

    /// Those whose name has any of the parts of `only` between bars.
    fn rows(&self, recipe: &Recipe, only: &str) -> Vec<(Crawler, Guard)> {
        let asked =
            if recipe.name == "wordpress" { &[AskedByRoute, AskedBySource][..] } else { &[] };
        let usual = [&[Nothing, Shedder, ShedderOnRequests], asked, &recipe.tuned].concat();
        let guards = if self.tune { &CANDIDATES[..] } else { &usual };
        let rows = CRAWLERS.iter().flat_map(|&crawler| guards.iter().map(move |&it| (crawler, it)));
        // That crawler makes one request on each connection, so the row would repeat the one before.
        rows.filter(|row| *row != (Crawler::Fixed, ShedderOnRequests))
            .filter(|row| only.split('|').any(|part| name(recipe, row).contains(part)))
            .collect()
    }

    fn compare(&self, recipe: &Recipe, rows: &[(Crawler, Guard)], rounds: usize) -> Result<()> {
        eprintln!("seeding {}", recipe.name);
        let mut app = App::start(recipe)?;
        let [usual, capacity] = Nothing.around(&mut app, |app| self.capacities(app))?;
        let overload = secs(self.seconds);
        let calm = if self.quiet_minute { ONSET } else { USUAL_CALM };
        let runs = interleave(rounds, rows, |row @ &(crawler, guard), seed| {
            // Only shedder learns anything from the calm.
            let calm = if guard.is_shedder() { calm } else { millis(500) };
            let traffic = Traffic { capacity: usual, crawler, calm, overload, seed };
            let outcome = guard.around(&mut app, |app| {
                let steal = Steal::start()?;
                std::thread::scope(|scope| {
                    let own = guard.is_asked().then(|| scope.spawn(|| traffic.own_answers(app)));
                    let busy = scope.spawn(|| {
                        std::thread::sleep(calm);
                        busy_percent(Side::Server.cpu(), overload)
                    });
                    let records = traffic.run(app)?;
                    let own = own.map_or(Ok(f64::NAN), |it| it.join().expect("no panic"))?;
                    let others = [busy.join().expect("no panic")?, own, steal.percent()?];
                    Ok(Outcome::new(&records, overload, capacity, others))
                })
            })?;
            eprintln!("{}: {outcome}", name(recipe, row));
            Ok(outcome)
        })?;

        let before = if self.costlier { format!(", down from {usual:.1}") } else { String::new() };
        println!("\n{}: {capacity:.1} pages a second{before}", recipe.name);
        print_header(&[&["crawler", "protection"][..], &COLUMNS.map(|column| column.0)].concat());
        for ((crawler, guard), runs) in rows.iter().zip(&runs) {
            let names = [crawler.to_string(), guard.to_string()];
            print_row(&names.into_iter().chain(Outcome::cells(runs)).collect::<Vec<_>>());
        }
        Ok(())
    }

    /// The usual capacity, which sets the load, and the one during the trials.
    fn capacities(&self, app: &App) -> Result<[f64; 2]> {
        eprintln!("measuring its capacity");
        // Caches and pools fill.
        traffic::capacity(app, secs(2))?;
        let usual = traffic::capacity(app, secs(8))?;
        eprintln!("it manages {usual:.1} pages a second");
        if !self.costlier {
            return Ok([usual; 2]);
        }
        app.add_to_each_page(0.5 / usual)?;
        Ok([usual, traffic::capacity(app, secs(8))?])
    }
}

fn name(recipe: &Recipe, (crawler, guard): &(Crawler, Guard)) -> String {
    format!("{}, {crawler}, {guard}", recipe.name)
}
