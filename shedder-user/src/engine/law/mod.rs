//! From readings to a decision.

mod adaptive;
mod choice;
mod decision;
mod ladder;
mod regulator;

pub use choice::Law;
pub use decision::{Decision, Situation};
