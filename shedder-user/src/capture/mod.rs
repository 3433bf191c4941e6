//! Reading pcap and pcapng files as a stream of Ethernet frames.
//!
//! The framing is read here, because a corrupt length must be told from a capture that was cut off,
//! and an interface's name must not matter.

mod files;
mod record;

pub use files::{Ending, read};
pub use record::{Captured, Record};
