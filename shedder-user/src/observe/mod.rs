//! Reading what the kernel and cgroups show of a service, for the engine to judge.
//!
//! A [`Watcher`] runs on every tick and does a bounded amount of work. What takes longer the more
//! cgroups, processes or sockets there are is read at its own pace and handed to it.

mod census;
mod closer;
mod conversations;
pub mod exposition;
pub mod questions;
mod resources;
pub mod scrape;
#[cfg(test)]
mod tests;
mod watcher;

pub use census::{CensusSubject, CensusTaker, needs_census, take_censuses};
pub use conversations::Conversations;
pub use resources::{Files, ResourceReader};
pub use watcher::{Finding, Watcher, thin_for_calm};
