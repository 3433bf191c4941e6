//! Everything that decides, as [`Engine::step`]: an [`Observation`] in, an [`Output`] out.
//!
//! It has no clock, I/O, thread or lock, so the daemon and the simulation run the very same code.
//! `estimators` make readings of what was observed, a `law` makes a decision of the readings, and
//! every number that could have been another is in [`tuning`].

mod blind;
mod cause;
mod episode;
mod estimators;
mod eviction;
mod headroom;
mod known;
mod law;
mod memory;
pub mod observation;
mod output;
mod reading;
mod replica;
pub mod request;
#[cfg(test)]
mod seeded;
mod signals;
pub mod tuning;
mod vigil;
mod warning;

pub use cause::{Authority, Cause};
pub use episode::Episode;
pub use headroom::Headroom;
pub use known::{Known, Unknown};
pub use memory::{Lease, Memory};
pub use observation::Observation;
pub use output::{Event, EvictionOrder, Gate, Output, Summary};
pub use replica::{Engine, Override};
#[cfg(test)]
pub(crate) use seeded::seeded;
pub use tuning::{QUICK_TICK, TICK};
pub use warning::{Blindness, Futility, Warning};
