//! The endpoints at which proxies ask about requests. They have a thread to themselves.

mod answer;
mod connection;
mod listener;
mod server;

pub use answer::{Desk, RouteCounts};
pub use listener::Listener;
pub use server::{Endpoint, run};
