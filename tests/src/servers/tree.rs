//! A server together with every process that it forks.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};

use crate::host::{Host, Process, Side};

/// The namespace's init. It stays root, because a change of user clears the parent-death signal.
/// Shared memory would outlive a killed server, so that is private too.
const INIT: &str = "mount -t tmpfs tmpfs /dev/shm && \"$@\"; exit";

/// A program on the server CPU in a PID namespace, which the kernel empties when this is dropped or
/// the thread that started it ends.
pub struct Tree {
    unshare: Process,
    words: Vec<String>,
    directory: PathBuf,
}

impl Tree {
    /// Runs in `directory`, and appends its output to the file `log` there.
    pub fn start(host: &Host, directory: &Path, words: &[&str]) -> Result<Self> {
        let log = File::options().create(true).append(true).open(directory.join("log"))?;
        let mut command = host.command("unshare");
        command.args(["--pid", "--ipc", "--mount-proc", "--kill-child", "sh", "-c", INIT, "init"]);
        command.args(words).current_dir(directory).stdout(log.try_clone()?).stderr(log);
        Ok(Self {
            unshare: Process::spawn(Side::Server.pin(&mut command))?,
            words: words.iter().map(|word| (*word).into()).collect(),
            directory: directory.into(),
        })
    }

    /// Kills it, and runs the same command again.
    pub fn restart(&mut self, host: &Host) -> Result<()> {
        self.kill();
        let words: Vec<_> = self.words.iter().map(String::as_str).collect();
        *self = Self::start(host, &self.directory, &words)?;
        Ok(())
    }

    pub fn has_ended(&mut self) -> Result<bool> {
        Ok(self.unshare.0.try_wait()?.is_some())
    }

    fn init(&self) -> Option<Pid> {
        children(Pid::from_child(&self.unshare.0)).pop()
    }

    /// The process that the command became.
    pub fn master(&self) -> Result<Pid> {
        self.init().and_then(|init| children(init).first().copied()).context("the server has ended")
    }

    pub fn workers(&self) -> Result<Vec<Pid>> {
        Ok(children(self.master()?))
    }

    /// `unshare` ends after init, and init after every other process in the namespace.
    fn kill(&mut self) {
        if matches!(self.has_ended(), Ok(false)) {
            let _ =
                kill_process(self.init().unwrap_or(Pid::from_child(&self.unshare.0)), Signal::KILL);
            let _ = self.unshare.0.wait();
        }
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        self.kill();
    }
}

fn children(parent: Pid) -> Vec<Pid> {
    let child = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        // After the name come the state and the parent.
        let its_parent = stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?;
        (Pid::from_raw(its_parent) == Some(parent)).then_some(pid)
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}
