//! What the daemon answers on: the control socket and the metrics, both views of one `Status`.

mod accept;
pub mod ctl;
pub mod metrics;
mod metrics_http;
mod tasks;

pub use tasks::{spawn_control, spawn_metrics};
