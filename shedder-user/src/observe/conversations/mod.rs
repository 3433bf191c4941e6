//! Turning the tracker's events into requests, and choosing how many of them to ask for.
//!
//! There is no I/O here. There is at most one flow for each of the kernel's slots.

mod alarm;
mod answering;
mod coverage;
mod flow;
mod guess;
mod pace;
mod request;
mod table;
#[cfg(test)]
mod tests;
mod tickets;

pub use table::Conversations;
