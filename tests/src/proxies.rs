//! The proxies that can ask shedder about each request, with the shipped snippets.

use std::path::Path;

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

/// Points a text from the manual at this repository's snippets, and at a socket in `directory`.
pub fn relocated(text: &str, directory: &Path) -> String {
    text.replace("/usr/share/shedder", &source("shedder-user/dist").to_string_lossy())
        .replace("/run/shedder", &directory.to_string_lossy())
}
