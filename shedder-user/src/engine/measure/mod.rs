//! Turning raw observations into rates, waits and shares.

mod average;
mod backlog;
mod baseline;
mod costs;
mod cpu;
mod crowding;
mod demand;
mod effort;
mod fit;
mod history;
mod in_flight;
mod latency;
mod lateness;
mod listeners;
mod overtaking;
mod ports;
mod probed;
mod queue;
mod room;
mod stall;
mod turns;
mod utilisation;
mod visibility;

pub use average::{Ratio, ewma_alpha};
pub use backlog::Backlog;
pub use cpu::CpuMeter;
pub use demand::Demand;
pub use history::{Flow, Window};
pub use in_flight::{Context, InFlight};
pub use listeners::Listeners;
pub use probed::{Probed, Stage};
pub use queue::QueueMeter;
pub use stall::StallMeter;
pub use turns::Turns;
pub use utilisation::Utilisation;
