//! An application from Debian, seeded, with its database.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use lab::{
    host::{Pair, output},
    secs,
    servers::Tree,
    source, wait_until,
};
use tempfile::TempDir;

use super::{browser::Browser, guard::Guard};

/// Each application lists its pages in groups of this many, with every kind in a group.
const KINDS_OF_PAGE: usize = 5;
const AS_WWW_DATA: &str = "setpriv --reuid=www-data --regid=www-data --clear-groups --reset-env";

pub struct Recipe {
    /// Its folder in `tests/fixtures/apps`.
    pub name: &'static str,
    /// Whether it serves the requests whose client has gone, so that only a restart ends a backlog.
    pub keeps_backlog: bool,
    /// The peers, as `--tune` found them best.
    pub tuned: [Guard; 2],
}

pub struct App<'a> {
    pub recipe: &'a Recipe,
    pub pages: Vec<String>,
    pub server: Tree,
    _database: Tree,
    pub pair: Pair,
    directory: TempDir,
}

impl<'a> App<'a> {
    pub fn start(recipe: &'a Recipe) -> Result<Self> {
        let (pair, directory) = (Pair::new()?, TempDir::with_prefix("shedder-app-")?);
        let (host, here) = (&pair.server, directory.path());
        let copy = format!("cp *.* {}/* \"$0\"; chown -R www-data: \"$0\"", recipe.name);
        let fixtures = source("tests/fixtures/apps");
        output(host.command("sh").args(["-ec", &copy]).arg(here).current_dir(fixtures))?;
        fs::write(here.join("extra-seconds"), "0")?;

        let home = format!("HOME={}", here.display());
        let script =
            |name| Vec::from_iter(AS_WWW_DATA.split(' ').chain(["env", &home, "sh", "-e", name]));
        let database = Tree::start(host, here, &script("database.sh"))?;
        let create = ["--no-defaults", "--socket=mariadb.sock", "--execute=create database app"];
        let create = || Ok(output(host.command("mariadb").args(create).current_dir(here)).is_ok());
        wait_until("MariaDB answers", secs(60), create).with_context(|| log(here))?;
        let seed = script("seed.sh");
        output(host.command(seed[0]).args(&seed[1..]).current_dir(here))?;
        let pages = fs::read_to_string(here.join("pages"))?.lines().map(Into::into).collect();
        let server = Tree::start(host, here, &script("serve.sh"))?;
        Ok(Self { recipe, pages, server, _database: database, pair, directory })
    }

    /// One of its fixtures, with these blanks filled in, and its directory for `HERE`.
    pub fn file(&self, name: &str, blanks: &[(&str, String)]) -> Result<String> {
        let text = fs::read_to_string(self.directory.path().join(name))?;
        let text = blanks.iter().fold(text, |text, (blank, value)| text.replace(blank, value));
        Ok(text.replace("HERE", &self.directory.path().to_string_lossy()))
    }

    pub fn add_to_each_page(&self, cpu_seconds: f64) -> Result<()> {
        Ok(fs::write(self.directory.path().join("extra-seconds"), cpu_seconds.to_string())?)
    }

    /// Returns once it is idle and warm. Its queue is first in, first out, so when these visits
    /// have been served, nothing older is left.
    pub fn settle(&mut self) -> Result<()> {
        if self.recipe.keeps_backlog {
            self.server.restart(&self.pair.server)?;
        }
        for page in &self.pages[..KINDS_OF_PAGE] {
            wait_until(&format!("{page} and its files are served"), secs(60), || {
                ensure!(!self.server.has_ended()?, "the server has ended");
                Browser::visit_once(&self.pair.client, page)
            })
            .with_context(|| log(self.directory.path()))?;
        }
        Ok(())
    }
}

fn log(here: &Path) -> String {
    fs::read_to_string(here.join("log")).unwrap_or_default()
}
