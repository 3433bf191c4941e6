//! One proxy's connection.

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    io,
    net::IpAddr,
    pin::Pin,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use hyper::{Request, StatusCode, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf},
    time::{Instant, timeout},
};

use super::answer::Desk;

/// Twice what nginx lets through by default.
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 200;
/// Longer than the shipped snippets keep an idle connection.
const IDLE_PATIENCE: Duration = Duration::from_secs(75);
/// The most of an oversized question that is read and thrown away, so that its sender gets to the answer.
const DRAINED: (u64, Duration) = (2 << 20, Duration::from_millis(200));

/// Follows reloads.
pub type CurrentDesk = Rc<RefCell<Arc<Desk>>>;

/// When a connection is closed unless it has asked again.
pub type Expiry = Rc<Cell<Instant>>;

/// Lets hyper write only answers. What it would say of a parse error is not the last word here.
struct AnswersOnly<'a, S> {
    stream: &'a mut S,
    is_asked: &'a Cell<bool>,
}

impl<S: AsyncRead + Unpin> AsyncRead for AnswersOnly<'_, S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for AnswersOnly<'_, S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if !self.is_asked.get() {
            return Poll::Ready(Ok(bytes.len()));
        }
        let written = ready!(Pin::new(&mut self.stream).poll_write(context, bytes))?;
        self.is_asked.set(written < bytes.len());
        Poll::Ready(Ok(written))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

pub async fn serve(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: Option<IpAddr>,
    desk: CurrentDesk,
    expiry: Expiry,
) -> io::Result<()> {
    let is_asked = Cell::new(false);
    let respond = |question: Request<Incoming>| {
        is_asked.set(true);
        expiry.set(Instant::now() + IDLE_PATIENCE);
        std::future::ready(Ok::<_, Infallible>(
            desk.borrow().answer(&question.into_parts().0, peer),
        ))
    };
    let mut http = http1::Builder::new();
    http.half_close(true).auto_date_header(false).title_case_headers(true);
    http.max_buf_size(MAX_HEAD_BYTES).max_headers(MAX_HEADERS);
    let answers = TokioIo::new(AnswersOnly { stream: &mut stream, is_asked: &is_asked });
    let fault = match http.serve_connection(answers, service_fn(respond)).await {
        Err(error) if error.is_parse_too_large() => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
        Err(error) if error.is_parse() => StatusCode::BAD_REQUEST,
        _ => return Ok(()),
    };
    let response = desk.borrow().answer_unreadable(fault);
    stream.write_all(response.as_bytes()).await?;
    stream.shutdown().await?;
    let (most, patience) = DRAINED;
    timeout(patience, tokio::io::copy(&mut stream.take(most), &mut tokio::io::sink()))
        .await?
        .map(drop)
}
