//! A link with no Ethernet header between two test hosts.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use anyhow::{Result, ensure};

use crate::{host::Host, millis};

fn open(host: &Host) -> Result<File> {
    host.enter(|| {
        let mut options = File::options();
        let device =
            options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
        // SAFETY: `ifreq` is plain data, for which zeroes are valid.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as _;
        // SAFETY: the command takes a pointer to an `ifreq`.
        let status = unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request) };
        ensure!(status == 0, io::Error::last_os_error());
        Ok(device)
    })
}

/// Runs `work` while each host has a `tun0`, whose packets go to the other's.
pub fn with_tunnel(hosts: [&Host; 2], work: impl FnOnce() -> Result<()>) -> Result<()> {
    let (ends, is_over) = ([open(hosts[0])?, open(hosts[1])?], AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut packet = [0; 2000];
            while !is_over.load(Ordering::Relaxed) {
                for (mut from, mut to) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
                    while let Ok(len) = from.read(&mut packet) {
                        // A device that is down loses it, as a network would.
                        let _ = to.write(&packet[..len]);
                    }
                }
                thread::sleep(millis(1));
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
