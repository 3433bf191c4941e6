//! The proxies that can ask shedder about each request, with the shipped snippets.

use std::{fs, path::Path};

use anyhow::Result;

use crate::source;

/// Where HAProxy asks.
pub const LOOPBACK: &str = "127.0.0.1:9474";

/// `/checkout` is P0, a paying tenant P1 and `/search` P3.
pub const ROUTES: &str = "[[service.route]]\npath = '/checkout'\ntier = 'P0'
[[service.route]]\npath = '/search'\ntier = 'P3'
[[service.route]]\nheaders = { x-plan = ['enterprise'] }\ntier = 'P1'\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Proxy {
    Nginx,
    Haproxy,
    Caddy,
}

impl Proxy {
    pub const ALL: [Self; 3] = [Self::Nginx, Self::Haproxy, Self::Caddy];

    pub fn name(self) -> &'static str {
        ["nginx", "haproxy", "caddy"][self as usize]
    }

    /// What `decide.listen` is for it, with a socket in `directory`.
    pub fn asks_at(self, directory: &Path) -> String {
        match self {
            Self::Haproxy => LOOPBACK.into(),
            _ => format!("{}/shop.sock", directory.display()),
        }
    }
}

/// Where the manual has the snippets.
pub const SNIPPETS: &str = "/usr/share/shedder/proxies";

/// Copies the snippets, with 5 s for shedder's answer in place of 40 ms. A proxy then never admits
/// a request unjudged just because this machine has stalled.
pub fn copy_patient_snippets(directory: &Path) -> Result<()> {
    let waits =
        [("timeout 40ms", "timeout 5s"), ("SECONDS = 0.04", "SECONDS = 5"), ("0.04s", "5s")];
    for entry in fs::read_dir(source("shedder-user/dist/proxies"))? {
        let entry = entry?;
        let text = fs::read_to_string(entry.path())?;
        let text = waits.iter().fold(text, |text, (from, to)| text.replace(from, to));
        fs::write(directory.join(entry.file_name()), text)?;
    }
    Ok(())
}

/// Points a text from the manual at this repository's snippets, and at a socket in `directory`.
pub fn relocated(text: &str, directory: &Path) -> String {
    text.replace("/usr/share/shedder", &source("shedder-user/dist").to_string_lossy())
        .replace("/run/shedder", &directory.to_string_lossy())
}
