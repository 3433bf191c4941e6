//! Which rule gives a connection or a request its tier.

mod connection;
mod messages;
mod request;
mod steps;

pub use connection::explain;
pub use messages::{Explanation, HttpRequest, Protected, Question};
