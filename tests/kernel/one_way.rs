//! Servers that never reply, as for Graphite or syslog, and collapsed ones that look like them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use lab::{
    daemon::Daemon,
    host::Pair,
    load::{IDENTITY, Load, mix},
    millis, secs,
    server::{Server, Style},
    wait_until,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time,
};
use tokio_rustls::{
    TlsAcceptor, TlsConnector,
    rustls::{
        ClientConfig, RootCertStore, ServerConfig, crypto::ring, pki_types::PrivatePkcs8KeyDer,
    },
};

use crate::rig::{PORT, Rig, at, web};

crate::tests![
    every_line_arrives_from_brief_connections,
    every_line_arrives_from_lasting_connections,
    every_line_arrives_under_tls,
    every_line_arrives_where_a_few_are_acknowledged,
    a_daemon_that_starts_on_a_collapsed_http_server_sheds,
];

const LINE: &[u8] = b"servers.web-1.cpu.load.one-minute 0.42 1700000000\n";
const ASKING_LINE: &[u8] = b"servers.web-1.cpu.load.one-minute 0.42 1700000000 ack\n";
/// On a busy machine, the other signals may rightly find that the server is short of CPU.
const ONLY_TIMING: &str = "signals = { queue = false, cpu = false }";

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send> Stream for S {}

#[derive(Clone, Copy)]
struct Writers {
    /// Connections a second, until that rises tenfold.
    rate: u32,
    /// On each connection, with a pause after each.
    lines: usize,
    pause: Duration,
    is_tls: bool,
    /// One connection in so many waits for an acknowledgement.
    asking: Option<usize>,
}

const BRIEF: Writers =
    Writers { rate: 50, lines: 1, pause: millis(100), is_tls: false, asking: None };

fn tls() -> Result<(TlsAcceptor, TlsConnector)> {
    let (certificate, mut roots) = (IDENTITY.cert.der(), RootCertStore::empty());
    roots.add(certificate.clone())?;
    let key = PrivatePkcs8KeyDer::from(IDENTITY.signing_key.serialize_der());
    #[allow(deprecated, reason = "a test needs no post-quantum key exchange")]
    let provider = Arc::new(ring::default_provider());
    let server = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate.clone()], key.into())?;
    let client = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok((Arc::new(server).into(), Arc::new(client).into()))
}

async fn collect(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    count: Arc<AtomicUsize>,
) -> Result<()> {
    let stream: Box<dyn Stream> = match tls {
        Some(tls) => Box::new(tls.accept(stream).await?),
        None => Box::new(stream),
    };
    let mut lines = BufReader::new(stream).lines();
    while let Some(line) = lines.next_line().await? {
        count.fetch_add(1, Relaxed);
        if line.ends_with("ack") {
            lines.get_mut().write_all(b"ok\n").await?;
        }
    }
    Ok(())
}

impl Writers {
    async fn write(self, number: usize, tls: Option<TlsConnector>) -> Result<()> {
        let stream = time::timeout(secs(10), TcpStream::connect(at(false, PORT))).await??;
        stream.set_nodelay(true)?;
        let mut stream: Box<dyn Stream> = match tls {
            Some(tls) => Box::new(tls.connect("lab".try_into()?, stream).await?),
            None => Box::new(stream),
        };
        for _ in 0..self.lines {
            if self.asking.is_some_and(|every| number.is_multiple_of(every)) {
                stream.write_all(ASKING_LINE).await?;
                stream.read_exact(&mut [0; 3]).await?;
            } else {
                stream.write_all(LINE).await?;
            }
            time::sleep(self.pause).await;
        }
        Ok(stream.shutdown().await?)
    }

    /// Returns how many lines were meant to be sent.
    async fn write_all(self, tls: Option<TlsConnector>) -> usize {
        let mut tasks = JoinSet::new();
        for (rate, seconds) in [(self.rate, 4), (10 * self.rate, 2)] {
            let mut pace = time::interval(secs(1) / rate);
            for _ in 0..rate * seconds {
                pace.tick().await;
                tasks.spawn(self.write(tasks.len(), tls.clone()));
            }
        }
        tasks.join_all().await.len() * self.lines
    }

    fn all_arrive(self) -> Result<()> {
        lab::load::raise_descriptor_limit()?;
        let rig = Rig::new(&web(&format!("action = 'reset'\n{ONLY_TIMING}")), &[])?;
        let (listener, received) = (rig.listen(PORT)?, Arc::new(AtomicUsize::new(0)));
        listener.set_nonblocking(true)?;
        let (acceptor, connector) = self.is_tls.then(tls).transpose()?.unzip();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let count = received.clone();
        runtime.spawn(async move {
            let listener = TcpListener::from_std(listener).expect("it is not blocking");
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(collect(stream, acceptor.clone(), count.clone()));
            }
        });
        let sent = rig.pair.client.enter(|| runtime.block_on(self.write_all(connector)));
        let _ = wait_until("the last lines are read", secs(2), || {
            runtime.block_on(async { time::sleep(millis(1)).await });
            Ok(received.load(Relaxed) == sent)
        });
        let said = rig.daemon.log() + &rig.daemon.run("status")?;
        assert_eq!(received.load(Relaxed), sent, "{said}");
        for untrue in [": shedding ", "has stalled", "HTTP/2"] {
            assert!(!said.contains(untrue), "{said}");
        }
        Ok(())
    }
}

fn every_line_arrives_from_brief_connections() -> Result<()> {
    BRIEF.all_arrive()
}

fn every_line_arrives_from_lasting_connections() -> Result<()> {
    Writers { lines: 4, pause: secs(1), ..BRIEF }.all_arrive()
}

fn every_line_arrives_under_tls() -> Result<()> {
    Writers { rate: 20, is_tls: true, lines: 2, ..BRIEF }.all_arrive()
}

fn every_line_arrives_where_a_few_are_acknowledged() -> Result<()> {
    Writers { asking: Some(50), ..BRIEF }.all_arrive()
}

fn a_daemon_that_starts_on_a_collapsed_http_server_sheds() -> Result<()> {
    let Pair { client, server } = &Pair::new()?;
    let _collapsed = Server::start(server, Style::Eager, PORT, 1.0)?;
    let load = |lasting| Load::new(at(false, PORT), &[(lasting, mix(100.0, 4.0))]).run(client);
    // Minutes of work are queued ahead of any request that the daemon sees.
    load(millis(500))?;
    let daemon = Daemon::start(server, &web(ONLY_TIMING), &[])?;
    load(secs(3))?;
    assert!(daemon.service()?.tiers[3].shed > 0, "{}", daemon.log());
    Ok(())
}
