//! A listening Unix socket and its file.

use std::{
    fs, io,
    os::unix::{
        fs::{FileTypeExt, PermissionsExt},
        net::UnixListener,
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use rustix::fs::Mode;
use socket2::{Domain, SockAddr, Socket, Type};

/// Dropping it removes the file.
pub struct SocketFile {
    pub listener: UnixListener,
    pub path: PathBuf,
}

fn is_in_use(path: &Path) -> io::Result<bool> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    let outcome = socket.connect(&SockAddr::unix(path)?);
    Ok(outcome.err().is_none_or(|error| error.kind() == io::ErrorKind::WouldBlock))
}

impl SocketFile {
    /// `fix` says how to choose another path.
    pub fn bind(path: &Path, mode: Mode, fix: &str) -> Result<Self> {
        let shown = path.display();
        if let Ok(metadata) = fs::symlink_metadata(path) {
            if !metadata.file_type().is_socket() {
                bail!("{shown} exists and is not a socket; {fix}");
            }
            if is_in_use(path)? {
                bail!("another daemon is already running at {shown}; stop it, or {fix}");
            }
        }
        let bind = || -> io::Result<Socket> {
            if let Some(directory) = path.parent().filter(|it| !it.join(".").exists()) {
                fs::create_dir_all(directory)?;
                fs::set_permissions(directory, fs::Permissions::from_mode(0o755))?;
            }
            // What a crash left behind, if anything.
            let _ = fs::remove_file(path);
            let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
            // The file takes the socket's mode, less the umask, so it is never open to others.
            rustix::fs::fchmod(&socket, mode)?;
            socket.bind(&SockAddr::unix(path)?)?;
            if mode.intersects(Mode::RWXG) {
                rustix::fs::chmod(path, mode)?;
            }
            socket.listen(i32::MAX)?;
            Ok(socket)
        };
        let socket = bind()
            .with_context(|| format!("cannot create {shown}; {fix} that this user may write"))?;
        Ok(Self { listener: socket.into(), path: path.into() })
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
