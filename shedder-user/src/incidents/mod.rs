//! Incidents as users see and keep them: the record, the directory that holds it, and its page.

mod page;
mod record;
mod store;
mod terminal;
mod words;

pub use page::page;
pub use record::{Incident, IncidentTier, Point, Refusals, StoredCapacity};
pub use store::{KEPT, LIFETIME, MOST_BYTES, Store};
pub use terminal::{in_brief, in_detail};
