//! Following containers and pods as they come and go, on a thread of its own.
//!
//! It finds them (`sightings`), chooses those that fit (`choice`), attaches in their network
//! namespaces (`insides`), and gives the supervisor a [`Roster`] to make rules from.

mod choice;
mod insides;
mod keeper;
mod roster;
mod sightings;
mod start;

pub use roster::Roster;
pub use start::Replicas;
