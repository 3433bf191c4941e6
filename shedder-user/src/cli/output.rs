//! Standard output.

use std::io::{self, Write};

use anyhow::Result;

/// Writes to standard output, where `print!` would panic on a closed pipe.
pub fn print(text: &str) -> Result<()> {
    Ok(io::stdout().write_all(text.as_bytes())?)
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&(serde_json::to_string_pretty(value)? + "\n"))
}
