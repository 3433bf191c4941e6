//! Running the command as someone other than root.

use std::{env, io};

use anyhow::{Result, bail};
use nix::unistd::{self, Gid, Uid};
use tokio::process::Command;

use crate::config::ConfigError;

pub struct User {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
    entry: Option<unistd::User>,
}

impl User {
    /// The user named, else whoever called sudo, else `None` to stay as we are.
    pub fn choose(name: Option<&str>) -> Result<Option<Self>> {
        let invoker = env::var("SUDO_UID").ok().filter(|_| Uid::effective().is_root());
        let Some(wanted) = name.or(invoker.as_deref()) else { return Ok(None) };
        let number = wanted.parse().ok().map(Uid::from_raw);
        let entry =
            number.map_or_else(|| unistd::User::from_name(wanted), unistd::User::from_uid)?;
        Ok(Some(match (entry, number) {
            (Some(entry), _) => {
                let groups =
                    unistd::getgrouplist(&std::ffi::CString::new(&*entry.name)?, entry.gid)?;
                Self { uid: entry.uid, gid: entry.gid, groups, entry: Some(entry) }
            }
            (None, Some(uid)) => {
                let invoker_gid = env::var("SUDO_GID")
                    .ok()
                    .filter(|_| name.is_none())
                    .and_then(|gid| gid.parse().ok());
                Self {
                    uid,
                    gid: Gid::from_raw(invoker_gid.unwrap_or(uid.as_raw())),
                    groups: Vec::new(),
                    entry: None,
                }
            }
            (None, None) => {
                bail!(ConfigError(format!("there is no user {wanted:?}; give a name or a number")))
            }
        }))
    }

    pub fn become_before_exec(self, command: &mut Command) {
        let Self { uid, gid, groups, entry } = self;
        if let Some(entry) = entry {
            command.env("HOME", entry.dir).env("USER", &entry.name).env("LOGNAME", &entry.name);
        }
        let change = move || -> io::Result<()> {
            unistd::setgroups(&groups)?;
            unistd::setgid(gid)?;
            Ok(unistd::setuid(uid)?)
        };
        // SAFETY: between fork and exec this makes three system calls and allocates nothing.
        unsafe { command.pre_exec(change) };
    }
}
