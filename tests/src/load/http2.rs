//! Requests on the streams of an HTTP/2 connection.

use anyhow::Result;
use bytes::Bytes;
use h2::client::{SendRequest, handshake};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::spawn_local,
};

use super::records::Reply;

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

    pub(super) async fn get(&self, url: &str, plan: &str) -> Result<Reply> {
        let request = http::Request::get(url).header("x-plan", plan).body(())?;
        let (response, _) = self.0.clone().ready().await?.send_request(request, true)?;
        let (head, mut body) = response.await?.into_parts();
        while let Some(data) = body.data().await {
            body.flow_control().release_capacity(data?.len())?;
        }
        let has = |name| head.headers.contains_key(name);
        Ok(match head.status.as_u16() {
            200 => Reply::Good,
            503 if has("retry-after") && has("x-reason") => Reply::Shed,
            _ => Reply::Other,
        })
    }
}
