//! A long calm on WordPress and on a fast server, in which nothing should be refused.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use fastrand::Rng;
use lab::{
    daemon::Daemon,
    host::{Pair, Side},
    load::{Load, Records},
    millis,
    peers::wait_for_listener,
    secs,
    servers::Tree,
};
use rustix::process::{Signal, kill_process};
use tempfile::TempDir;

use super::{APPS, app::App, browser::site, guard::Guard, traffic};
use crate::bench::{CONFIG, PORT, print_header, print_row};

const MINUTE: Duration = secs(60);
/// The mean load over capacity. A burst lasts up to a second, and at four times the mean it still fits.
const MEAN_LOAD: f64 = 0.2;
const FAST_RATE: f64 = 400.0;
const NGINX: &str = "daemon off; pid pid; error_log log; events {} \
    http { access_log off; server { listen 8080; return 200 hello; } }";

/// One minute of a rate that changes by chance.
fn bursts(mean_rate: f64, random: &mut Rng) -> Load {
    let (mut phases, mut left) = (Vec::new(), MINUTE);
    while !left.is_zero() {
        let lasting = millis(random.u64(100..1000)).min(left);
        let rate = mean_rate * (-random.f64().ln()).min(4.0);
        phases.push((lasting, [rate / 4.0; 4]));
        left -= lasting;
    }
    Load { seed: random.u64(..), deadline: traffic::DEADLINE, ..Load::new(site(), &phases) }
}

/// Takes what it can get of the servers' CPU.
fn neighbour(lasting: Duration) -> Result<()> {
    Side::Server.pin_thread()?;
    let start = Instant::now();
    while start.elapsed() < lasting {}
    Ok(())
}

struct Subject<'a> {
    name: &'a str,
    daemon: Daemon,
    server: (&'a Tree, Signal),
    /// Requests made, and those that were not served in time.
    made: usize,
    missed: usize,
}

impl Subject<'_> {
    fn reload(&self) -> Result<()> {
        kill_process(self.server.0.master()?, self.server.1)?;
        self.daemon.run("reload").map(drop)
    }

    fn add(&mut self, records: &Records) {
        self.made += records.0.len();
        self.missed += records.0.iter().filter(|it| it.latency.is_none()).count();
    }

    fn row(&self) -> Result<Vec<String>> {
        let tiers = self.daemon.service()?.tiers;
        let refused: u64 = tiers.iter().map(|it| it.shed + it.requests_shed).sum();
        let share = format!("{:.4}", 100.0 * refused as f64 / self.made as f64);
        let counts = [self.made, self.missed, refused as usize].map(|it| it.to_string());
        Ok([&[self.name.into()][..], &counts, &[share]].concat())
    }
}

pub fn run(minutes: usize) -> Result<()> {
    let mut app = App::start(&APPS[0])?;
    Guard::Nothing.around(&mut app, |app| {
        traffic::capacity(app, secs(2))?;
        compare(app, traffic::capacity(app, secs(8))?, minutes)
    })
}

fn compare(app: &App, capacity: f64, minutes: usize) -> Result<()> {
    let (pair, directory) = (Pair::new()?, TempDir::new()?);
    pair.client.sysctl("ipv4/tcp_max_tw_buckets", "1000")?;
    fs::write(directory.path().join("config"), NGINX)?;
    let nginx = ["nginx", "-p", ".", "-c", "config", "-e", "log"];
    let nginx = Tree::start(&pair.server, directory.path(), &nginx)?;
    wait_for_listener(&pair.server, PORT)?;
    let subject = |name, daemon, server| Subject { name, daemon, server, made: 0, missed: 0 };
    let mut subjects = [
        subject("WordPress", Guard::Shedder.shedder(app)?, (&app.server, Signal::USR2)),
        subject("nginx", Daemon::start(&pair.server, CONFIG, &[])?, (&nginx, Signal::HUP)),
    ];
    // So that two runs at once, each kept to one CPU, are not the same.
    let mut random = Rng::with_seed(Side::Server.cpu() as u64);
    for minute in 1..=minutes {
        let [visits, requests] =
            [MEAN_LOAD * capacity, FAST_RATE].map(|it| bursts(it, &mut random));
        let [reload_at, neighbour_at] = [(); 2].map(|()| millis(random.u64(..50_000)));
        let lasting = millis(random.u64(1000..5000));
        let records = thread::scope(|scope| {
            let visits = scope.spawn(|| traffic::visits(app, &visits));
            let requests = scope.spawn(|| requests.run(&pair.client));
            let neighbour = scope.spawn(|| {
                thread::sleep(neighbour_at);
                neighbour(lasting)
            });
            thread::sleep(reload_at);
            subjects.iter().try_for_each(Subject::reload)?;
            neighbour.join().expect("no panic")?;
            anyhow::Ok([visits.join().expect("no panic")?, requests.join().expect("no panic")?])
        })?;
        for (subject, records) in subjects.iter_mut().zip(&records) {
            subject.add(records);
            eprintln!("minute {minute}: {}", subject.row()?.join(" "));
        }
    }
    subjects.iter().for_each(|subject| eprintln!("{}", subject.daemon.log()));
    println!("{minutes} minutes; WordPress manages {capacity:.1} pages a second");
    print_header(&["server", "asked", "not served in 2 s", "refused", "refused %"]);
    for subject in &subjects {
        print_row(&subject.row()?);
    }
    Ok(())
}
