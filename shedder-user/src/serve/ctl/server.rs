//! The daemon's end of the control socket.

use std::{
    fs, io,
    os::unix::{
        fs::{DirBuilderExt, FileTypeExt},
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use bytes::BytesMut;
use rustix::fs::Mode;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{MAX_REQUEST_BYTES, Request, Response};

/// The bound socket. Dropping it removes the file.
pub struct ControlSocket {
    pub listener: UnixListener,
    pub path: PathBuf,
}

impl ControlSocket {
    pub fn bind(path: &Path) -> Result<Self> {
        let shown = path.display();
        if let Ok(metadata) = fs::symlink_metadata(path) {
            if !metadata.file_type().is_socket() {
                bail!("{shown} exists and is not a socket; give another --socket PATH");
            }
            if UnixStream::connect(path).is_ok() {
                bail!(
                    "another daemon is already running at {shown}; stop it, or give another --socket PATH"
                );
            }
        }
        let bind = || -> io::Result<Socket> {
            if let Some(directory) = path.parent() {
                fs::DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
            }
            // What a crash left behind, if anything.
            let _ = fs::remove_file(path);
            let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
            // The file takes the socket's mode, so it is never open to others.
            rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
            socket.bind(&SockAddr::unix(path)?)?;
            socket.listen(128)?;
            socket.set_nonblocking(true)?;
            Ok(socket)
        };
        let socket = bind().with_context(|| {
            format!("cannot create {shown}; give a --socket PATH that this user may write")
        })?;
        Ok(Self { listener: socket.into(), path: path.into() })
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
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
