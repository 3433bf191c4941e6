//! What the daemon answers on: the control socket, the metrics, and the endpoints that proxies ask.

mod accept;
pub mod ctl;
pub mod decide;
pub mod metrics;
mod metrics_http;
mod socket_file;
mod tasks;

pub use tasks::{spawn_control, spawn_metrics};
