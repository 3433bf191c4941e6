//! Where the kernel's files are, and reading one.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use crate::engine::Known;

#[derive(Clone, Debug)]
pub struct Roots {
    pub proc: PathBuf,
    pub cgroup: PathBuf,
}

impl Default for Roots {
    fn default() -> Self {
        Self { proc: "/proc".into(), cgroup: "/sys/fs/cgroup".into() }
    }
}

/// Reads a small file, or says which could not be read.
pub fn read(path: &Path) -> Known<String> {
    // These files have no size to go by, and `take` keeps the library from asking for one.
    let mut bytes = Vec::with_capacity(4096);
    File::open(path)
        .and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    // A process may name itself with any bytes.
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
