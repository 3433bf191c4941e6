//! Unmodified servers from Debian's packages, running applications whose requests say what they cost.

mod fronts;
mod recipes;
mod running;
mod spec;
pub mod threads;
mod tree;

pub use running::{Capacity, Running};
pub use spec::{Kind, METRICS, PORT, Spec};
pub use tree::Tree;
