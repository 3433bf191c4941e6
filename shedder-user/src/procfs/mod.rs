//! Reading `/proc` and cgroup file systems.

pub mod cgroup;
mod files;
pub mod parse;
pub mod process;

pub use files::{Roots, read};
