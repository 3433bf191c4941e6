//! The control socket: one line of JSON each way.

mod client;
mod messages;
mod server;

pub use client::{DEFAULT_SOCKET, ask};
pub use messages::{MAX_REQUEST_BYTES, Request, Response};
pub use server::{ControlSocket, serve};
