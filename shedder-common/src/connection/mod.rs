//! Following TCP connections: one table, and one state machine over the readers in [`crate::protocol`].
//!
//! The programs at tc see both directions, and [`track`] each segment. Timing and shedding both go by
//! what that finds. For a sample of requests it sends [`Event`]s to the daemon, and the verdict
//! looks in the same [`Slot`] to see whether a segment begins a request.
//!
//! One rule keeps a gap from looking like a slow server: once a request has been reported, so is
//! whatever ends it. Only a full ring can break that, and it is counted.

mod event;
mod exchange;
mod follow;
mod report;
mod sampling;
mod segment;
mod slot;
pub(crate) mod table;
mod track;
mod tracker;

pub use event::{Event, RING_BYTES};
pub use exchange::{apply, read, step, stride};
pub use sampling::{Budgets, Sampling};
pub use segment::Segment;
pub use slot::Slot;
pub(crate) use slot::{Hold, millis};
pub use table::{CONNECTION_SLOTS, OPENING_SLOTS};
pub use track::{Scope, is_of_interest, track};
pub use tracker::{Place, Span, Tracker};
