//! Asking the kernel about sockets and interfaces.

mod diag;
pub mod ethtool;
pub mod interface;
mod namespace;
mod netlink;
mod socket;

pub use diag::Diag;
pub use namespace::{Namespace, Namespaces};
pub use socket::{Socket, SocketId, State, TcpInfo};
