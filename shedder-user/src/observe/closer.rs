//! Closing the server's end of connections whose clients the kernel program has cut off.

use std::{io, time::Duration};

use crate::{
    clock,
    engine::observation::Connection,
    sockets::{Diag, SocketId},
};

#[derive(Default)]
pub struct Closer {
    /// Each with when it was cut.
    due: Vec<(Connection, Duration)>,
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
        let due = std::mem::take(&mut self.due);
        self.failure = diag.and_then(|diag| close(&due, diag)).err();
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

fn close(due: &[(Connection, Duration)], diag: &mut Diag) -> io::Result<()> {
    let ids: Vec<SocketId> = due.iter().map(|(connection, _)| (*connection).into()).collect();
    let now = clock::now();
    for (socket, (_, at)) in diag.look_up(&ids)?.into_iter().zip(due) {
        // No data has reached it since the cut, unless a new connection has taken its ports.
        let is_the_same = |silence: Duration| silence + clock::coarse_step() >= now - *at;
        let socket =
            socket.filter(|it| it.info.is_some_and(|it| is_the_same(it.since_data_received)));
        socket.map(|socket| diag.destroy(&socket.id)).transpose()?;
    }
    Ok(())
}
