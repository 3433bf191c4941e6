//! The cgroup that tells a command's packets from everyone else's.

use std::{
    fs,
    io::Write,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::{
    mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen},
    process::{Pid, Signal, kill_process},
};
use tokio::process::Command;

use crate::procfs::{Roots, cgroup, parse};

const PREFIX: &str = "shedder-exec-";

/// A child of the caller's own cgroup, so that its limits, and an outer `exec`, still apply.
/// Dropping it removes it.
pub struct ExecCgroup {
    pub directory: PathBuf,
    /// A mount that only this process can reach, where the hierarchy is not mounted.
    _mount: Option<OwnedFd>,
}

/// Mounts the version 2 hierarchy nowhere, for `ip netns exec`, which hides the usual mount.
fn private_mount() -> std::io::Result<(PathBuf, Option<OwnedFd>)> {
    use std::os::fd::AsRawFd;
    let context = fsopen("cgroup2", FsOpenFlags::FSOPEN_CLOEXEC)?;
    // Mounting sets the hierarchy's options for the whole host, so it must repeat those in force.
    let mounts = fs::read_to_string("/proc/1/mounts")?;
    let fields = mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>());
    let options = fields
        .filter(|fields| fields.get(2) == Some(&"cgroup2"))
        .find_map(|fields| fields.get(3).copied());
    let is_own = |option: &&str| {
        ["nsdelegate", "favordynmods", "memory_", "pids_"].iter().any(|own| option.starts_with(own))
    };
    for option in options.unwrap_or_default().split(',').filter(is_own) {
        rustix::mount::fsconfig_set_flag(&context, option)?;
    }
    fsconfig_create(&context)?;
    let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    Ok((format!("/proc/self/fd/{}", mount.as_raw_fd()).into(), Some(mount)))
}

/// Removes the cgroups under `parent` whose `exec` was killed.
fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let owner = name.to_str().and_then(|name| name.strip_prefix(PREFIX));
        if owner.is_some_and(|pid| !Path::new("/proc").join(pid).exists()) {
            remove_abandoned(&entry.path());
            // The kernel refuses if any process is still in it.
            let _ = fs::remove_dir(entry.path());
        }
    }
}

impl ExecCgroup {
    pub fn create() -> Result<Self> {
        let (root, mount) = match cgroup::Hierarchies::under(&Roots::default().cgroup).unified {
            Some(root) => (root, None),
            None => private_mount()
                .context("no cgroup2 file system is mounted under /sys/fs/cgroup; mount one")?,
        };
        let memberships = fs::read_to_string("/proc/self/cgroup")?;
        let parent = root.join(parse::membership(&memberships, "").unwrap_or_default());
        let directory = parent.join(format!("{PREFIX}{}", std::process::id()));
        remove_abandoned(&parent);
        fs::create_dir_all(&directory).with_context(|| {
            format!("cannot create the cgroup {}; run with sudo", directory.display())
        })?;
        Ok(Self { directory, _mount: mount })
    }

    pub fn id(&self) -> Result<u64> {
        Ok(self.directory.metadata()?.ino())
    }

    pub fn enter_before_exec(&self, command: &mut Command) -> Result<()> {
        let mut members =
            fs::File::options().write(true).open(self.directory.join("cgroup.procs"))?;
        // SAFETY: between fork and exec this makes one system call and allocates nothing.
        unsafe { command.pre_exec(move || members.write_all(b"0")) };
        Ok(())
    }

    pub fn is_occupied(&self) -> bool {
        fs::read_to_string(self.directory.join("cgroup.events"))
            .is_ok_and(|events| events.contains("populated 1"))
    }

    pub fn signal_all(&self, signal: Signal) {
        for pid in cgroup::processes(&self.directory)
            .into_iter()
            .filter_map(|pid| Pid::from_raw(pid as i32))
        {
            // It may have exited since.
            let _ = kill_process(pid, signal);
        }
    }
}

impl Drop for ExecCgroup {
    fn drop(&mut self) {
        remove_abandoned(&self.directory);
        if let Err(error) = fs::remove_dir(&self.directory) {
            log::warn!("cannot remove {}: {error}", self.directory.display());
        }
    }
}
