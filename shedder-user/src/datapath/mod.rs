//! The BPF programs and their maps. Nothing else uses aya.

mod clsact;
mod connections;
mod counters;
mod gates;
mod layout;
mod link;
pub mod marking;
mod memories;
mod object;
mod per_cpu;
mod pins;
mod program;
mod sys;
mod timing;

pub use clsact::remove_leftover_filters;
pub use connections::{OpenTiers, Samples};
pub use counters::Counters;
pub use gates::Gates;
pub use link::{Link, explain_conflict, is_ours};
pub use memories::Memories;
pub use object::FLOOR;
pub use pins::{Pins, detach, is_on_bpffs};
pub use program::{DebugLog, Loaded, Program, Staged};
pub use sys::test_run;
pub use timing::{Hook, Timing, TimingFeed, TimingHooks, TimingLink};
