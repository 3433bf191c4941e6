//! Reading listeners on every tick without walking the kernel's whole table of them each time.

use std::{io, ops::RangeInclusive, time::Duration};

use super::{Diag, Socket, SocketId};

/// How long a listener that opens beside known ones can go unnoticed.
const RELIST_AFTER: Duration = Duration::from_millis(250);
/// Past this many, a listing is the cheaper.
const MAX_REVISITED: usize = 32;

/// The listeners of one network namespace.
#[derive(Default)]
pub struct Listeners {
    /// Empty while they cannot be revisited one by one.
    known: Vec<SocketId>,
    relist_at: Duration,
}

impl Listeners {
    pub fn read(
        &mut self,
        now: Duration,
        diag: &mut Diag,
        ports: &RangeInclusive<u16>,
    ) -> io::Result<Vec<Socket>> {
        let is_due = self.is_stale(now);
        if !is_due
            && !self.known.is_empty()
            && let Some(listeners) = diag.revisit(&self.known)?
        {
            return Ok(listeners);
        }
        let listeners = diag.listeners(ports)?;
        self.known.clear();
        if is_due && listeners.len() <= MAX_REVISITED {
            self.known.extend(listeners.iter().map(|listener| listener.id));
            self.relist_at = now + RELIST_AFTER;
        }
        Ok(listeners)
    }

    pub fn is_stale(&self, now: Duration) -> bool {
        now >= self.relist_at
    }
}

#[cfg(test)]
mod tests {
    use std::net::{SocketAddr, TcpStream};

    use socket2::{Domain, Socket, Type};

    use super::*;

    fn listen(address: SocketAddr) -> (Socket, SocketAddr) {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
        socket.set_reuse_port(true).unwrap();
        socket.bind(&address.into()).unwrap();
        socket.listen(8).unwrap();
        let bound = socket.local_addr().unwrap().as_socket().unwrap();
        (socket, bound)
    }

    #[test]
    fn revisits_follow_the_queue_and_give_way_to_a_listing_when_they_cannot() {
        let (first, address) = listen("127.0.0.1:0".parse().unwrap());
        let (mut listeners, mut diag) = (Listeners::default(), Diag::open().unwrap());
        let mut read = |now: Duration| {
            let found = listeners.read(now, &mut diag, &(address.port()..=address.port())).unwrap();
            let queued: u32 = found.iter().map(|listener| listener.queued).sum();
            (found.len(), queued, !listeners.known.is_empty())
        };
        assert_eq!(read(Duration::ZERO), (1, 0, true));
        let _waiting = TcpStream::connect(address).unwrap();
        assert_eq!(read(RELIST_AFTER / 2), (1, 1, true));

        let second = listen(address);
        assert_eq!(read(RELIST_AFTER), (2, 1, true));
        assert_eq!(read(RELIST_AFTER), (2, 1, false));

        drop(second);
        assert_eq!(read(RELIST_AFTER * 2), (1, 1, true));
        drop(first);
        assert_eq!(read(RELIST_AFTER * 2), (0, 0, false));
    }
}
