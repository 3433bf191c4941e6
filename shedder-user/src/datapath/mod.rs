//! The BPF programs and their maps. Nothing else uses aya.

mod attachment;
mod clsact;
mod connections;
mod counters;
mod gates;
mod inside;
mod judge;
mod layout;
mod link;
pub mod marking;
mod memories;
mod object;
mod per_cpu;
mod pins;
mod presence;
mod program;
pub mod rivals;
mod sys;
mod timing;

pub use attachment::Hook;
pub use clsact::remove_leftover_filters;
pub use connections::{OpenTiers, Samples};
pub use counters::Counters;
pub use gates::Gates;
pub use inside::{InsideHooks, InsideLink, Treatment};
pub use judge::Judge;
pub use link::Link;
pub use memories::Memories;
pub use object::FLOOR;
pub use pins::{Pins, detach, is_on_bpffs};
pub use program::{DebugLog, Loaded, Program, Staged, VERIFIER_LIMIT, is_refusal};
pub use sys::{test_run, test_run_split};
pub use timing::{Timing, TimingFeed, TimingHooks, TimingLink};
