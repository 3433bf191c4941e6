//! From the text of a request to the tiers that it has a claim to. All of it is outsiders' text.

mod path;
mod request;
mod set;
mod table;
#[cfg(test)]
mod tests;

pub use request::{Reading, Router};
