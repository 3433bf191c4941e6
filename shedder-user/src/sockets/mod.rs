//! Asking the kernel about sockets and interfaces.

mod diag;
pub mod ethtool;
pub mod interface;
mod namespace;
mod netlink;

pub use diag::{Diag, Socket, SocketId, State, TcpInfo};
pub use namespace::{Namespace, Namespaces};
