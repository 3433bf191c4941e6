//! Everything that decides, as [`Engine::step`]: an [`Observation`] in, an [`Output`] out.
//!
//! It has no clock, I/O, thread or lock, so the daemon and the simulation run the very same code.
//! `measure` makes readings of what was observed, a `law` makes a decision of the readings, and
//! every number that shapes the adaptive law is in [`tuning`].

mod calm;
mod cause;
mod coverage;
mod episode;
mod eviction;
mod gauge;
mod headroom;
mod known;
mod law;
mod measure;
mod memory;
pub mod observation;
mod output;
mod reading;
mod replica;
pub mod request;
#[cfg(test)]
mod seeded;
mod signals;
pub mod tally;
mod timeline;
mod totals;
pub mod tuning;
mod warning;
mod warning_tracker;

pub use cause::{Authority, Cause, Rule};
pub use episode::{EPISODE_GAP, Episode};
pub use eviction::EVICTION_ROUND;
pub use headroom::{Capacity, Headroom, Load};
pub use known::{Known, Unknown};
pub use memory::{Lease, Memory};
pub use observation::Observation;
pub use output::{Event, EvictionOrder, Gate, Output, Summary};
pub use replica::{Engine, Override};
#[cfg(test)]
pub(crate) use seeded::seeded;
pub use timeline::{MOST_MARKS, Timeline};
pub use tuning::{CALM_RESOURCES_TICK, CALM_TICK, QUICK_TICK, RESOURCES_TICK, TICK};
pub use warning::{Blindness, Doubt, Inaction, ReleaseReason, Warning};
