//! The daemon's threads. Each owns its state, and they pass typed messages.
//!
//! ```text
//! discovery ─ scopes ─► resources ─┐ findings
//!     ▲    └───────────────────────┴─► observer ─ observations ─► control ─► gates
//!     └────────── evictions ──────────────▲─────── probes ──────────┘▲
//!                                           scraper ─ `app` values ──┘
//! ```

mod control;
mod discovery;
mod mailbox;
mod messages;
mod observer;
pub mod priority;
mod requests;
mod resources;
mod scraper;
mod services;
mod start;

pub use messages::{Command, ControlReport, Dated, Findings, Notes, ServiceReport};
pub use start::{Threads, spawn};
