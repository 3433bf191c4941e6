//! Finding things in cgroup hierarchies: version 1, version 2, or both at once.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::{parse, read};

/// Bounds every walk of a hierarchy.
const MAX_CGROUPS: usize = 4096;

/// The root of each hierarchy that is mounted.
pub struct Hierarchies {
    pub unified: Option<PathBuf>,
    pub cpu: Option<PathBuf>,
    pub cpuacct: Option<PathBuf>,
    /// The other version 1 hierarchies that a service may have been put in.
    others: Vec<PathBuf>,
}

impl Hierarchies {
    pub fn under(root: &Path) -> Self {
        let with = |file: &str, candidates: &[&str]| {
            candidates.iter().map(|name| root.join(name)).find(|path| path.join(file).exists())
        };
        let is_pure = root.join("cgroup.controllers").exists();
        let version_1 = |name| with("cgroup.procs", &[name]).filter(|_| !is_pure);
        Self {
            unified: with("cgroup.controllers", &["", "unified"]),
            cpu: version_1("cpu"),
            cpuacct: version_1("cpuacct"),
            others: ["systemd", "cpuset", "pids", "memory"]
                .into_iter()
                .filter_map(version_1)
                .collect(),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &PathBuf> {
        self.unified.iter().chain(&self.cpu).chain(&self.cpuacct).chain(&self.others)
    }

    /// The file that counts the CPU time of the cgroup with this name.
    pub fn usage_file(&self, name: &Path) -> Option<PathBuf> {
        let files = [(&self.cpuacct, "cpuacct.usage"), (&self.unified, "cpu.stat")];
        files
            .into_iter()
            .filter_map(|(root, file)| Some(root.as_ref()?.join(name).join(file)))
            .find(|file| file.exists())
    }

    /// The tightest CPU quota on the cgroup with this name or above it, and whose it is.
    pub fn quota<'a>(&self, name: &'a Path) -> Option<(&'a Path, f64)> {
        let quota_of = |name: &Path| match (&self.cpu, &self.unified) {
            (Some(root), _) => {
                let [quota, period] = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
                    .map(|file| read(&root.join(name).join(file)));
                parse::cpu_quota(&format!("{} {}", quota.ok()?, period.ok()?))
            }
            (None, Some(root)) => parse::cpu_quota(&read(&root.join(name).join("cpu.max")).ok()?),
            (None, None) => None,
        };
        let quotas = name.ancestors().filter_map(|name| Some((name, quota_of(name)?)));
        quotas.min_by(|left, right| left.1.total_cmp(&right.1))
    }
}

/// The names of the cgroups under `root` that match `pattern`, leaving out those inside another.
pub fn matching(root: &Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = format!("{}/{pattern}", glob::Pattern::escape(&root.to_string_lossy()));
    let paths = glob::glob(&pattern).into_iter().flatten().flatten().filter(|path| path.is_dir());
    let mut names: Vec<PathBuf> = paths
        .take(MAX_CGROUPS)
        .filter_map(|path| Some(path.strip_prefix(root).ok()?.into()))
        .collect();
    names.sort();
    names.dedup_by(|inner, outer| inner.starts_with(outer));
    names
}

/// A cgroup's directory and all below it.
fn descendants(directory: &Path) -> impl Iterator<Item = PathBuf> {
    let mut pending = vec![directory.to_owned()];
    let walk = std::iter::from_fn(move || {
        let next = pending.pop()?;
        // A cgroup's link count is two more than its children, which spares listing a leaf.
        if fs::metadata(&next).is_ok_and(|metadata| metadata.nlink() == 2) {
            return Some(next);
        }
        let entries = fs::read_dir(&next).into_iter().flatten().flatten();
        let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        pending.extend(children.map(|entry| entry.path()));
        Some(next)
    });
    walk.take(MAX_CGROUPS)
}

/// The processes in a cgroup and below it.
pub fn processes(directory: &Path) -> Vec<u32> {
    let lists = descendants(directory).filter_map(|cgroup| read(&cgroup.join("cgroup.procs")).ok());
    lists
        .flat_map(|list| list.lines().filter_map(|pid| pid.parse().ok()).collect::<Vec<_>>())
        .collect()
}

/// The name of the version 2 cgroup with this id, which is its inode.
pub fn named_by_id(root: &Path, id: u64) -> Option<PathBuf> {
    let found = descendants(root)
        .find(|path| fs::metadata(path).is_ok_and(|metadata| metadata.ino() == id))?;
    Some(found.strip_prefix(root).ok()?.into())
}
