//! Writing files, with the directories that they need.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::shell::output;

pub fn write(path: &Path, text: impl AsRef<[u8]>) -> Result<()> {
    fs::create_dir_all(path.parent().context("no directory")?)?;
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

pub fn copy(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.parent().context("no directory")?)?;
    output(Command::new("cp").args(["--recursive", "--dereference"]).args([from, to])).map(drop)
}

pub fn copy_with_libraries(program: &Path, to: &Path, root: &Path) -> Result<()> {
    copy(program, to)?;
    let listing = Command::new("ldd").arg(program).output()?.stdout;
    let listing = String::from_utf8(listing)?;
    let libraries = listing.split_whitespace().filter_map(|word| word.strip_prefix('/'));
    libraries
        .filter(|library| !root.join(library).exists())
        .try_for_each(|library| copy(&Path::new("/").join(library), &root.join(library)))
}

/// Removes a directory, so that it is made anew.
pub fn empty(directory: PathBuf) -> Result<PathBuf> {
    if directory.exists() {
        fs::remove_dir_all(&directory)?;
    }
    Ok(directory)
}
