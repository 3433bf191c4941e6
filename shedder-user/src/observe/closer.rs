//! Closing the server's end of connections whose clients the kernel program has cut off.

use std::{io, time::Duration};

use crate::{
    clock,
    engine::observation::Connection,
    sockets::{Diag, SocketId},
};

/// How long a close that fails is tried again.
const RETRY_WINDOW: Duration = Duration::from_secs(2);

/// A connection, and when it was cut.
type Cut = (Connection, Duration);

#[derive(Default)]
pub struct Closer {
    due: Vec<Cut>,
    failure: Option<io::Error>,
}

impl Closer {
    pub fn add(&mut self, connection: Connection, at: Duration) {
        self.due.push((connection, at));
    }

    pub fn is_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn close(&mut self, diag: io::Result<&mut Diag>) {
        let now = clock::now();
        let ids: Vec<SocketId> = self.due.iter().map(|(it, _)| (*it).into()).collect();
        let results = diag.and_then(|diag| {
            let sockets = diag.look_up(&ids)?.into_iter().zip(&self.due);
            let results = sockets.map(|(socket, (_, at))| {
                // No data has reached it since the cut, unless a new connection has taken its ports.
                let is_the_same = |silence| silence + clock::coarse_step() >= now - *at;
                let socket = socket
                    .filter(|it| it.info.is_some_and(|it| is_the_same(it.since_data_received)));
                socket.map_or(Ok(()), |socket| diag.destroy(&socket.id).map(drop))
            });
            Ok(results.collect())
        });
        self.settle(now, results);
    }

    /// Keeps those that failed, given a result for each or an error for all.
    fn settle(&mut self, now: Duration, results: io::Result<Vec<io::Result<()>>>) {
        self.failure = results
            .map(|results| {
                let mut are_left = results.iter().map(Result::is_err);
                self.due.retain(|_| are_left.next() == Some(true));
                results.into_iter().find_map(Result::err)
            })
            .unwrap_or_else(Some);
        self.due.retain(|(_, at)| now < *at + RETRY_WINDOW);
    }

    pub fn warning(&self) -> Option<String> {
        self.failure.as_ref().map(|error| {
            format!(
                "cannot close the server's end of refused requests: {error}; it needs \
                 CAP_NET_ADMIN and a kernel with CONFIG_INET_DIAG_DESTROY"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_closes_that_failed_are_tried_again_and_not_for_ever() {
        let (mut closer, address) = (Closer::default(), ([192, 0, 2, 1], 80).into());
        for interface in 0..3 {
            closer.add(Connection { local: address, peer: address, interface }, Duration::ZERO);
        }
        let busy = || io::Error::from(io::ErrorKind::ResourceBusy);
        let left = |closer: &Closer| closer.due.iter().map(|it| it.0.interface).collect::<Vec<_>>();
        closer.settle(Duration::ZERO, Err(busy()));
        assert_eq!(left(&closer), [0, 1, 2]);
        closer.settle(Duration::ZERO, Ok(vec![Ok(()), Err(busy()), Ok(())]));
        assert_eq!(left(&closer), [1]);
        closer.settle(RETRY_WINDOW, Ok(vec![Err(busy())]));
        assert!(!closer.is_due() && closer.warning().is_some());
    }
}
