//! Requests on the streams of an HTTP/2 connection.

use anyhow::Result;
use bytes::Bytes;
use h2::client::{SendRequest, handshake};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::spawn_local,
};

/// The connection closes when its last clone is dropped.
#[derive(Clone)]
pub(super) struct Streams(SendRequest<Bytes>);

impl Streams {
    pub(super) async fn open(
        stream: impl AsyncRead + AsyncWrite + Unpin + 'static,
    ) -> Result<Self> {
        let (requests, connection) = handshake(stream).await?;
        spawn_local(connection);
        Ok(Self(requests))
    }

    /// Returns whether the answer was good.
    pub(super) async fn get(&self, url: &str) -> Result<bool> {
        let request = http::Request::get(url).body(())?;
        let (response, _) = self.0.clone().ready().await?.send_request(request, true)?;
        let (head, mut body) = response.await?.into_parts();
        while let Some(data) = body.data().await {
            body.flow_control().release_capacity(data?.len())?;
        }
        Ok(head.status == http::StatusCode::OK)
    }
}
