//! Reading listeners on every tick without walking the kernel's whole table of them each time.

use std::{io, ops::RangeInclusive, time::Duration};

use super::{Diag, Socket};

/// How long a listener that opens beside known ones can go unnoticed.
const RELIST_AFTER: Duration = Duration::from_secs(1);
/// Past this many at one time, a listing is the cheaper.
const MAX_REVISITED: usize = 16;

/// The listeners of one network namespace.
#[derive(Default)]
pub struct Listeners {
    listed: Vec<Socket>,
    listed_at: Option<Duration>,
    /// When some were last revisited, and how many.
    revisited: (Duration, usize),
}

impl Listeners {
    /// The present state of the wanted ones. Calls with the same `now` share one listing.
    pub fn read(
        &mut self,
        now: Duration,
        diag: &mut Diag,
        ports: &RangeInclusive<u16>,
        is_wanted: impl Fn(&Socket) -> bool + Copy,
    ) -> io::Result<Vec<Socket>> {
        if self.listed_at != Some(now) {
            if let Some(listeners) = self.revisit(now, diag, is_wanted)? {
                return Ok(listeners);
            }
            (self.listed, self.listed_at) = (diag.listeners(ports)?, Some(now));
        }
        Ok(self.listed.iter().copied().filter(is_wanted).collect())
    }

    fn revisit(
        &mut self,
        now: Duration,
        diag: &mut Diag,
        is_wanted: impl Fn(&Socket) -> bool,
    ) -> io::Result<Option<Vec<Socket>>> {
        let ids: Vec<_> = self.listed.iter().filter(|it| is_wanted(it)).map(|it| it.id).collect();
        let earlier = if self.revisited.0 == now { self.revisited.1 } else { 0 };
        self.revisited = (now, earlier + ids.len());
        if self.is_stale(now) || ids.is_empty() || self.revisited.1 > MAX_REVISITED {
            return Ok(None);
        }
        diag.revisit(&ids)
    }

    pub fn is_stale(&self, now: Duration) -> bool {
        self.listed_at.is_none_or(|at| now >= at + RELIST_AFTER)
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
        let ports = address.port()..=address.port();
        let mut read = |now: Duration| {
            let found = listeners.read(now, &mut diag, &ports, |_| true).unwrap();
            let queued: u32 = found.iter().map(|listener| listener.queued).sum();
            (found.len(), queued, listeners.listed_at == Some(now))
        };
        let step = RELIST_AFTER / 4;
        assert_eq!(read(Duration::ZERO), (1, 0, true));
        let _waiting = TcpStream::connect(address).unwrap();
        assert_eq!(read(step), (1, 1, false));

        let second = listen(address);
        assert_eq!(read(step * 4), (2, 1, true));
        assert_eq!(read(step * 5), (2, 1, true));

        drop(second);
        assert_eq!(read(step * 6), (1, 1, true));
        assert_eq!(read(step * 7), (1, 1, false));
        drop(first);
        assert_eq!(read(step * 8), (0, 0, true));
    }
}
