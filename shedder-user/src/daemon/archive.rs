//! The thread that writes the state directory, so that nothing else waits for a disk.

use std::{
    collections::BTreeMap,
    fs::File,
    io::ErrorKind,
    path::Path,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    },
    time::Duration,
};

use anyhow::{Context, Result, bail};

use super::threads::spawn;
use crate::{
    incidents::{Incident, KEPT, Store, StoredCapacity},
    privileges::Capability,
};

const PRUNE_PERIOD: Duration = Duration::from_hours(1);
/// How long a daemon that is stopping waits for its disk. A pinned successor has only the lease's 2 s.
const LAST_WRITES: Duration = Duration::from_millis(300);

/// What earlier daemons left.
#[derive(Default)]
pub struct Stored {
    pub incidents: Vec<Incident>,
    pub last_number: u64,
    pub capacities: Vec<StoredCapacity>,
}

/// Only the newest of each waits, however slow the disk is.
#[derive(Default)]
struct Unwritten {
    incidents: BTreeMap<u64, Arc<Incident>>,
    capacities: Option<Vec<StoredCapacity>>,
}

#[derive(Default)]
struct Shared {
    unwritten: Unwritten,
    /// Why the last write failed, until one succeeds.
    failure: Option<String>,
}

fn locked(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Archive {
    shared: Arc<Mutex<Shared>>,
    wake: SyncSender<()>,
    /// Disconnects when the thread ends.
    ended: Receiver<()>,
}

impl Archive {
    pub fn open(directory: &Path, kept: Capability) -> Result<(Self, Stored)> {
        let (store, shown) = (Store::at(directory), directory.display().to_string());
        let claim = match store.claim().map_err(|error| (error.kind(), error)) {
            Err((ErrorKind::WouldBlock, _)) => {
                bail!("a running daemon is using {shown}; give this one another --state-dir")
            }
            Err((ErrorKind::PermissionDenied | ErrorKind::NotADirectory, error)) => {
                bail!(
                    "cannot use {shown} ({error}); give --state-dir a directory that this user may write"
                )
            }
            // A disk that is full or failing must not leave the service unprotected.
            claim => claim.ok(),
        };
        let stored = read(&store);
        let ((wake, woken), (alive, ended)) = (mpsc::sync_channel(1), mpsc::channel());
        let archive = Self { shared: Arc::default(), wake, ended };
        let mut writer = Writer { store, shown, claim, shared: archive.shared.clone() };
        let work = move || {
            writer.write();
            while woken.recv_timeout(PRUNE_PERIOD) != Err(RecvTimeoutError::Disconnected) {
                writer.write();
            }
            drop((writer, alive));
        };
        spawn("archive", kept, || {}, work)?;
        Ok((archive, stored))
    }

    pub fn save_incident(&self, incident: Arc<Incident>) {
        let incidents = &mut locked(&self.shared).unwritten.incidents;
        incidents.insert(incident.number, incident);
        if incidents.len() > KEPT {
            incidents.pop_first();
        }
        let _ = self.wake.try_send(());
    }

    pub fn save_capacities(&self, capacities: Vec<StoredCapacity>) {
        locked(&self.shared).unwritten.capacities = Some(capacities);
        let _ = self.wake.try_send(());
    }

    pub fn failure(&self) -> Option<String> {
        locked(&self.shared).failure.clone()
    }

    pub fn close(self) {
        drop(self.wake);
        let _ = self.ended.recv_timeout(LAST_WRITES);
    }
}

fn read(store: &Store) -> Stored {
    let numbers = store.numbers().unwrap_or_default();
    let warn = |error: &anyhow::Error| log::warn!("{error:#}");
    let newest = numbers.iter().skip(numbers.len().saturating_sub(KEPT));
    Stored {
        incidents: newest.filter_map(|it| store.incident(*it).inspect_err(warn).ok()).collect(),
        last_number: numbers.last().copied().unwrap_or(0),
        capacities: store.capacities().inspect_err(warn).unwrap_or_default(),
    }
}

struct Writer {
    store: Store,
    shown: String,
    claim: Option<File>,
    shared: Arc<Mutex<Shared>>,
}

impl Writer {
    fn write(&mut self) {
        let Unwritten { incidents, capacities } =
            std::mem::take(&mut locked(&self.shared).unwritten);
        let has_work = !incidents.is_empty() || capacities.is_some();
        let outcome = self.claim().and_then(|()| {
            // Pruning follows each, and one that fails does not stop the rest.
            let saved =
                incidents.values().map(|it| self.store.save_incident(it).and(self.store.prune()));
            let saved = saved.chain(capacities.iter().map(|it| self.store.save_capacities(it)));
            saved.fold(self.store.prune(), Result::and)
        });
        let failure = outcome.err().map(|error| {
            format!("{error:#}; shedding goes on, but incidents are lost at a restart until that is mended")
        });
        if failure.is_some() || has_work {
            let earlier = std::mem::replace(&mut locked(&self.shared).failure, failure.clone());
            failure.filter(|_| earlier.is_none()).inspect(|failure| log::warn!("{failure}"));
        }
    }

    fn claim(&mut self) -> Result<()> {
        if self.claim.is_none() {
            self.claim =
                Some(self.store.claim().with_context(|| format!("cannot write {}", self.shown))?);
        }
        Ok(())
    }
}
