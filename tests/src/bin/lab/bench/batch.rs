//! Running several measurements at once, without letting them disturb each other.

use std::{sync::Barrier, thread};

use anyhow::Result;

/// The share of the servers' CPU that a batch may need. Beyond it, they slow each other down.
const BATCH_CPU: f64 = 0.7;

/// Groups `work` into batches of at most `jobs`, by the share of a CPU that each item needs. Equal
/// items keep their order.
pub fn pack<W>(work: &[W], jobs: usize, cpu: impl Fn(&W) -> f64) -> Vec<Vec<&W>> {
    let mut batches: Vec<Vec<&W>> = Vec::new();
    for item in work {
        let has_room = |batch: &&mut Vec<&W>| {
            let taken: f64 = batch.iter().map(|other| cpu(other)).sum();
            batch.len() < jobs && taken + cpu(item) <= BATCH_CPU
        };
        match batches.iter_mut().find(has_room) {
            Some(batch) => batch.push(item),
            None => batches.push(vec![item]),
        }
    }
    batches
}

/// Waits for the others when dropped, so that one that fails or panics does not hold them up.
struct Meeting<'a>(&'a Barrier);

impl Drop for Meeting<'_> {
    fn drop(&mut self) {
        self.0.wait();
    }
}

/// Runs each item on a thread. Starting and stopping servers takes much CPU, so none is measured
/// until all are prepared, and none is torn down until all are measured.
pub fn run<'a, W: Sync, S, R: Send>(
    batch: &[&'a W],
    prepare: impl Fn(&'a W) -> Result<S> + Sync,
    measure: impl Fn(&mut S) -> Result<R> + Sync,
) -> Vec<Result<R>> {
    let barrier = Barrier::new(batch.len());
    let job = |item| {
        let mut stage;
        let (_all_measured, all_prepared) = (Meeting(&barrier), Meeting(&barrier));
        stage = prepare(item)?;
        drop(all_prepared);
        measure(&mut stage)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = batch.iter().map(|item| scope.spawn(|| job(*item))).collect();
        threads.into_iter().map(|thread| thread.join().expect("no panic")).collect()
    })
}
