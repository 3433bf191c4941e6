//! Users, and the crawler that joins them.

use std::{cell::RefCell, fmt, rc::Rc, time::Duration};

use anyhow::{Result, ensure};
use fastrand::Rng;
use lab::{
    load::{Load, Record, Records},
    millis, secs,
};
use shedder_common::Tier;
use tokio::{
    task::{JoinSet, spawn_local},
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};

use super::{
    app::App,
    browser::{Browser, browse, site},
};

pub const DEADLINE: Duration = secs(2);
/// When the crawler begins, and how much of the time before that is usually played.
pub const ONSET: Duration = secs(60);
pub const USUAL_CALM: Duration = secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Crawler {
    /// Asks at three times capacity whatever happens, on a connection for each page.
    Fixed,
    /// This many kept-alive connections, each of which waits for its answer.
    Crowd(usize),
}

impl fmt::Display for Crawler {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Fixed => write!(f, "fixed 3x"),
            Self::Crowd(size) => write!(f, "crowd of {size}"),
        }
    }
}

pub struct Traffic {
    /// Pages a second.
    pub capacity: f64,
    pub crawler: Crawler,
    /// How much of the time before [`ONSET`] is played. What follows does not depend on it.
    pub calm: Duration,
    pub overload: Duration,
    pub seed: u64,
}

impl Traffic {
    /// Returns every user's visit, and the crawler's pages that had been answered by the end of those.
    pub fn run(&self, app: &App) -> Result<Records> {
        let users = self.capacity / 9.0;
        let crawler = if self.crawler == Crawler::Fixed { 3.0 * self.capacity } else { 0.0 };
        let phases =
            [(ONSET, [users, users, users, 0.0]), (self.overload, [users, users, users, crawler])];
        let schedule = Load { seed: self.seed, ..Load::new(site(), &phases) }.schedule();
        browse(&app.pair.client, async || {
            let scene = Scene::new(app, Instant::now() - (ONSET - self.calm));
            if let Crawler::Crowd(size) = self.crawler {
                scene.add_crowd(size, ONSET, self.seed);
            }
            let (mut visits, mut random) = (JoinSet::new(), Rng::with_seed(self.seed));
            for record in schedule {
                let (scene, mut random) = (scene.clone(), random.fork());
                if record.at < ONSET - self.calm {
                    continue;
                }
                let fetch = async move {
                    sleep_until(scene.start + record.at).await;
                    let page = random.usize(..scene.pages.len());
                    scene.fetch(&mut Browser::new(record.tier), record, page).await;
                };
                if record.tier == Tier::P3 {
                    spawn_local(fetch);
                } else {
                    visits.spawn_local(fetch);
                }
            }
            visits.join_all().await;
            sleep_until(scene.start + ONSET + self.overload).await;
            Records(scene.ended.take())
        })
    }

    /// The percentage served of P3's requests that nginx answers by itself, during the overload.
    pub fn own_answers(&self, app: &App) -> Result<f64> {
        const PATHS: [&str; 2] = ["/?cached=1", "/file"];
        browse(&app.pair.client, async || {
            let is_served = async |path| {
                matches!(timeout(DEADLINE, Browser::new(Tier::P3).get(path)).await, Ok(Ok(_)))
            };
            let (onset, mut served) = (Instant::now() + self.calm, 0);
            is_served(PATHS[0]).await;
            let count = 10 * self.overload.as_secs() as u32;
            for (step, path) in (0..count).zip(PATHS.into_iter().cycle()) {
                sleep_until(onset + step * millis(100)).await;
                served += u32::from(is_served(path).await);
            }
            100.0 * f64::from(served) / f64::from(count)
        })
    }
}

/// Every request of `load` as a visit, and how it ended.
pub fn visits(app: &App, load: &Load) -> Result<Records> {
    browse(&app.pair.client, async || {
        let (scene, mut visits) = (Scene::new(app, Instant::now()), JoinSet::new());
        for (page, record) in load.schedule().into_iter().enumerate() {
            let scene = scene.clone();
            visits.spawn_local(async move {
                sleep_until(scene.start + record.at).await;
                scene.fetch(&mut Browser::new(record.tier), record, page).await
            });
        }
        visits.join_all().await;
        Records(scene.ended.take())
    })
}

/// Pages a second, for a crowd that keeps the server busy.
pub fn capacity(app: &App, lasting: Duration) -> Result<f64> {
    let records = browse(&app.pair.client, async || {
        let scene = Scene::new(app, Instant::now());
        scene.add_crowd(3, Duration::ZERO, 0);
        sleep(lasting).await;
        scene.ended.take()
    })?;
    let ends: Vec<_> = records.iter().filter_map(Record::served_at).collect();
    ensure!(ends.len() == records.len() && ends.len() > 1, "pages fail with no overload");
    Ok((ends.len() - 1) as f64 / (ends[ends.len() - 1] - ends[0]).as_secs_f64())
}

/// What the clients of one trial share.
struct Scene {
    start: Instant,
    pages: Vec<String>,
    ended: RefCell<Vec<Record>>,
}

impl Scene {
    fn new(app: &App, start: Instant) -> Rc<Self> {
        Rc::new(Self { start, pages: app.pages.clone(), ended: RefCell::default() })
    }

    fn add_crowd(self: &Rc<Self>, size: usize, at: Duration, seed: u64) {
        let mut random = Rng::with_seed(!seed);
        for _ in 0..size {
            let (scene, mut random) = (self.clone(), random.fork());
            spawn_local(async move {
                sleep_until(scene.start + at).await;
                let mut browser = Browser::new(Tier::P3);
                // In order, so that even a few pages have the site's mix of costs.
                for page in random.usize(..scene.pages.len()).. {
                    let record = Record::due(scene.start.elapsed(), Tier::P3, None);
                    if !scene.fetch(&mut browser, record, page).await {
                        // Neither spinning on refusals, nor all coming back at once.
                        sleep(millis(random.u64(..1000))).await;
                    }
                }
            });
        }
    }

    /// A user leaves at the deadline, and the crawler waits on. Returns whether it was served.
    async fn fetch(&self, browser: &mut Browser, mut record: Record, page: usize) -> bool {
        let (due, page) = (self.start + record.at, &self.pages[page % self.pages.len()]);
        let is_served = match record.tier {
            Tier::P3 => browser.get(page).await.is_ok(),
            _ => matches!(timeout_at(due + DEADLINE, browser.visit(page)).await, Ok(Ok(()))),
        };
        record.latency = is_served.then(|| due.elapsed());
        self.ended.borrow_mut().push(record);
        is_served
    }
}
