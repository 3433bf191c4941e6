//! What shedder reports of the same crawler on WordPress, in a dry run and enforced.

use std::{fs, path::Path, thread};

use anyhow::{Context, Result};
use lab::{daemon::Daemon, millis, secs};
use shedder::{incidents::Incident, status::TierStatus};

use super::{
    APPS,
    app::App,
    guard::Guard,
    traffic::{self, Crawler, Traffic, USUAL_CALM},
};
use crate::bench::{Figures, interleave, print_header, print_row};

struct Report {
    /// Each tier's refused percentage, capacity, and `load` over the truth before the crawler and at its end.
    figures: [f64; 7],
    has_doubt: bool,
}

pub fn run(rounds: usize, plots: &Path) -> Result<()> {
    let mut app = App::start(&APPS[0])?;
    let capacity = Guard::Nothing.around(&mut app, |app| {
        traffic::capacity(app, secs(2))?;
        traffic::capacity(app, secs(8))
    })?;
    let rows = [(Crawler::Fixed, true), (Crawler::Fixed, false), (Crawler::Crowd(30), true)];
    let runs = interleave(rounds, &rows, |&(crawler, is_dry), seed| {
        let traffic = Traffic { capacity, crawler, calm: USUAL_CALM, overload: secs(12), seed };
        let page = (!is_dry && seed == 1).then(|| plots.join("incident.html"));
        Guard::Nothing.around(&mut app, |app| trial(app, &traffic, is_dry, page.as_deref()))
    })?;
    println!("WordPress manages {capacity:.1} pages a second");
    print_header(&[
        "crawler",
        "shedder",
        "P0 refused %",
        "P1",
        "P2",
        "P3",
        "capacity",
        "`load` over the truth, before",
        "at the end",
        "cannot tell",
    ]);
    for ((crawler, is_dry), runs) in rows.iter().zip(&runs) {
        let names = [crawler.to_string(), if *is_dry { "dry run" } else { "enforced" }.into()];
        let figures = (0..7).map(|at| {
            Figures::of(runs, |it| it.figures[at]).and_highest(if at < 5 { 0 } else { 2 })
        });
        let doubts = format!("{} of {rounds}", runs.iter().filter(|it| it.has_doubt).count());
        print_row(&names.into_iter().chain(figures).chain([doubts]).collect::<Vec<_>>());
    }
    Ok(())
}

fn trial(app: &App, traffic: &Traffic, is_dry: bool, page: Option<&Path>) -> Result<Report> {
    let flags = if is_dry { &["--dry-run"][..] } else { &[] };
    let daemon = Daemon::start(&app.pair.server, &app.file("shedder.toml", &[])?, flags)?;
    let [before, after] = thread::scope(|scope| {
        let clients = scope.spawn(|| traffic.run(app));
        let read = [traffic.calm - millis(100), traffic.overload].map(|wait| {
            thread::sleep(wait);
            daemon.service()
        });
        clients.join().expect("no panic").map(|_| read)
    })?;
    let (before, after) = (before?, after?);
    let incidents: Vec<Incident> = serde_json::from_str(&daemon.run("incidents --json")?)?;
    let incident = incidents.last().with_context(|| daemon.log())?;
    eprintln!("{}\n{}", after.summary, daemon.run(&format!("incidents {}", incident.number))?);
    if let Some(page) = page {
        // The users alone, for the recovery.
        Traffic { overload: secs(0), ..*traffic }.run(app)?;
        fs::write(page, daemon.run("incidents --html -")?)?;
    }
    // Of connections, by their first tries. A retransmission is counted a tier lower.
    let counts = |it: &TierStatus| {
        let refused = it.shed + it.would_shed + it.retries_admitted - it.retries;
        [refused, it.attempts() - it.retries].map(|it| it as f64)
    };
    let [p0, p1, p2, p3] = std::array::from_fn(|tier| {
        let [before, after] = [&before, &after].map(|it| counts(&it.tiers[tier]));
        100.0 * (after[0] - before[0]) / (after[1] - before[1])
    });
    let [calm, overloaded] = [(before.load, 1.0 / 3.0), (after.load, 3.0 + 1.0 / 3.0)]
        .map(|(load, truth)| load.unwrap_or(f64::NAN) / truth);
    let mut figures = [p0, p1, p2, p3, incident.capacity.unwrap_or(f64::NAN), calm, overloaded];
    if traffic.crawler != Crawler::Fixed {
        // A crowd has no rate of its own to compare with.
        figures = [f64::NAN; 7];
    }
    Ok(Report { figures, has_doubt: incident.doubt.is_some() })
}
