//! The scraper thread: reads `app` signals from applications' metrics pages, each at its own pace.

use std::{collections::BTreeMap, sync::mpsc::SyncSender, time::Duration};

use tokio::{runtime::Runtime, sync::mpsc::UnboundedReceiver, task::JoinSet};

use super::messages::{Scraped, ToControl};
use crate::{
    clock,
    config::{Page, Scrape},
    daemon::plan::{Plan, Slot},
    observe::{
        exposition,
        scrape::{Fetched, PATIENCE, fetch},
    },
};

const SHORTEST_PERIOD: Duration = Duration::from_millis(100);
const LONGEST_PERIOD: Duration = Duration::from_secs(6);
const BYTES_PER_SECOND: f64 = 1e6;
/// How long a value outlasts the time by which the next must have come.
const GRACE: Duration = Duration::from_millis(500);

/// The application spends at most a third of its time on the page, and we a hundredth on summing.
fn period(bytes: usize, fetching: Duration, summing: Duration) -> Duration {
    let by_size = Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND);
    by_size.max(fetching * 3).max(summing * 100).clamp(SHORTEST_PERIOD, LONGEST_PERIOD)
}

pub fn run(runtime: &Runtime, mut plans: UnboundedReceiver<Plan>, control: &SyncSender<ToControl>) {
    runtime.block_on(async {
        let mut followers = JoinSet::new();
        while let Some(plan) = plans.recv().await {
            followers.shutdown().await;
            let mut pages = BTreeMap::<&Page, Vec<_>>::new();
            for slot in plan.slots.iter() {
                for scrape in &slot.service.scrapes {
                    pages.entry(&scrape.page).or_default().push((slot.clone(), scrape.clone()));
                }
            }
            for (page, readers) in pages {
                followers.spawn(follow(page.clone(), readers, control.clone()));
            }
        }
    });
}

async fn follow(page: Page, readers: Vec<(Slot, Scrape)>, control: SyncSender<ToControl>) {
    loop {
        let start = clock::now();
        let Fetched { text, bytes } = fetch(&page).await;
        let (fetching, cpu) = (clock::now() - start, clock::thread_cpu());
        let read = |(slot, Scrape { signal, series, .. }): &(Slot, Scrape)| Scraped {
            slot: slot.clone(),
            signal: signal.clone(),
            value: text
                .as_ref()
                .map_err(Clone::clone)
                .and_then(|text| exposition::sum(text, series)),
        };
        let values = readers.iter().map(read).collect();
        drop(text);
        let due = start + period(bytes, fetching, clock::thread_cpu() - cpu);
        // If the queue is full, the last values stand a little longer.
        let _ = control.try_send(ToControl::Scraped { values, expires: due + PATIENCE + GRACE });
        tokio::time::sleep(due.saturating_sub(clock::now())).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_or_slow_page_is_read_less_often() {
        let millis = |bytes, fetching| {
            period(bytes, Duration::from_millis(fetching), Duration::ZERO).as_millis()
        };
        assert_eq!([millis(30_000, 2), millis(2_000_000, 2), millis(10, 200)], [100, 2000, 600]);
    }
}
