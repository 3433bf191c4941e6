//! What a simulated run consists of. Times are in seconds, and loads are shares of capacity.

use std::ops::Range;

pub type ByTime<T> = Box<dyn Fn(f64) -> T + Send + Sync>;

/// How the costs of requests spread about their mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cost {
    Constant,
    Exponential,
    /// With a standard deviation of 1.3 means.
    Lognormal,
    /// One request in ten costs ten times as much as the others.
    Uneven,
}

/// Where requests wait for a worker.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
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
    /// All run at once, and share the workers as threads share CPUs.
    Shared,
}

pub struct Scenario {
    pub seconds: f64,
    /// The service's settings beside the defaults; `None` for no shedder.
    pub settings: Option<&'static str>,
    /// When the daemon starts, and whether it can time requests.
    pub daemon_starts: f64,
    pub is_timed: bool,

    /// Requests a second that the server manages at a cost factor of 1.
    pub capacity: f64,
    pub workers: usize,
    /// Whether workers compute, or sleep as in a query.
    pub uses_cpu: bool,
    pub cost: Cost,
    pub cost_factor: ByTime<f64>,
    pub tier_cost: [f64; 4],
    pub queue: Queue,
    pub order: Order,
    pub backlog: usize,
    /// Listeners that share the port, and when the first of them stops accepting.
    pub listeners: (usize, f64),
    /// When the whole server is frozen.
    pub stalls: Vec<Range<f64>>,

    /// Each tier's load.
    pub demand: ByTime<[f64; 4]>,
    /// Requests in P2 that take no worker, and how long each is held.
    pub long_polls: (ByTime<f64>, f64),
    /// For each request that takes a worker, how many more are answered at once, like static files.
    pub instant: f64,
    /// SYNs that never complete, and their tier.
    pub flood: (ByTime<f64>, usize),
    /// Whether each tier's clients keep their connections in a pool.
    pub kept_alive: bool,
    /// For each tier, idle connections that could be closed.
    pub evictable: [usize; 4],
    pub round_trip: f64,
    /// Clients retransmit their SYN after 1 and 3 s if this allows.
    pub deadline: f64,
    /// How often a client that failed starts again at once.
    pub retries: u8,
}

pub fn at_load(load: f64) -> [f64; 4] {
    if load < 0.7 { lab::load::mix(load / 0.7, 0.7) } else { lab::load::mix(1.0, load) }
}

impl Scenario {
    /// `load` during `spike` and 0.7 otherwise, on a server that accepts only when a worker is free.
    pub fn spike(
        capacity: f64,
        workers: usize,
        load: f64,
        spike: Range<f64>,
        seconds: f64,
    ) -> Self {
        Self {
            seconds,
            settings: Some(""),
            daemon_starts: 0.0,
            is_timed: true,
            capacity,
            workers,
            uses_cpu: false,
            cost: Cost::Constant,
            cost_factor: Box::new(|_| 1.0),
            tier_cost: [1.0; 4],
            queue: Queue::Kernel,
            order: Order::OldestFirst,
            backlog: (capacity as usize).max(4096),
            listeners: (1, f64::INFINITY),
            stalls: Vec::new(),
            demand: Box::new(move |now| at_load(if spike.contains(&now) { load } else { 0.7 })),
            long_polls: (Box::new(|_| 0.0), 5.0),
            instant: 0.0,
            flood: (Box::new(|_| 0.0), 3),
            kept_alive: false,
            evictable: [0; 4],
            round_trip: 0.001,
            deadline: (10.0 * workers as f64 / capacity).max(0.9),
            retries: 0,
        }
    }

    pub fn steady(capacity: f64, workers: usize, load: f64, seconds: f64) -> Self {
        Self::spike(capacity, workers, load, 0.0..f64::INFINITY, seconds)
    }

    pub fn response_time(&self) -> f64 {
        self.workers as f64 / self.capacity
    }

    pub fn unprotected(self) -> Self {
        Self { settings: None, ..self }
    }

    pub fn draw_cost(&self, random: &mut fastrand::Rng, now: f64, tier: usize) -> f64 {
        let mut exponential = || -(1.0 - random.f64()).ln();
        let spread = match self.cost {
            Cost::Constant => 1.0,
            Cost::Exponential => exponential(),
            Cost::Lognormal => {
                let radius = (2.0 * exponential()).sqrt();
                (radius * (std::f64::consts::TAU * random.f64()).cos() - 0.5).exp()
            }
            Cost::Uneven => (if random.u8(..10) == 0 { 10.0 } else { 1.0 }) / 1.9,
        };
        self.response_time() * spread * (self.cost_factor)(now) * self.tier_cost[tier]
    }
}
