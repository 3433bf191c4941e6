//! Control groups of our own.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use shedder::procfs::cgroup::Hierarchies;

use crate::{host::Process, secs, wait_until};

/// One name in the version 2 hierarchy and in any version 1 CPU hierarchies. Dropping it removes them.
pub struct Cgroup {
    pub name: String,
    directories: Vec<PathBuf>,
}

impl Cgroup {
    pub fn name_for(purpose: &str) -> String {
        format!("shedder-lab-{}-{purpose}", std::process::id())
    }

    pub fn new(purpose: &str) -> Result<Self> {
        let Hierarchies { unified, cpu, cpuacct, .. } =
            Hierarchies::under(Path::new("/sys/fs/cgroup"));
        let mut cgroup = Self { name: Self::name_for(purpose), directories: Vec::new() };
        for root in
            [Some(unified.context("no cgroup2 is mounted")?), cpu, cpuacct].into_iter().flatten()
        {
            fs::create_dir_all(root.join(&cgroup.name))?;
            cgroup.directories.push(root.join(&cgroup.name));
        }
        Ok(cgroup)
    }

    pub fn adopt(&self, process: &Process) -> Result<()> {
        self.adopt_id(process.0.id())
    }

    pub fn adopt_id(&self, id: u32) -> Result<()> {
        let join = |directory: &PathBuf| fs::write(directory.join("cgroup.procs"), id.to_string());
        Ok(self.directories.iter().try_for_each(join)?)
    }

    /// Limits it to this share of a CPU.
    pub fn limit(&self, cpus: f64) -> Result<()> {
        let files = self
            .directories
            .iter()
            .flat_map(|directory| ["cpu.max", "cpu.cfs_quota_us"].map(|file| directory.join(file)));
        let file = files
            .into_iter()
            .find(|file| file.exists())
            .context("the cpu controller is not enabled")?;
        Ok(fs::write(file, ((cpus * 100_000.0) as u64).to_string())?)
    }

    /// Limits the memory of the processes that it adopts from now on. Returns the file with their use.
    pub fn limit_memory(&mut self, bytes: u64) -> Result<PathBuf> {
        let version_1 = Path::new("/sys/fs/cgroup/memory");
        let (directory, [limit, used]) = if version_1.join("memory.limit_in_bytes").exists() {
            fs::create_dir(version_1.join(&self.name))?;
            self.directories.push(version_1.join(&self.name));
            (version_1.join(&self.name), ["memory.limit_in_bytes", "memory.usage_in_bytes"])
        } else {
            (self.directories[0].clone(), ["memory.max", "memory.current"])
        };
        fs::write(directory.join(limit), bytes.to_string())
            .context("the memory controller is not enabled")?;
        Ok(directory.join(used))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for directory in &self.directories {
            let removed = wait_until("the cgroup is empty", secs(2), || {
                Ok(fs::remove_dir(directory).is_ok() || !directory.exists())
            });
            if removed.is_err() {
                eprintln!("cannot remove {}", directory.display());
            }
        }
    }
}
