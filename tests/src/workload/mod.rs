//! One description of a workload, which both the simulation and real sockets run, and its score.
//!
//! Times are in seconds from the start. Loads count work, in shares of the server's capacity.

pub mod families;
pub mod fleet;
pub mod forecast;
pub mod http;
pub mod ideal;
pub mod named;
mod outcome;
mod requests;
pub mod score;
pub mod standing;
mod steps;
mod traces;
pub mod workers;

use std::ops::Range;

use anyhow::{Context, Result};
pub use outcome::{Fate, Judged, Outcome};
pub use requests::{Kind, Request};
pub use shedder::engine::tuning::{PerSecond, Seconds, Share, Times};
pub use steps::Steps;
pub use traces::Trace;

pub use crate::load::Spread;
use crate::load::mix;

pub const PORT: u16 = 8080;
/// A dependency that takes this long has hung.
pub const NEVER: Seconds = 1e6;

#[derive(Clone, Debug)]
pub struct Workload {
    pub seed: u64,
    /// The score counts from here, until the last request is made.
    pub onset: Seconds,
    pub end: Seconds,
    /// The service's keys beside the defaults.
    pub settings: &'static str,
    pub daemon_starts: Seconds,

    /// Requests of cost 1 that the workers manage, at a speed of 1.
    pub capacity: PerSecond,
    pub workers: usize,
    /// Whether workers use a CPU each, or sleep as in a query.
    pub computes: bool,
    pub queue: Queue,
    pub order: Order,
    pub backlog: usize,
    /// At 0 the whole server is paused.
    pub speed: Steps<Times>,
    /// Whether an answer's head is sent before its request has a worker.
    pub sends_head_first: bool,

    pub spread: Spread,
    pub classes: &'static [Class],
    pub tier_cost: [Times; 4],
    /// The requests that then call a dependency, holding no worker, and how long that takes.
    pub dependency: (Share, Steps<Seconds>),
    /// The answers that stream, and for how long.
    pub streams: (Share, Seconds),

    /// Each tier's load from clients that come whether or not others were answered.
    pub demand: Steps<[Times; 4]>,
    /// Gaps and costs come from this trace, from this row, in place of chance and `spread`.
    pub trace: Option<(&'static Trace, usize)>,
    pub crowd: Option<Crowd>,
    /// In P2, and how long each is held.
    pub long_polls: (Steps<PerSecond>, Seconds),
    /// In P2, opened before the onset. Their clients answer the server's pings.
    pub websockets: usize,

    /// With a pool of kept-alive connections for each tier, how many each opens in advance.
    pub pools: Option<usize>,
    /// How long a client waits, unless its request is so costly that it expects to wait longer.
    pub deadline: Seconds,
    /// How often a client that failed starts again at once.
    pub retries: u8,

    /// Real sockets have only the default.
    pub network: Network,
}

/// Where requests wait for a worker.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Queue {
    /// In the accept queue.
    Kernel,
    /// Accepted, but not read.
    Unread,
    /// Read, and queued inside the server.
    Inside,
    /// Likewise, behind a proxy that hangs up when the client does, while the work stays queued.
    BehindProxy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    OldestFirst,
    NewestFirst,
    /// Oldest first, with a 503 at once if this many wait.
    Bounded(usize),
    /// Oldest first, with a 503 after waiting this long.
    Expiring(Seconds),
    /// All run at once, and share the workers as threads share CPUs.
    Shared,
}

/// A kind of request. Its times are in [`Workload::response_time`]s.
#[derive(Clone, Copy, Debug)]
pub struct Class {
    pub share: Share,
    /// With a worker.
    pub work: Times,
    /// With none.
    pub wait: Times,
}

impl Class {
    pub const ALIKE: &[Self] = &[Self::new(1.0, 1.0, 0.0)];
    /// Static files, cached pages, pages and reports.
    pub const SITE: &[Self] = &[
        Self::new(0.6, 0.0, 0.0),
        Self::new(0.2, 0.1, 0.0),
        Self::new(0.198, 1.0, 0.0),
        Self::new(0.002, 20.0, 0.0),
    ];
    pub const WITH_STATIC_FILES: &[Self] = &[Self::new(0.75, 0.0, 0.0), Self::new(0.25, 1.0, 0.0)];
    /// The workers are a pool that only a third of the requests need.
    pub const PARTLY_POOLED: &[Self] =
        &[Self::new(2.0 / 3.0, 0.0, 1.0), Self::new(1.0 / 3.0, 1.0, 0.0)];

    const fn new(share: Share, work: Times, wait: Times) -> Self {
        Self { share, work, wait }
    }
}

/// Patient clients in P3 that each ask again once they are answered, as a crawler's do.
#[derive(Clone, Debug)]
pub struct Crowd {
    pub size: usize,
    /// They begin one by one, evenly over this time.
    pub joins: Range<Seconds>,
    pub is_kept_alive: bool,
}

impl Crowd {
    pub const DEADLINE: Seconds = 30.0;
    pub const PAUSE_AFTER_FAILURE: Seconds = 0.25;
}

#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    pub round_trip: Seconds,
    pub listeners: Listeners,
    /// SYNs that never complete, and their tier.
    pub flood: (Steps<PerSecond>, usize),
    /// Whether shedder can time requests.
    pub is_timed: bool,
    /// The requests that P0 or P1 may have under way, as with a pool of that size. The rest wait in the client.
    pub upper_pool: usize,
}

impl Default for Network {
    fn default() -> Self {
        let flood = (Steps::constant(0.0), 3);
        Self {
            round_trip: 0.0002,
            listeners: Listeners::One,
            flood,
            is_timed: true,
            upper_pool: usize::MAX,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Listeners {
    One,
    /// This many share the port, and the first stops accepting at this time.
    OneStuck(usize, Seconds),
    PortByTier,
}

/// P0 is 20% of capacity and P1 30%, or less in proportion below a load of 0.7. P2 and P3 share the rest.
pub fn at_load(load: Times) -> [Times; 4] {
    if load < 0.7 { mix(load / 0.7, 0.7) } else { mix(1.0, load) }
}

impl Workload {
    /// One of [`named::all`], or that of a seed.
    pub fn called(name: &str) -> Result<Self> {
        if let Ok(seed) = name.parse() {
            return Ok(families::draw(seed)?.context("that seed needs SHEDDER_TRACES")?.0);
        }
        let (names, mut all): (Vec<_>, Vec<_>) = named::all().into_iter().unzip();
        let unknown = || format!("{name:?} is neither a seed nor one of: {}", names.join(", "));
        Ok(all.swap_remove(names.iter().position(|it| *it == name).with_context(unknown)?))
    }

    /// Alike requests on new connections, to a server that accepts only when a worker is free.
    pub fn steady(capacity: PerSecond, workers: usize, load: Times, end: Seconds) -> Self {
        Self {
            seed: 1,
            onset: 0.0,
            end,
            settings: "",
            daemon_starts: 0.0,
            capacity,
            workers,
            computes: false,
            queue: Queue::Kernel,
            order: Order::OldestFirst,
            backlog: (capacity as usize).max(4096),
            speed: Steps::constant(1.0),
            sends_head_first: false,
            spread: Spread::Constant,
            classes: Class::ALIKE,
            tier_cost: [1.0; 4],
            dependency: (0.0, Steps::constant(0.0)),
            streams: (0.0, 0.0),
            demand: Steps::constant(at_load(load)),
            trace: None,
            crowd: None,
            long_polls: (Steps::constant(0.0), 0.0),
            websockets: 0,
            pools: None,
            deadline: (10.0 * workers as f64 / capacity).max(0.9),
            retries: 0,
            network: Network::default(),
        }
    }

    /// Likewise, with `load` during `spike` and 0.7 otherwise.
    pub fn spike(
        capacity: PerSecond,
        workers: usize,
        load: Times,
        spike: Range<Seconds>,
        end: Seconds,
    ) -> Self {
        let calm = Self::steady(capacity, workers, 0.7, end);
        Self {
            onset: spike.start,
            demand: calm.demand.clone().during(spike, at_load(load)),
            ..calm
        }
    }

    /// What a request of cost 1 takes a worker.
    pub fn response_time(&self) -> Seconds {
        self.workers as f64 / self.capacity
    }

    pub fn scored(&self) -> Range<Seconds> {
        self.onset..self.end
    }

    /// The service's configuration, with the marks of `clients` trusted.
    pub fn config(&self, clients: &str) -> String {
        let count = if self.network.listeners == Listeners::PortByTier { 4 } else { 1 };
        let ports: Vec<_> = (PORT..PORT + count).collect();
        let service = format!("[[service]]\nname = 'web'\nports = {ports:?}\n{}", self.settings);
        format!("trust-dscp = ['{clients}']\n{service}")
    }
}
