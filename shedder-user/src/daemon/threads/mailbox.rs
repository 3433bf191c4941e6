//! A channel whose receiver can wait for a descriptor too.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc,
        mpsc::{self, TryRecvError},
    },
    time::Duration,
};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

pub struct Mailbox<T>(mpsc::Sender<T>, Arc<OwnedFd>);
pub struct Inbox<T>(mpsc::Receiver<T>, Arc<OwnedFd>);

pub fn channel<T>() -> io::Result<(Mailbox<T>, Inbox<T>)> {
    let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
    let (sender, receiver) = mpsc::channel();
    Ok((Mailbox(sender, bell.clone()), Inbox(receiver, bell)))
}

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1.clone())
    }
}

impl<T> Mailbox<T> {
    /// It never waits. A receiver that has gone ends the daemon.
    pub fn send(&self, message: T) {
        let _ = self.0.send(message);
        let _ = rustix::io::write(&self.1, &1_u64.to_ne_bytes());
    }
}

impl<T> Inbox<T> {
    pub fn take(&self) -> Result<T, TryRecvError> {
        self.0.try_recv()
    }

    /// Waits for a new message, for `other` to be readable, or for `longest`. Returns whether it was `other`.
    pub fn wait(&self, other: Option<BorrowedFd>, longest: Duration) -> bool {
        let bell = self.1.as_fd();
        let mut both =
            [bell, other.unwrap_or(bell)].map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
        let _ = poll(&mut both, longest.try_into().ok().as_ref());
        if !both[0].revents().is_empty() {
            let _ = rustix::io::read(bell, &mut [0; 8]);
        }
        other.is_some() && !both[1].revents().is_empty()
    }
}
