//! What a client says on a connection.

use std::{
    io,
    sync::{Arc, LazyLock},
    time::Duration,
};

use rcgen::{CertifiedKey, KeyPair};
use shedder_common::Tier;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::sleep,
};
use tokio_rustls::{
    TlsConnector,
    rustls::{ClientConfig, RootCertStore, client::Resumption, crypto::ring},
};

use super::{
    http2::Streams,
    records::{Record, Reply},
    spec::{Connections, Load, Manner, Protocol},
};

const SERVER_NAME: &str = "lab";
/// How many pieces a slow client sends.
const PIECES: u32 = 20;
const UPLOAD_PIECE: [u8; 1000] = [b'x'; 1000];

/// The ECDSA certificate that this process's TLS servers show and its clients trust.
pub static IDENTITY: LazyLock<CertifiedKey<KeyPair>> = LazyLock::new(|| {
    rcgen::generate_simple_self_signed([SERVER_NAME.into()]).expect("the name is valid")
});

static TLS: LazyLock<TlsConnector> = LazyLock::new(|| connector(b"http/1.1"));
static TLS_FOR_HTTP2: LazyLock<TlsConnector> = LazyLock::new(|| connector(b"h2"));

fn connector(application: &[u8]) -> TlsConnector {
    let mut roots = RootCertStore::empty();
    roots.add(IDENTITY.cert.der().clone()).expect("the certificate is valid");
    #[allow(deprecated, reason = "a test client needs no post-quantum key exchange")]
    let provider = ring::default_provider();
    let mut config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .expect("ring has them")
        .with_root_certificates(roots)
        .with_no_client_auth();
    // Each connection stands for a new client.
    config.resumption = Resumption::disabled();
    config.alpn_protocols = vec![application.into()];
    Arc::new(config).into()
}

trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

pub(super) enum Connection {
    Turns(Turns),
    Streams(Streams),
}

impl Connection {
    /// Does whatever comes before the first request.
    pub(super) async fn open(stream: TcpStream, protocol: Protocol) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let name = SERVER_NAME.try_into().map_err(io::Error::other)?;
        // Handshakes are boxed, so that requests without them do not carry their large state.
        let stream: Box<dyn Stream> = match protocol {
            Protocol::Tls => Box::new(Box::pin(TLS.connect(name, stream)).await?),
            Protocol::Http2 => Box::new(Box::pin(TLS_FOR_HTTP2.connect(name, stream)).await?),
            _ => Box::new(stream),
        };
        match protocol {
            Protocol::Http2 => {
                Box::pin(Streams::open(stream)).await.map(Self::Streams).map_err(io::Error::other)
            }
            _ => Turns::open(stream, protocol).await.map(Self::Turns),
        }
    }

    /// Another handle on it, if it carries several requests at once.
    pub(super) fn share(&self) -> Option<Self> {
        match self {
            Self::Turns(_) => None,
            Self::Streams(streams) => Some(Self::Streams(streams.clone())),
        }
    }

    /// Makes one request, and returns whether the answer was good.
    pub(super) async fn ask(&mut self, load: &Load, record: &mut Record) -> io::Result<bool> {
        match self {
            Self::Turns(turns) => turns.ask(load, record).await,
            Self::Streams(streams) => {
                let url = format!("https://{SERVER_NAME}{}", target(load.manner, record));
                let plan = if record.tier == Tier::P1 { "enterprise" } else { "free" };
                record.reply =
                    Some(Box::pin(streams.get(&url, plan)).await.map_err(io::Error::other)?);
                Ok(record.reply == Some(Reply::Good))
            }
        }
    }
}

/// A request's path and query.
fn target(manner: Manner, record: &Record) -> String {
    let path = match manner {
        Manner::LongPoll => "poll".into(),
        Manner::Routed => ["checkout", "account", "catalog", "search"][record.tier.index()].into(),
        _ => record.tier.to_string(),
    };
    let query = record.cost.map_or(String::new(), |cost| format!("?us={}", cost.as_micros()));
    format!("/{path}{query}")
}

/// A connection on which client and server take turns.
pub(super) struct Turns(BufReader<Box<dyn Stream>>);

impl Turns {
    async fn open(stream: Box<dyn Stream>, protocol: Protocol) -> io::Result<Self> {
        let mut connection = Self(BufReader::with_capacity(1024, stream));
        match protocol {
            Protocol::Greeted => _ = connection.line().await?,
            Protocol::Postgres => {
                let startup = b"\0\x03\0\0user\0postgres\0database\0postgres\0\0";
                if !connection.tell_postgres(b"", startup).await? {
                    return Err(io::ErrorKind::ConnectionRefused.into());
                }
            }
            _ => {}
        }
        Ok(connection)
    }

    async fn ask(&mut self, load: &Load, record: &Record) -> io::Result<bool> {
        let is_last = load.connections == Connections::OnePerRequest;
        if load.protocol != Protocol::Postgres {
            self.send_http(load.manner, record, is_last).await?;
            return self.read_http().await;
        }
        let query = format!("select pg_sleep({})\0", record.cost.unwrap_or_default().as_secs_f64());
        let is_good = self.tell_postgres(b"Q", query.as_bytes()).await?;
        if is_good && is_last {
            self.send(b"X\0\0\0\x04").await?;
        }
        Ok(is_good)
    }

    async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes).await?;
        self.0.flush().await
    }

    async fn drip(&mut self, piece: &[u8], lasting: Duration) -> io::Result<()> {
        for _ in 0..PIECES {
            sleep(lasting / PIECES).await;
            self.send(piece).await?;
        }
        Ok(())
    }

    async fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        match self.0.read_line(&mut line).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(line),
        }
    }

    async fn skip(&mut self, len: usize) -> io::Result<()> {
        self.0.read_exact(&mut vec![0; len]).await.map(drop)
    }

    async fn send_http(
        &mut self,
        manner: Manner,
        record: &Record,
        is_last: bool,
    ) -> io::Result<()> {
        let close = if is_last { "Connection: close\r\n" } else { "" };
        let head = format!("{} HTTP/1.1\r\nHost: {SERVER_NAME}\r\n{close}", target(manner, record));
        match manner {
            Manner::Prompt | Manner::LongPoll | Manner::Routed => {
                self.send(format!("GET {head}\r\n").as_bytes()).await
            }
            Manner::Trickle(lasting) => {
                self.send(format!("GET {head}X-Slow: ").as_bytes()).await?;
                self.drip(b"x", lasting).await?;
                self.send(b"\r\n\r\n").await
            }
            Manner::Upload(lasting) => {
                let len = PIECES as usize * UPLOAD_PIECE.len();
                self.send(format!("POST {head}Content-Length: {len}\r\n\r\n").as_bytes()).await?;
                self.drip(&UPLOAD_PIECE, lasting).await
            }
        }
    }

    /// Reads a response, with its body if it gives a length.
    async fn read_http(&mut self) -> io::Result<bool> {
        let (is_good, mut len) = (self.line().await?.starts_with("HTTP/1.1 200"), 0);
        while let Some((name, value)) = self.line().await?.split_once(':') {
            if name.eq_ignore_ascii_case("content-length") {
                len = value.trim().parse().map_err(io::Error::other)?;
            }
        }
        self.skip(len).await.map(|()| is_good)
    }

    /// Sends a message, and reads until ReadyForQuery (true) or ErrorResponse (false).
    async fn tell_postgres(&mut self, tag: &[u8], body: &[u8]) -> io::Result<bool> {
        // Lengths count their own four bytes.
        self.send(&[tag, &(body.len() as u32 + 4).to_be_bytes(), body].concat()).await?;
        loop {
            let (tag, len) = (self.0.read_u8().await?, self.0.read_u32().await?);
            self.skip(len.saturating_sub(4) as usize).await?;
            if matches!(tag, b'Z' | b'E') {
                return Ok(tag == b'Z');
            }
        }
    }
}
