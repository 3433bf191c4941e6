//! The HTTP endpoint that Prometheus scrapes.

use std::convert::Infallible;

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode, header, server::conn::http1, service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use super::metrics::{render, to_classic};
use crate::status::Status;

/// Answers one scrape.
pub async fn serve<F: Future<Output = Option<Status>>>(stream: TcpStream, status: impl Fn() -> F) {
    let respond = |request: Request<hyper::body::Incoming>| {
        let wanted = request.uri().path() == "/metrics"
            && matches!(*request.method(), Method::GET | Method::HEAD);
        let accepts = request.headers().get(header::ACCEPT).and_then(|accept| accept.to_str().ok());
        let is_open_metrics =
            accepts.is_some_and(|accept| accept.contains("application/openmetrics-text"));
        let status = wanted.then(&status);
        async move {
            const PLAIN: &str = "text/plain; version=0.0.4; charset=utf-8";
            const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
            let (code, kind, body) = match status {
                None => (StatusCode::NOT_FOUND, PLAIN, "The metrics are at /metrics.\n".into()),
                Some(status) => match status.await.and_then(|status| render(status).ok()) {
                    Some(text) if is_open_metrics => (StatusCode::OK, OPEN_METRICS, text),
                    Some(text) => (StatusCode::OK, PLAIN, to_classic(&text)),
                    None => {
                        (StatusCode::SERVICE_UNAVAILABLE, PLAIN, "The daemon is stopping.\n".into())
                    }
                },
            };
            let mut response = Response::new(Full::new(Bytes::from(body)));
            *response.status_mut() = code;
            response
                .headers_mut()
                .insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
            Ok::<_, Infallible>(response)
        }
    };
    let mut http = http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(16 << 10);
    // A client that hangs up or talks nonsense is no concern of the daemon's.
    let _ = http.serve_connection(TokioIo::new(stream), service_fn(respond)).await;
}
