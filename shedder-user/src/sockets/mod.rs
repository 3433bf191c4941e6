//! Asking the kernel about sockets and interfaces.

mod diag;
pub mod drivers;
pub mod ethtool;
pub mod interface;
mod listeners;
mod namespace;
pub mod netdev;
pub(crate) mod netlink;
mod socket;
mod unix;

pub use diag::Diag;
pub use listeners::Listeners;
pub use namespace::{Namespace, Namespaces};
pub use socket::{Socket, SocketId, State};
pub use unix::{FileId, UnixListener};
