//! Fetching an application's metrics page, within a limit on its size and on the time it takes.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, LengthLimitError, Limited};
use hyper::{Request, Response, StatusCode, body::Incoming, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::{config::Page, engine::Known};

pub const PATIENCE: Duration = Duration::from_secs(2);
const MAX_MEBIBYTES: usize = 4;
const FORMATS: &str = "text/plain;version=0.0.4, application/openmetrics-text;q=0.5";

pub struct Fetched {
    pub text: Known<String>,
    /// Of the page, as far as it was read.
    pub bytes: usize,
}

/// Uses a connection of its own, since one that stayed open might hold a worker of the application.
pub async fn fetch(page: &Page) -> Fetched {
    let mut bytes = 0;
    let text = tokio::time::timeout(PATIENCE, get(page, &mut bytes)).await.unwrap_or_else(|_| {
        Err(format!("it took over {PATIENCE:?}; serve it apart from the requests that queue"))
    });
    Fetched { text: text.map_err(|why| format!("cannot read {page}: {why}").into()), bytes }
}

async fn get(page: &Page, bytes: &mut usize) -> Result<String, String> {
    let stream = TcpStream::connect(&page.addresses[..])
        .await
        .map_err(|error| format!("{error}; start the application, or correct `scrape`"))?;
    let request = Request::get(&page.path)
        .header(header::HOST, &page.authority)
        .header(header::ACCEPT, FORMATS)
        .header(header::ACCEPT_ENCODING, "identity")
        .header(header::CONNECTION, "close")
        .header(header::USER_AGENT, concat!("shedder/", env!("CARGO_PKG_VERSION")))
        .body(Empty::<Bytes>::new())
        .map_err(|error| format!("{error}; correct `scrape`"))?;
    let not_http = |error| format!("{error}; check that it speaks plain HTTP/1");
    let (mut sender, connection) =
        http1::handshake(TokioIo::new(stream)).await.map_err(not_http)?;
    let exchange =
        async { read(sender.send_request(request).await.map_err(not_http)?, bytes).await };
    // The connection only has to be driven: its errors show in the exchange.
    let drive = async {
        let _ = connection.await;
        std::future::pending().await
    };
    tokio::select! {
        text = exchange => text,
        never = drive => never,
    }
}

async fn read(response: Response<Incoming>, bytes: &mut usize) -> Result<String, String> {
    match response.status() {
        StatusCode::OK => {}
        code if code.is_redirection() => {
            return Err(format!("it answers {code}; give the URL that this leads to"));
        }
        code => return Err(format!("it answers {code}; check the URL in `scrape`")),
    }
    let (mut body, mut text) =
        (Limited::new(response.into_body(), MAX_MEBIBYTES << 20), Vec::new());
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| match error.is::<LengthLimitError>() {
            true => format!("it is over {MAX_MEBIBYTES} MiB; serve the metric on a smaller page"),
            false => format!("it was cut short: {error}"),
        })?;
        text.extend(frame.data_ref().map_or(&[][..], |data| data));
        *bytes = text.len();
    }
    Ok(String::from_utf8_lossy(&text).into_owned())
}
