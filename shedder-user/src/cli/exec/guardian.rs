//! What ends the command if `exec` is killed, so that it never goes on unmarked.

use std::{
    fs::File,
    io::{self, PipeWriter, Read, Write},
    path::Path,
    time::Duration,
};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, setsid, waitpid};

/// A forked process. It has copies of the links, so the marking lasts until the command has gone.
pub struct Guardian {
    pid: Pid,
    _alive: PipeWriter,
}

impl Guardian {
    /// To be called while there is one thread.
    pub fn watch_over(cgroup: &Path) -> io::Result<Self> {
        let (mut ended, alive) = io::pipe()?;
        let mut kill = File::options().write(true).open(cgroup.join("cgroup.kill"))?;
        // SAFETY: no other thread can hold a lock, and the child never returns.
        match unsafe { libc::fork() } {
            0 => {}
            ..0 => return Err(io::Error::last_os_error()),
            pid => {
                return Ok(Self {
                    pid: Pid::from_raw(pid).expect("it is positive"),
                    _alive: alive,
                });
            }
        }
        drop(alive);
        // Out of reach of the terminal, and of a signal to the job.
        let _ = setsid();
        let _ = ended.read_to_end(&mut Vec::new());
        let _ = kill.write_all(b"1");
        for _ in (0..200).take_while(|_| std::fs::remove_dir(cgroup).is_err()) {
            std::thread::sleep(Duration::from_millis(10));
        }
        // SAFETY: it ends the process without running the parent's destructors.
        unsafe { libc::_exit(0) }
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        let _ = kill_process(self.pid, Signal::KILL);
        let _ = waitpid(Some(self.pid), WaitOptions::empty());
    }
}
