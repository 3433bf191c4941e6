//! What stands before the application: nginx, and a protection.

use std::fmt;

use anyhow::Result;
use lab::{daemon::Daemon, peers::Peer, proxies::SNIPPETS, source};
use rustix::process::Signal;
use shedder_common::Tier;

use super::app::App;
use crate::bench::PORT;

#[derive(Clone, Copy, PartialEq)]
pub enum Guard {
    Nothing,
    Shedder,
    ShedderOnRequests,
    /// nginx asks, and tiers come from routes or from source rules.
    AskedByRoute,
    AskedBySource,
    /// The most pages that the crawler may have under way.
    LimitConn(u32),
    /// The most pages under way, and the milliseconds that others may wait in the queue.
    Haproxy(u32, u32),
}

impl fmt::Display for Guard {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Nothing => write!(f, "nothing"),
            Self::Shedder => write!(f, "shedder's defaults"),
            Self::ShedderOnRequests => write!(f, "shedder on requests"),
            Self::AskedByRoute => write!(f, "nginx asks, by route"),
            Self::AskedBySource => write!(f, "nginx asks, by source"),
            Self::LimitConn(most) => write!(f, "limit_conn {most}"),
            Self::Haproxy(most, wait) => write!(f, "HAProxy maxconn {most}, queue {wait} ms"),
        }
    }
}

impl Guard {
    pub fn is_shedder(self) -> bool {
        matches!(self, Self::Shedder | Self::ShedderOnRequests) || self.is_asked()
    }

    pub fn is_asked(self) -> bool {
        matches!(self, Self::AskedByRoute | Self::AskedBySource)
    }

    /// Runs `work` on an idle application behind this guard.
    pub fn around<T>(self, app: &mut App, work: impl FnOnce(&App) -> Result<T>) -> Result<T> {
        let _proxies = (self.nginx(app)?, self.haproxy(app)?);
        app.settle()?;
        let daemon = self.is_shedder().then(|| self.shedder(app)).transpose()?;
        let result = work(app)?;
        // The next trial has the same interface, so let it detach.
        daemon.map(|mut daemon| daemon.process.stop(Signal::TERM)).transpose()?;
        Ok(result)
    }

    fn nginx(self, app: &App) -> Result<Peer> {
        if self.is_asked() {
            let snippets = (SNIPPETS, source("shedder-user/dist/proxies").display().to_string());
            return Peer::nginx(&app.pair.server, PORT, &app.file("asking.conf", &[snippets])?);
        }
        let (port, limit) = match self {
            Self::LimitConn(most) => (PORT, format!("limit_conn crawler {most};")),
            Self::Haproxy(..) => (PORT + 1, String::new()),
            _ => (PORT, String::new()),
        };
        let http = app.file("nginx.conf", &[("PORT", port.to_string()), ("LIMIT", limit)])?;
        Peer::nginx(&app.pair.server, port, &http)
    }

    fn haproxy(self, app: &App) -> Result<Option<Peer>> {
        let Self::Haproxy(most, wait) = self else { return Ok(None) };
        let blanks = [("MOST", most.to_string()), ("WAIT", format!("{wait}ms"))];
        Peer::haproxy(&app.pair.server, PORT, &app.file("haproxy.cfg", &blanks)?).map(Some)
    }

    pub fn shedder(self, app: &App) -> Result<Daemon> {
        let route =
            |tier| format!("[[service.route]]\nheaders.x-plan = ['{tier}']\ntier = '{tier}'\n");
        let asked = app.file("asked.toml", &[])?;
        let keys = match self {
            Self::ShedderOnRequests => "shed = 'requests'".into(),
            Self::AskedBySource => asked,
            Self::AskedByRoute => asked + &Tier::ALL.map(route).concat(),
            _ => String::new(),
        };
        Daemon::start(&app.pair.server, &(app.file("shedder.toml", &[])? + &keys), &[])
    }
}
