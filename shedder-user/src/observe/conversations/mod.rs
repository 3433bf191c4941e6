//! Turning the timing programs' events into requests, and choosing how many of them to ask for.
//!
//! There is no I/O here. Memory is fixed: a flow has the same slot as in the kernel.

mod answering;
mod flow;
mod multiplexing;
mod pace;
mod table;
#[cfg(test)]
mod tests;
mod tickets;
mod tls;

pub use table::Conversations;
