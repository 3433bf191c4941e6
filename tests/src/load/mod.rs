//! An open-loop client: Poisson arrivals in four tiers.

mod client;
mod cost;
mod http2;
mod protocol;
mod records;
mod spec;

pub use client::raise_descriptor_limit;
pub use cost::{Cost, Spread};
pub use protocol::IDENTITY;
pub use records::{Record, Records, Reply, Summary};
pub use spec::{Connections, DEADLINE, Load, Manner, Protocol, mix};
