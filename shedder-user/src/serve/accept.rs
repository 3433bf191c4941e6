//! Serving connections within a fixed budget of descriptors and time.

use std::{
    collections::VecDeque,
    io,
    task::{Context, Poll},
    time::Duration,
};

use tokio::task::JoinHandle;

const MAX_CONNECTIONS: usize = 32;

/// Serves each connection for at most `patience`. Past the cap the oldest is closed, so that stalled
/// clients cannot lock out a working one.
pub async fn bounded<Stream, Served: Future<Output = ()> + Send + 'static>(
    mut accept: impl FnMut(&mut Context) -> Poll<io::Result<Stream>>,
    patience: Duration,
    serve: impl Fn(Stream) -> Served,
) {
    let mut open: VecDeque<JoinHandle<_>> = VecDeque::new();
    loop {
        let Ok(stream) = std::future::poll_fn(&mut accept).await else {
            // Out of descriptors or memory: trying again at once would spin.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        open.retain(|task| !task.is_finished());
        if open.len() >= MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        open.push_back(tokio::spawn(tokio::time::timeout(patience, serve(stream))));
        // Lets it be served, and the aborted one close, before the next is accepted.
        tokio::task::yield_now().await;
    }
}
