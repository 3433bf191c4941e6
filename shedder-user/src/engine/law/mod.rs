//! From measurements to a decision.
//!
//! The adaptive law has a `regulator` for each backlog, and one for each signal that is a mere `level`.
//! A regulator is engaged by one of the `rules`, and its `cut` then says what rate may be admitted.

mod adaptive;
mod ceiling;
mod choice;
mod cut;
mod decision;
mod forecast;
mod ladder;
mod level;
mod limiter;
mod meter;
mod regulator;
mod rules;
mod subject;

pub use choice::Law;
pub use decision::{Decision, Situation};
