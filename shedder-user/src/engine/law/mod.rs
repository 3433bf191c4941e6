//! From readings to a decision.
//!
//! In the adaptive law, each signal has a `loops::Loop`. Its `regulator` engages when the
//! `detector` finds overload in the backlog's `history`, and then keeps a `hold` on the backlog.

mod adaptive;
mod ceiling;
mod choice;
mod decision;
mod detector;
mod history;
mod hold;
mod ladder;
mod loops;
mod meter;
mod regulator;
mod strain;
mod throughput;

pub use choice::Law;
pub use decision::{Decision, Situation};
