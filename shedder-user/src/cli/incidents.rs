//! `shedder incidents`.

use std::{
    fs::File,
    io::{ErrorKind, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};

use super::{
    client::Daemon,
    output::{print, print_json},
};
use crate::{
    config::ConfigError,
    incidents::{Incident, Store, in_brief, in_detail, page},
    serve::ctl::{self, Request, Response},
    text::printable,
};

/// List the last 100 episodes of shedding, or show one in detail
#[derive(clap::Args)]
pub struct Incidents {
    /// The one to show, with a plot and the sources and routes that were refused most
    #[arg(value_name = "N")]
    number: Option<u64>,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
    /// Write one self-contained page with plots, which only you may read; `-` prints it
    #[arg(long, value_name = "FILE", conflicts_with = "json")]
    html: Option<PathBuf>,
    /// Read them from this directory of `run --state-dir`, with no daemon
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    #[command(flatten)]
    daemon: Daemon,
}

impl Incidents {
    pub fn run(self) -> Result<()> {
        let mut all = match &self.state_dir {
            Some(directory) => stored(directory, self.number)?,
            None => self.ask()?,
        };
        all.retain(|it| self.number.is_none_or(|number| it.number == number));
        match (self.number, &self.html, &all[..]) {
            (Some(number), _, []) => bail!(ConfigError(format!(
                "there is no incident {number}; leave out the number to list those that are kept"
            ))),
            (_, Some(path), _) => write_page(path, &page(&all)),
            (Some(_), None, [one, ..]) if self.json => print_json(one),
            (Some(_), None, [one, ..]) => print(&in_detail(one)),
            (None, None, _) if self.json => print_json(&all),
            (None, None, []) if self.state_dir.is_some() => print("No incident is stored.\n"),
            (None, None, []) => print(
                "The daemon knows of no incident. Those from before it started are kept only by `run --state-dir`.\n",
            ),
            (None, None, [.., last]) => {
                let listed: String = all.iter().map(|it| in_brief(it) + "\n").collect();
                print(&format!(
                    "{listed}`shedder incidents {}` shows the last in detail.\n",
                    last.number
                ))
            }
        }
    }

    fn ask(&self) -> Result<Vec<Incident>> {
        let answer = ctl::ask(&self.daemon.socket, &Request::Incidents).map_err(|error| {
            anyhow!("{error:#}. Stored incidents need no daemon: try --state-dir /var/lib/shedder")
        });
        match answer? {
            Response::Incidents(all) => Ok(all),
            other => bail!("the daemon gave an unexpected answer: {other:?}"),
        }
    }
}

fn stored(directory: &Path, wanted: Option<u64>) -> Result<Vec<Incident>> {
    let (store, shown) = (Store::at(directory), directory.display());
    let numbers = store.numbers().map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => anyhow!("{shown} is for the daemon's user alone; try with sudo"),
        _ => anyhow!("cannot list the incidents in {shown} ({error}); name the directory that `run --state-dir` has"),
    })?;
    if let Some(number) = wanted.filter(|it| numbers.contains(it)) {
        return Ok(vec![store.incident(number)?]);
    }
    let warn = |error: &anyhow::Error| eprintln!("warning: {}", printable(&format!("{error:#}")));
    Ok(numbers.into_iter().filter_map(|it| store.incident(it).inspect_err(warn).ok()).collect())
}

fn write_page(path: &Path, page: &str) -> Result<()> {
    if path == "-" {
        return print(page);
    }
    // It names clients' addresses.
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    file.and_then(|mut file| file.write_all(page.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))
}
