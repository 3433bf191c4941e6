//! Turning raw observations into rates, waits and shares.

mod average;
mod cpu;
mod latency;
mod probed;
mod queue;
mod stall;
mod traffic;

pub use average::fade;
pub use cpu::CpuMeter;
pub use probed::{Probed, Stage};
pub use queue::QueueMeter;
pub use stall::StallMeter;
pub use traffic::Traffic;
