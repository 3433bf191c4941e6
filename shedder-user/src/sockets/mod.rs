//! Asking the kernel about sockets and interfaces, over netlink.

mod diag;
pub mod interface;
mod namespace;
mod netlink;

pub use diag::{Diag, Socket, SocketId, State, TcpInfo};
pub use namespace::{Namespace, Namespaces};
