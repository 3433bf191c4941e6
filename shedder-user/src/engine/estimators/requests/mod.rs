//! What the timed requests show: the line that they wait in, their latency, and each tier's cost.

mod book;
mod costs;
mod crowding;
mod latency;
mod line;
mod usual;

pub use book::RequestBook;
