//! Where services live: their listeners, processes, cgroups and network namespaces.

pub mod containers;
mod locator;
mod scope;
mod tables;
mod unix;

pub use locator::Locator;
pub use scope::{ServiceScope, Usage};
pub use tables::SocketTables;
