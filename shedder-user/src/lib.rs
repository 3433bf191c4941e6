//! The daemon and command line of shedder. Applications that want to read or set a tier need only
//! the `shedder-common` crate; this library exists for the binary, the tests and the benchmarks.
//!
//! Imports run one way, in the order that `tests/layers.rs` lists.

pub mod capture;
pub mod cli;
pub mod clock;
pub mod config;
mod daemon;
pub mod datapath;
pub mod discovery;
pub mod engine;
pub mod explain;
pub mod histogram;
pub mod incidents;
mod kubernetes;
mod logging;
pub mod observe;
mod privileges;
pub mod procfs;
pub mod routes;
pub mod rules;
pub mod serve;
pub mod sockets;
pub mod status;
pub mod text;
