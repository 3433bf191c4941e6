//! The daemon's end of the control socket.

use std::{io, path::Path};

use anyhow::Result;
use bytes::BytesMut;
use rustix::fs::Mode;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{MAX_REQUEST_BYTES, Request, Response};
use crate::serve::socket_file::SocketFile;

pub struct ControlSocket(pub SocketFile);

impl ControlSocket {
    pub fn bind(path: &Path) -> Result<Self> {
        SocketFile::bind(path, Mode::RUSR | Mode::WUSR, "give another --socket PATH").map(Self)
    }
}

/// Answers one request.
pub async fn serve(
    mut stream: tokio::net::UnixStream,
    answer: impl AsyncFnOnce(Request) -> Response,
) -> io::Result<()> {
    let peer = stream.peer_cred()?.uid();
    let mut line = BytesMut::with_capacity(1024);
    while !line.contains(&b'\n')
        && line.len() <= MAX_REQUEST_BYTES
        && stream.read_buf(&mut line).await? > 0
    {}
    let line = line[..].split(|byte| *byte == b'\n').next().unwrap_or_default();
    let response = match Request::parse(line) {
        _ if peer != 0 && peer != rustix::process::geteuid().as_raw() => Response::Failed(
            "the control socket is for the daemon's user alone; try with sudo".into(),
        ),
        Ok(request) => answer(request).await,
        Err(why) => Response::Refused(why),
    };
    let mut reply = serde_json::to_vec(&response)?;
    reply.push(b'\n');
    stream.write_all(&reply).await
}
