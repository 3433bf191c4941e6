//! What a workload's server and clients say to each other.

use shedder::engine::tuning::Seconds;

pub use crate::server::RESPONSE as ANSWER;
pub const REJECTION: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n";

/// An answer in parts, and the time between those of one that streams.
pub const HEAD: &[u8] = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
pub const CHUNK: &[u8] = b"3\r\nok\n\r\n";
pub const LAST_CHUNK: &[u8] = b"0\r\n\r\n";
pub const CHUNK_GAP: Seconds = 0.5;

/// The headers that ask for a WebSocket, their answer, and its frames.
pub const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
pub const UPGRADED: &[u8] =
    b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
pub const PING: &[u8] = b"\x89\x00";
pub const PONG: &[u8] = b"\x8a\x80mask";
pub const PING_GAP: Seconds = 2.0;

pub fn get(target: &str, headers: &str) -> String {
    format!("GET {target} HTTP/1.1\r\nHost: lab\r\n{headers}\r\n")
}
