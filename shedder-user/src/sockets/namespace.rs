//! Reaching into the network namespace of another process.

use std::{
    collections::{HashMap, hash_map::Entry},
    fs, io,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::PathBuf,
    thread,
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::Diag;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Namespace {
    /// The daemon's.
    #[default]
    Own,
    Other {
        inode: u64,
        path: PathBuf,
    },
}

impl Namespace {
    /// The namespace of the process whose `/proc` directory this is.
    pub fn of_process(directory: &std::path::Path) -> io::Result<Self> {
        let path = directory.join("ns/net");
        let inode = fs::metadata(&path)?.ino();
        let is_own = inode == fs::metadata("/proc/thread-self/ns/net")?.ino();
        Ok(if is_own { Self::Own } else { Self::Other { inode, path } })
    }

    /// Whether the process that it was found through is still in it.
    pub fn is_current(&self) -> bool {
        let Self::Other { inode, path } = self else { return true };
        fs::metadata(path).is_ok_and(|metadata| metadata.ino() == *inode)
    }

    /// A number that is the same for the same namespace.
    pub fn key(&self) -> u64 {
        match self {
            Self::Own => 0,
            Self::Other { inode, .. } => *inode,
        }
    }

    /// Runs `work` inside the namespace. The calling thread stays where it is.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        let Self::Other { inode, path } = self else { return work() };
        let namespace = fs::File::open(path)?;
        if namespace.metadata()?.ino() != *inode {
            return Err(io::Error::other("its process has gone"));
        }
        let visit = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
                .map_err(|error| {
                    io::Error::other(format!(
                        "{error}; entering another network namespace needs CAP_SYS_ADMIN"
                    ))
                })?;
            work()
        };
        thread::scope(|scope| {
            let visitor = thread::Builder::new().spawn_scoped(scope, visit)?;
            visitor.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

/// A sock_diag socket for each namespace in use.
#[derive(Default)]
pub struct Namespaces(HashMap<u64, Diag>);

impl Namespaces {
    pub fn diag(&mut self, namespace: &Namespace) -> io::Result<&mut Diag> {
        Ok(match self.0.entry(namespace.key()) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(slot) => slot.insert(namespace.enter(Diag::open)?),
        })
    }

    pub fn has(&self, key: u64) -> bool {
        self.0.contains_key(&key)
    }

    /// Closes the sockets of all other namespaces, which they would otherwise keep alive.
    pub fn keep_only<'a>(&mut self, in_use: impl Iterator<Item = &'a Namespace>) {
        let keys: Vec<_> = in_use.map(Namespace::key).collect();
        self.0.retain(|key, _| keys.contains(key));
    }
}
