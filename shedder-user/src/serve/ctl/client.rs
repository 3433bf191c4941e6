//! The command line's end of the control socket.

use std::{
    io::{BufRead, BufReader, ErrorKind, Write},
    os::unix::net::UnixStream,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};

use super::{MAX_REQUEST_BYTES, Request, Response};
use crate::config::ConfigError;

pub const DEFAULT_SOCKET: &str = "/run/shedder/control.sock";

/// Sends a request. A refusal or failure from the daemon becomes an error.
pub fn ask(socket: &Path, request: &Request) -> Result<Response> {
    let shown = socket.display();
    let mut line = serde_json::to_vec(request)?;
    if line.len() > MAX_REQUEST_BYTES {
        bail!(ConfigError("the request is larger than the limit of 64 KiB".into()));
    }
    line.push(b'\n');
    let mut stream = UnixStream::connect(socket).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => {
            anyhow!("{shown} is for the daemon's user alone; try with sudo")
        }
        _ => anyhow!(
            "no daemon answers at {shown} ({error}); start `shedder run`, or give --socket PATH"
        ),
    })?;
    // Attaching to an interface can take a driver seconds.
    let patience = Duration::from_secs(if *request == Request::Reload { 30 } else { 3 });
    stream.set_read_timeout(Some(patience))?;
    let mut reply = String::new();
    let exchanged =
        stream.write_all(&line).and_then(|()| BufReader::new(stream).read_line(&mut reply));
    if exchanged.is_err() || reply.is_empty() {
        bail!(
            "the daemon at {shown} did not answer; if it is stopped or hung, everything is being admitted"
        );
    }
    match serde_json::from_str(&reply)
        .context("cannot read the daemon's answer; is it another release?")?
    {
        Response::Refused(why) => bail!(ConfigError(why)),
        Response::Failed(why) => bail!(why),
        response => Ok(response),
    }
}
