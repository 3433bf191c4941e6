//! The state directory.
//!
//! ```text
//! DIR/incidents/N.json   {"version": 1, "record": an incident}
//! DIR/capacity.json      {"version": 1, "record": [a capacity, …]}
//! ```

use std::{
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Incident, StoredCapacity};

const VERSION: u32 = 1;
/// How many incidents are kept, and for how long at most.
pub const KEPT: usize = 100;
pub const LIFETIME: Duration = Duration::from_hours(24 * 90);
/// Of one file.
pub const MOST_BYTES: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    record: T,
}

pub struct Store(PathBuf);

impl Store {
    pub fn at(directory: &Path) -> Self {
        Self(directory.into())
    }

    fn incidents_path(&self) -> PathBuf {
        self.0.join("incidents")
    }

    fn path_of(&self, number: u64) -> PathBuf {
        self.incidents_path().join(format!("{number}.json"))
    }

    /// Makes what is missing, for this user alone. Other daemons are kept out until the result is dropped.
    pub fn claim(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.incidents_path())?;
        let lock = File::open(self.incidents_path())?;
        lock.try_lock()?;
        Ok(lock)
    }

    /// Those that have a file, readable or not, in order.
    pub fn numbers(&self) -> io::Result<Vec<u64>> {
        let number = |name: &str| name.strip_suffix(".json")?.parse::<u32>().ok().map(u64::from);
        let entries = fs::read_dir(self.incidents_path())?.flatten();
        let mut numbers: Vec<_> =
            entries.filter_map(|it| number(it.file_name().to_str()?)).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    pub fn incident(&self, number: u64) -> Result<Incident> {
        let stored: Incident = read(&self.path_of(number))?;
        Ok(Incident { number, ongoing: false, partial: stored.partial || stored.ongoing, ..stored })
    }

    /// None, if there is no file.
    pub fn capacities(&self) -> Result<Vec<StoredCapacity>> {
        let path = self.0.join("capacity.json");
        if path.exists() { read(&path) } else { Ok(Vec::new()) }
    }

    pub fn save_incident(&self, incident: &Incident) -> Result<()> {
        self.replace(&self.path_of(incident.number), incident)
    }

    pub fn save_capacities(&self, capacities: &[StoredCapacity]) -> Result<()> {
        self.replace(&self.0.join("capacity.json"), &capacities)
    }

    /// Removes the incidents that are too many or too old.
    pub fn prune(&self) -> Result<()> {
        let is_old = |path: &Path| {
            let age = path.metadata().ok().and_then(|it| it.modified().ok()?.elapsed().ok());
            age.is_some_and(|age| age > LIFETIME)
        };
        let numbers =
            self.numbers().with_context(|| format!("cannot list {}", self.0.display()))?;
        for (rank, path) in numbers.into_iter().rev().map(|it| self.path_of(it)).enumerate() {
            if rank >= KEPT || is_old(&path) {
                fs::remove_file(&path)
                    .with_context(|| format!("cannot remove {}", path.display()))?;
            }
        }
        Ok(())
    }

    /// A reader finds the old file or the new, whenever the writer dies.
    fn replace(&self, path: &Path, record: &impl Serialize) -> Result<()> {
        let bytes = serde_json::to_vec(&Versioned { version: VERSION, record })?;
        let failure = || format!("cannot write {}", path.display());
        ensure!(bytes.len() <= MOST_BYTES, "{}: it is over the limit of 64 KiB", failure());
        let draft = self.incidents_path().join("draft");
        let _ = fs::remove_file(&draft);
        let write = || {
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
            file.write_all(&bytes)?;
            file.sync_data()?;
            fs::rename(&draft, path)
        };
        write().inspect_err(|_| _ = fs::remove_file(&draft)).with_context(failure)
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let parse = || {
        let mut bytes = Vec::new();
        // Opening a pipe would wait for ever.
        if !path.metadata()?.is_file() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "it is not a file").into());
        }
        File::open(path)?.take(MOST_BYTES as u64).read_to_end(&mut bytes)?;
        let Versioned::<serde_json::Value> { version, record } =
            serde_json::from_slice(&bytes).context("it is damaged, and can be deleted")?;
        ensure!(version == VERSION, "its format is version {version}; use a newer shedder");
        serde_json::from_value(record).context("it is damaged, and can be deleted")
    };
    parse().with_context(|| format!("cannot read {}", path.display()))
}
