//! Finding the listener behind the name of a Unix socket.

use std::{
    fs::{self, File},
    os::unix::ffi::OsStringExt,
    path::Path,
    time::Duration,
};

use rustix::fs::{Mode, OFlags, ResolveFlags, Stat, fstat, openat2, stat};

use crate::{
    clock,
    config::SocketName,
    engine::Known,
    sockets::{Diag, FileId, Namespace, UnixListener},
};

/// A listing stands this many times as long as it took, which holds it to a percent of a core.
const REST: u32 = 100;

/// What a listener is known by.
#[derive(Clone, Debug, PartialEq)]
pub struct SocketIdentity {
    name: SocketName,
    file: Option<FileId>,
    /// What it may have been bound to.
    addresses: Vec<Vec<u8>>,
}

/// A file as the process that `namespace` was found through sees it, or else as we do.
fn look_at(path: &Path, namespace: &Namespace) -> Option<Stat> {
    let from_inside = || {
        let Namespace::Other { path: in_proc, .. } = namespace else { return None };
        let root = File::open(in_proc.ancestors().nth(2)?.join("root")).ok()?;
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        fstat(openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT).ok()?).ok()
    };
    from_inside().or_else(|| stat(path).ok())
}

impl SocketIdentity {
    pub fn of(name: &SocketName, namespace: &Namespace) -> Self {
        let (file, addresses) = match name {
            SocketName::Abstract(name) => (None, vec![[b"\0", name.as_bytes()].concat()]),
            SocketName::Path(path) => {
                let paths = [path.clone()].into_iter().chain(fs::canonicalize(path));
                let addresses = paths.map(|path| path.into_os_string().into_vec());
                (look_at(path, namespace).map(FileId::from), addresses.collect())
            }
        };
        Self { name: name.clone(), file, addresses }
    }

    pub fn find<'a>(&self, listeners: &'a [UnixListener]) -> Known<&'a UnixListener> {
        let by_file = listeners.iter().find(|it| it.file.is_some() && it.file == self.file);
        // The file may be out of our sight, just made anew, or on btrfs, where `stat` gives another device.
        let named = listeners.iter().filter(|it| self.addresses.contains(&it.name));
        by_file.or_else(|| named.max_by_key(|it| it.inode)).ok_or_else(|| self.missing().into())
    }

    fn missing(&self) -> String {
        let fix = match (&self.name, self.file) {
            (SocketName::Path(_), None) => {
                "start the server, or correct `observe-sockets`: no such file is to be seen, and `ss -xl` lists the listeners"
            }
            _ => "start the server; if it is in another network namespace, set `cgroup`",
        };
        format!("nothing listens on {}; {fix}", self.name)
    }
}

/// The Unix listeners of one namespace. Where it has so many sockets that listing them on every
/// tick would be costly, a listing stands for several.
pub struct UnixListing {
    pub listeners: Known<Vec<UnixListener>>,
    cost: Duration,
    due: Duration,
}

impl UnixListing {
    pub fn new() -> Self {
        Self { listeners: Ok(Vec::new()), cost: Duration::ZERO, due: Duration::ZERO }
    }

    pub fn refresh(&mut self, now: Duration, diag: &mut Diag) {
        if now < self.due {
            return;
        }
        let start = clock::thread_cpu();
        self.listeners = diag.unix_listeners().map_err(|error| {
            format!("cannot list Unix sockets: {error}; run `modprobe unix_diag`").into()
        });
        // One costly listing is no reason to slow down.
        let cost = clock::thread_cpu() - start;
        let usual = std::mem::replace(&mut self.cost, cost).min(cost);
        self.due = now + usual * REST + Duration::from_nanos(1);
    }
}
