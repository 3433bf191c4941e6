//! What the threads say to each other.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, SystemTime},
};

use shedder_common::{Tier, rules::ServiceId};
use tokio::sync::oneshot;

use crate::{
    clock::Deadline,
    daemon::{
        evict::Closed,
        plan::{Plan, Slot},
        selection::Selection,
    },
    datapath::Memories,
    discovery::ServiceScope,
    engine::{Capacity, Episode, Event, EvictionOrder, Known, Memory, Observation, Summary},
    observe::Finding,
    status::ShedSource,
};

/// What the supervisor asks of the control thread.
pub enum Command {
    /// Comes before the first plan: where to leave memories, and those to carry on from.
    Resume {
        memories: Option<Memories>,
        recalled: Vec<(ServiceId, Memory)>,
        /// By a service's identity.
        capacities: HashMap<u64, Capacity>,
    },
    Configure(Plan),
    /// Keeps these gates open until the next `HoldOpen` or `Configure`.
    HoldOpen(Vec<ServiceId>),
    Override {
        of: Selection,
        wanted: Option<(Tier, Deadline)>,
    },
    Pause(bool),
    Report {
        of: Selection,
        name: String,
        value: f64,
        expires: Duration,
    },
    /// Opens every gate but those that a successor can carry on from, and controls nothing after.
    Stop,
}

pub enum ToControl {
    Observed(Round),
    /// What one page gave.
    Scraped {
        values: Vec<Scraped>,
        expires: Duration,
    },
    /// Answered once it is in force.
    Command(Command, oneshot::Sender<()>),
    Describe(oneshot::Sender<ControlReport>),
    Collect(oneshot::Sender<Findings>),
}

/// One tick's observations.
pub struct Round {
    /// When they were to be made, and when they were.
    pub due: Duration,
    pub at: Duration,
    pub observations: Vec<(Slot, Observation)>,
}

pub struct Scraped {
    pub slot: Slot,
    pub signal: String,
    pub value: Known<f64>,
}

pub struct ControlReport {
    pub services: Vec<ServiceReport>,
    pub ticks: u64,
    pub late_ticks: u64,
    pub cpu_time: Duration,
}

/// What is worth keeping.
pub struct Findings {
    /// Those that have ended since the last time, and then those that have not.
    pub episodes: Vec<Dated>,
    pub capacities: Vec<(Slot, Option<Capacity>)>,
}

pub struct Dated {
    pub slot: Slot,
    pub began: SystemTime,
    pub episode: Episode,
    pub is_shedding: bool,
    /// Whether no more will be heard of it.
    pub is_last: bool,
}

pub struct ServiceReport {
    pub slot: Slot,
    pub summary: Summary,
    pub overridden: Option<(Tier, Deadline)>,
    /// When the keep-tier or `shedding` last changed.
    pub since: SystemTime,
    pub changes: Arc<VecDeque<(SystemTime, Event)>>,
}

/// What wakes the observer.
pub enum ToObserver {
    Configure(Plan),
    /// The programs that time requests have been attached or detached somewhere.
    Timing(Known<()>),
    /// An engine wants its next observation early.
    Hurry,
    /// Whether a service's engine can do with calm ticks from now on.
    Calm(Slot, bool),
    /// Every engine has had a fresh observation by the time of the answer.
    Describe(oneshot::Sender<Vec<(Slot, Notes)>>),
}

/// What waits for the observer's next tick.
pub enum News {
    Found(Finding),
    Closed(Closed),
}

/// What `status` says of a service that the engine has no use for.
#[derive(Default)]
pub struct Notes {
    pub scope: Option<String>,
    /// Since the start, and in the latest episode.
    pub most_shed: Vec<ShedSource>,
    pub lately_shed: Vec<ShedSource>,
    pub closed: Closed,
    pub warnings: Vec<String>,
}

pub enum ToDiscovery {
    Configure(Plan),
    Evict { slot: Slot, order: EvictionOrder, given_at: Duration },
}

pub enum ToResources {
    Configure(Plan),
    Scope(Slot, Known<ServiceScope>),
    /// Whether every service is calm.
    Calm(bool),
}
