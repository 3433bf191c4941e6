//! Binding an endpoint's socket.

use std::{
    fs,
    net::TcpListener,
    os::unix::fs::{MetadataExt, lchown},
};

use anyhow::{Context, Result};
use nix::unistd::{Group, getegid};
use rustix::fs::Mode;

use crate::{
    config::{ConfigError, Decide, Listen},
    serve::socket_file::SocketFile,
};

pub enum Listener {
    Unix(SocketFile),
    Loopback(TcpListener),
}

impl Listener {
    pub fn bind(listen: &Listen) -> Result<Self> {
        const FIX: &str = "give `decide` another `port` or `listen`";
        match listen {
            Listen::Unix(path) => {
                let mode = Mode::RUSR | Mode::WUSR | Mode::RGRP | Mode::WGRP;
                SocketFile::bind(path, mode, FIX).map(Self::Unix)
            }
            Listen::Loopback(address) => {
                let listener = TcpListener::bind(address)
                    .with_context(|| format!("cannot listen on {address}; {FIX}"))?;
                // The standard library's backlog is too short for a proxy that connects for each question.
                rustix::net::listen(&listener, i32::MAX)?;
                listener.set_nonblocking(true)?;
                Ok(Self::Loopback(listener))
            }
        }
    }

    /// The id of the group that may connect.
    pub fn group_of(decide: &Decide) -> Result<u32> {
        let Some(name) = &decide.group else { return Ok(getegid().as_raw()) };
        let id = name.parse().ok().or_else(|| Some(Group::from_name(name).ok()??.gid.as_raw()));
        Ok(id.ok_or_else(|| {
            ConfigError(format!(
                "there is no group {name:?}; give `group` the one that the proxy's workers run in"
            ))
        })?)
    }

    /// Returns the group that it had, if that was another.
    pub fn give_to(&self, group: u32) -> Result<Option<u32>> {
        let Self::Unix(SocketFile { path, .. }) = self else { return Ok(None) };
        let earlier = fs::symlink_metadata(path)?.gid();
        if earlier == group {
            return Ok(None);
        }
        lchown(path, None, Some(group)).map(|()| Some(earlier)).with_context(|| {
            format!(
                "cannot give {} to group {group}; restart the daemon as root, or in that group as /usr/share/shedder/decide.conf does",
                path.display()
            )
        })
    }
}
