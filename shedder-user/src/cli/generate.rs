//! `shedder completions`, and the manual pages for packages.

use std::path::PathBuf;

use anyhow::Result;

use super::output::print;

/// Print the completion script for a shell
#[derive(clap::Args)]
pub struct Completions {
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn run(self, mut cli: clap::Command) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut cli, "shedder", &mut script);
        print(&String::from_utf8(script)?)
    }
}

/// Write a manual page for each command into a directory
#[derive(clap::Args)]
pub struct Manual {
    directory: PathBuf,
}

impl Manual {
    pub fn run(self, cli: clap::Command) -> Result<()> {
        Ok(clap_mangen::generate_to(cli, self.directory)?)
    }
}
