//! Following open connections, to find where each turn begins.
//!
//! A *turn* begins with new data from the client after data from the server. The verdict sees only
//! what the client sends, and [`reading`] goes by that. [`ledger`] adds what both directions show
//! where tc sees them, which only ever removes doubt. In doubt, a segment passes.

mod framing;
pub mod ledger;
pub(crate) mod reading;
mod slot;
pub(crate) mod table;
mod tls;

pub use framing::{BLOCK, Block};
pub use slot::Slot;
pub(crate) use slot::{State, millis};
pub use table::TURN_SLOTS;
