//! Timing requests from the packets of TCP connections, in both directions.
//!
//! A *turn* is what a client sends until the server next sends data. For a sample of turns,
//! [`observe`] reports when the client's pieces came and how the turn ended. What is a request and
//! what an answer is for the daemon to say.
//!
//! One rule keeps a gap from looking like a slow server: once a turn has been reported, so is
//! whatever ends it. Only a full ring can break that, and it is counted.

mod content;
mod event;
mod segment;
mod state;
mod track;
mod turn;

pub(crate) use content::is_in_transaction;
pub use content::{Content, Record, RecordKind};
pub use event::{EventKind, RING_BYTES, TimingEvent};
pub use segment::{Segment, Side};
pub use state::{
    Budgets, Details, OPENING_SLOTS, PATIENCE_MILLIS, Sampling, Slot, TIMING_SLOTS, TimingMaps,
};
pub use track::{Scope, is_of_interest, observe};
