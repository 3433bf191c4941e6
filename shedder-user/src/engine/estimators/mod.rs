//! Turning raw observations into rates, waits and shares.

mod average;
mod cpu;
mod listeners;
mod probed;
mod queue;
mod requests;
mod stall;
mod traffic;
mod turns;

pub use average::fade;
pub use cpu::CpuMeter;
pub use listeners::Listeners;
pub use probed::{Probed, Stage};
pub use queue::QueueMeter;
pub use requests::RequestBook;
pub use stall::StallMeter;
pub use traffic::Traffic;
pub use turns::Turns;
