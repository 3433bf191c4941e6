//! Unix listeners as sock_diag describes them.

use bytemuck::{Pod, Zeroable};
use rustix::fs::{Stat, major, minor};

use super::{
    State,
    netlink::{attributes, split},
};

const UNIX_DIAG_NAME: u16 = 0;
const UNIX_DIAG_VFS: u16 = 1;
const UNIX_DIAG_RQLEN: u16 = 4;

/// `unix_diag_req`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Request {
    family: u8,
    padding: [u8; 3],
    states: u32,
    inode: u32,
    show: u32,
    cookie: [u32; 2],
}

impl Request {
    pub fn for_listeners() -> Self {
        Self {
            family: libc::AF_UNIX as u8,
            states: 1 << State::Listen as u32,
            // The flags for these attributes have their numbers.
            show: 1 << UNIX_DIAG_NAME | 1 << UNIX_DIAG_VFS | 1 << UNIX_DIAG_RQLEN,
            ..Self::zeroed()
        }
    }
}

/// A socket's file, as the kernel reports it: with 32 bits of the inode and its own device number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct FileId {
    inode: u32,
    device: u32,
}

impl From<Stat> for FileId {
    fn from(stat: Stat) -> Self {
        Self { inode: stat.st_ino as u32, device: major(stat.st_dev) << 20 | minor(stat.st_dev) }
    }
}

#[derive(Clone, Debug, Default)]
pub struct UnixListener {
    pub inode: u32,
    /// As it was given to `bind`, less any zeroes at the end. An abstract name begins with a zero.
    pub name: Vec<u8>,
    pub file: Option<FileId>,
    /// Connections to accept, and the most that there can be.
    pub queued: u32,
    pub room: u32,
}

impl UnixListener {
    pub(super) fn parse(body: &[u8]) -> Option<Self> {
        // `unix_diag_msg`.
        let ([_kinds, inode, _cookie @ ..], rest) = split::<[u32; 4]>(body)?;
        let mut listener = Self { inode, ..Self::default() };
        for (kind, value) in attributes(rest) {
            match kind {
                UNIX_DIAG_NAME => {
                    listener.name = value[..=value.iter().rposition(|byte| *byte != 0)?].into();
                }
                UNIX_DIAG_VFS => listener.file = Some(split(value)?.0),
                UNIX_DIAG_RQLEN => {
                    let ([queued, backlog], _) = split::<[u32; 2]>(value)?;
                    // The kernel lets one more in than the backlog says.
                    (listener.queued, listener.room) = (queued, backlog.saturating_add(1));
                }
                _ => {}
            }
        }
        Some(listener)
    }
}
