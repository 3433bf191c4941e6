//! The situations that the servers are put in.

use std::time::Duration;

use anyhow::{Result, ensure};
use glob::Pattern;
use lab::{
    load::{Connections, Manner},
    millis,
    proxies::Proxy,
    secs,
    servers::{Kind, Spec, threads::Quirk},
};

use super::gateway::Gateway;

/// What the clients do beyond plain requests.
#[derive(Clone, Copy, PartialEq)]
pub enum Traffic {
    Plain,
    /// Requests cost half as much again from the onset.
    Costlier,
    Pooled(Connections),
    /// An HTTP/2 connection for each tier, whose packets do not show the requests.
    Multiplexed,
    /// In place of arrivals, kept-alive clients that ask again at once.
    BackToBack,
    /// In the background: one a second, held for five.
    LongPolls,
    /// In the background from the onset: another 0.3× of clients that ask in this way.
    Slow(Manner),
    /// Likewise, of clients that leave half-way through their request.
    Abandoning,
    /// In the background from the onset: two connections a second to a port that never accepts.
    StuckPort,
    /// In the background: a second source in P2, which sends a thirtieth of what the first does.
    QuietNeighbour(Connections),
    /// From this many sources that all send alike.
    Equals(u16, Connections),
}

/// What befalls the server or the daemon.
#[derive(Clone, Copy, PartialEq)]
pub enum Incident {
    None,
    /// SIGHUP, after which gunicorn's workers take this long to boot.
    Reload(Duration),
    Restart,
    Pause(Duration),
    StuckWorker,
    /// The daemon runs with `--pin`, and is stopped and started in mid-overload.
    PinnedRestart,
    /// The daemon is ready just over a second into the overload.
    LateStart,
}

/// A signal beyond the defaults.
#[derive(Clone, Copy, PartialEq)]
pub enum Extra {
    /// With this limit.
    Latency(Duration),
    /// The server's own gauge of waiting requests.
    Scraped,
}

#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub server: Spec,
    /// The loads before the onset and after it, in capacities.
    pub calm: f64,
    pub load: f64,
    pub traffic: Traffic,
    pub incident: Incident,
    pub signal: Option<Extra>,
    /// The action, if requests are shed.
    pub requests: Option<&'static str>,
    pub fair_share: bool,
    pub gateway: Option<Gateway>,
}

impl Case {
    pub fn is_overload(&self) -> bool {
        self.load > 1.0
    }

    /// Whether it is so steep a step that settling and recovery are judged.
    pub fn is_spike(&self) -> bool {
        self.load >= 10.0
    }

    /// Whether something else protects the server, in shedder's place.
    pub fn is_peer(&self) -> bool {
        self.gateway == Some(Gateway::Queue) || self.server.kind == Kind::Limited
    }

    pub fn proxy(&self) -> Option<Proxy> {
        if let Kind::Asking(proxy) = self.server.kind { Some(proxy) } else { None }
    }

    fn group(&self) -> &'static str {
        let has_sources = matches!(self.traffic, Traffic::QuietNeighbour(_) | Traffic::Equals(..));
        match self.is_overload() {
            _ if matches!(self.server.kind, Kind::Asking(_) | Kind::Limited) => "proxies",
            _ if has_sources => "fairness",
            _ if self.requests.is_some() || self.gateway.is_some() => "pools",
            true => "overloads",
            false => "look-alikes",
        }
    }

    fn shedding_requests(self, action: &'static str) -> Self {
        Self { requests: Some(action), ..self }
    }

    fn with(self, traffic: Traffic) -> Self {
        Self { traffic, ..self }
    }

    fn upon(self, incident: Incident) -> Self {
        Self { incident, ..self }
    }
}

fn overload(name: &str, server: Spec, load: f64) -> Case {
    let (traffic, incident) = (Traffic::Plain, Incident::None);
    Case {
        name: name.into(),
        server,
        calm: 0.7,
        load,
        traffic,
        incident,
        signal: None,
        requests: None,
        fair_share: false,
        gateway: None,
    }
}

fn steady(name: &str, server: Spec, load: f64) -> Case {
    Case { calm: load, ..overload(name, server, load) }
}

const PHP: Spec = Spec::of(Kind::Php);
const GUNICORN: Spec = Spec::of(Kind::Gunicorn);
const NODE: Spec = Spec::of(Kind::Node);
const HTTP2: Spec = Spec::of(Kind::Http2);

const fn sized(kind: Kind, workers: usize, cost_millis: u64) -> Spec {
    Spec { kind, workers, cost: millis(cost_millis) }
}

const SERVERS: [(&str, Spec); 7] = [
    ("php", sized(Kind::Php, 16, 80)),
    ("gunicorn", sized(Kind::Gunicorn, 4, 25)),
    ("node", sized(Kind::Node, 24, 90)),
    ("go", Spec::of(Kind::Go)),
    ("tomcat", sized(Kind::Tomcat, 6, 40)),
    ("tls", Spec::of(Kind::Tls)),
    ("pgbouncer", sized(Kind::Pgbouncer, 3, 30)),
];

#[rustfmt::skip]
fn overloads() -> Vec<Case> {
    let threads = |quirk| Spec::of(Kind::Threads(quirk));
    vec![
        overload("threads-4x", threads(Quirk::None), 4.0),
        overload("speaks-first-4x", threads(Quirk::SpeaksFirst), 4.0),
        overload("bridge-4x", threads(Quirk::Bridge), 4.0),
        overload("macvlan-4x", threads(Quirk::Macvlan), 4.0),
        overload("mptcp-4x", threads(Quirk::Mptcp), 4.0),
        overload("backlog-16-10x", Spec::of(Kind::GunicornWithBacklog(16)), 10.0),
        // Smaller, because the client holds a socket for every refused request until its deadline.
        overload("gunicorn-100x", Spec { workers: 4, ..GUNICORN }, 100.0),
        overload("gunicorn-pinned-restart", GUNICORN, 4.0).upon(Incident::PinnedRestart),
        overload("php-pinned-restart", PHP, 4.0).upon(Incident::PinnedRestart),
        overload("gunicorn-collapsed", GUNICORN, 4.0).upon(Incident::LateStart),
        overload("php-collapsed", PHP, 4.0).upon(Incident::LateStart),
        Case { signal: Some(Extra::Scraped), ..overload("http2-scraped-4x", HTTP2, 4.0) },
    ]
}

#[rustfmt::skip]
fn look_alikes() -> Vec<Case> {
    let timed = |limit, case| Case { signal: Some(Extra::Latency(limit)), ..case };
    vec![
        steady("gunicorn-reload", GUNICORN, 0.4).upon(Incident::Reload(secs(3))),
        steady("nginx-reload", PHP, 0.6).upon(Incident::Reload(Duration::ZERO)),
        steady("server-restart", GUNICORN, 0.6).upon(Incident::Restart),
        steady("php-pause-3s", PHP, 0.6).upon(Incident::Pause(secs(3))),
        steady("slow-clients", PHP, 0.4).with(Traffic::Slow(Manner::Trickle(secs(2)))),
        steady("uploads", PHP, 0.4).with(Traffic::Slow(Manner::Upload(secs(2)))),
        steady("abandoning", PHP, 0.4).with(Traffic::Abandoning),
        steady("stuck-worker", Spec::of(Kind::PhpReusePort), 0.3).upon(Incident::StuckWorker),
        steady("stuck-port", GUNICORN, 0.5).with(Traffic::StuckPort),
        steady("http2-blind", HTTP2, 0.6).with(Traffic::Multiplexed),
        timed(millis(250), steady("latency-long-polls", NODE, 0.5).with(Traffic::LongPolls)),
        timed(secs(1), steady("latency-300ms", Spec { cost: millis(300), ..NODE }, 0.8).with(Traffic::BackToBack)),
    ]
}

#[rustfmt::skip]
fn pools() -> Vec<Case> {
    let (kept, mut cases) = (Traffic::Pooled(Connections::KeptAlive), Vec::new());
    for (name, server) in [("plain", NODE), ("tls", Spec::of(Kind::Tls))] {
        for (pool, traffic) in [("", kept), ("-64", Traffic::Pooled(Connections::KeptAliveUpTo(64)))] {
            // Under TLS, the third is a reset.
            for action in ["drop", "reset", "http-503"].into_iter().take(if name == "tls" { 2 } else { 3 }) {
                cases.extend([4.0, 10.0].map(|load| {
                    overload(&format!("{name}{pool}-{action}-{load}x"), server, load).with(traffic).shedding_requests(action)
                }));
            }
        }
    }
    for load in [4.0, 10.0] {
        let through = |name: &str, gateway| Case { gateway: Some(gateway), ..overload(&format!("{name}-{load}x"), NODE, load).with(kept) };
        cases.extend([
            through("via-nginx", Gateway::Nginx).shedding_requests("http-503"),
            through("via-haproxy", Gateway::Haproxy).shedding_requests("http-503"),
            through("haproxy-queue", Gateway::Queue),
        ]);
    }
    cases.extend(["drop", "reset"].map(|action| {
        let channels = overload(&format!("channels-{action}-4x"), HTTP2, 4.0).with(Traffic::Multiplexed);
        Case { signal: Some(Extra::Scraped), ..channels.shedding_requests(action) }
    }));
    cases.extend([
        overload("pgbouncer-pools-4x", Spec::of(Kind::PgbouncerByTransaction), 4.0).with(kept).shedding_requests("drop"),
        steady("pools-calm", NODE, 0.8).with(kept).shedding_requests("drop"),
        steady("pools-pause", NODE, 0.6).with(kept).upon(Incident::Pause(millis(1500))).shedding_requests("drop"),
    ]);
    cases
}

#[rustfmt::skip]
fn fairness() -> Vec<Case> {
    let units = [("connections", Connections::OnePerRequest, None), ("requests", Connections::KeptAlive, Some("drop"))];
    let of_unit = |(unit, connections, requests)| {
        let (balancer, crowd) = (Traffic::Equals(1, connections), Traffic::Equals(1000, connections));
        [
            ("fair", Traffic::QuietNeighbour(connections), true),
            ("balancer-fair", balancer, true),
            ("balancer-plain", balancer, false),
            ("crowd-fair", crowd, true),
            ("crowd-plain", crowd, false),
        ]
        .map(|(name, traffic, fair_share)| Case { traffic, requests, fair_share, ..overload(&format!("{name}-{unit}-5x"), NODE, 5.0) })
    };
    units.into_iter().flat_map(of_unit).collect()
}

#[rustfmt::skip]
fn proxies() -> Vec<Case> {
    let asking = Proxy::ALL.map(|proxy| (format!("ask-{}", proxy.name()), Spec::of(Kind::Asking(proxy))));
    let mut cases = Vec::new();
    for (name, server) in asking.into_iter().chain([("limit-req".into(), Spec::of(Kind::Limited))]) {
        cases.push(steady(&format!("{name}-calm"), server, 0.8));
        cases.extend([4.0, 10.0].map(|load| overload(&format!("{name}-{load}x"), server, load)));
        if matches!(server.kind, Kind::Limited | Kind::Asking(Proxy::Nginx)) {
            cases.push(overload(&format!("{name}-costlier-4x"), server, 4.0).with(Traffic::Costlier));
        }
    }
    cases
}

fn all() -> Vec<Case> {
    let plain = SERVERS.into_iter().flat_map(|(name, server)| {
        [
            steady(&format!("{name}-calm"), server, 0.8),
            overload(&format!("{name}-4x"), server, 4.0),
            overload(&format!("{name}-10x"), server, 10.0),
        ]
    });
    plain.chain([overloads(), look_alikes(), pools(), fairness(), proxies()].concat()).collect()
}

/// The cases that any of `wanted` picks, or all if there is none. Each is a case's name, a group's,
/// a glob, or else a part of names.
pub fn select(wanted: &[&str]) -> Result<Vec<Case>> {
    let all = all();
    let names: Vec<_> = all.iter().map(|case| case.name.as_str()).collect();
    let picks = |word: &str, case: &Case| {
        let is_exact = names.contains(&word) || all.iter().any(|case| case.group() == word);
        let is_part = !is_exact && case.name.contains(word);
        let matches = Pattern::new(word).is_ok_and(|pattern| pattern.matches(&case.name));
        is_part || matches || word == case.group()
    };
    for word in wanted {
        let is_known = all.iter().any(|case| picks(word, case));
        ensure!(is_known, "no case matches {word:?}; there are: {}", names.join(" "));
    }
    let is_wanted = |case: &&Case| wanted.is_empty() || wanted.iter().any(|word| picks(word, case));
    Ok(all.iter().filter(is_wanted).cloned().collect())
}
