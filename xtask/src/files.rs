//! Writing files, with the directories that they need.

use std::{fs, path::Path, process::Command};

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
