//! An HTTP server with a fixed cost per request, in the shapes that real servers have.

use std::{
    io::{self, Read, Write},
    net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream},
    process::Stdio,
    sync::{
        atomic::{AtomicU64, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::ValueEnum;
use shedder::clock::thread_cpu;
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    binary,
    host::{Host, Process, Side},
    peers::wait_for_listener,
};

pub const RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nok\n";
const BLOCKED_WORKERS: u32 = 8;

/// Microseconds of the server's capacity that a request takes.
static COST: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Style {
    /// One thread that accepts a connection only when it is free.
    Backlog,
    /// Eight such threads that sleep instead of computing.
    Blocked,
    /// Accepts at once, and leaves requests unread until the worker is free.
    Unread,
    /// Accepts and reads at once, and queues requests inside itself.
    Eager,
}

pub struct Server(pub Process);

impl Server {
    /// Starts a server on the server CPU that manages `capacity` requests a second.
    pub fn start(host: &Host, style: Style, port: u16, capacity: f64) -> Result<Self> {
        let mut command = host.command(binary("shedder-lab"));
        let name = style.to_possible_value().context("no name")?;
        command
            .args(["serve", name.get_name(), &port.to_string(), &capacity.to_string()])
            .stdin(Stdio::piped());
        let server = Self(Process::spawn(Side::Server.pin(&mut command))?);
        wait_for_listener(host, port)?;
        Ok(server)
    }
}

/// A listener for IPv4 and IPv6 on the calling thread's host.
pub fn listen(port: u16) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::IPV6, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())?;
    socket.listen(4096)?;
    Ok(socket.into())
}

/// Serves until standard input ends.
pub fn serve(style: Style, port: u16, capacity: f64) -> Result<()> {
    COST.store((1e6 / capacity) as u64, Ordering::Relaxed);
    crate::load::raise_descriptor_limit()?;
    let listener = listen(port)?;
    match style {
        Style::Backlog => {
            _ = thread::spawn(move || work(listener.incoming().flatten(), computer()))
        }
        Style::Blocked => {
            for _ in 0..BLOCKED_WORKERS {
                let listener = listener.try_clone()?;
                thread::spawn(move || {
                    work(listener.incoming().flatten(), || thread::sleep(cost() * BLOCKED_WORKERS))
                });
            }
        }
        Style::Unread => {
            let (accepted, waiting) = mpsc::channel();
            thread::spawn(move || {
                listener.incoming().flatten().try_for_each(|stream| accepted.send(stream))
            });
            thread::spawn(move || work(waiting.into_iter(), computer()));
        }
        Style::Eager => _ = thread::spawn(move || read_eagerly(listener)),
    }
    Ok(io::copy(&mut io::stdin(), &mut io::sink()).map(drop)?)
}

fn cost() -> Duration {
    Duration::from_micros(COST.load(Ordering::Relaxed))
}

/// Spins until the thread has used one request's cost since the last, system calls included.
fn computer() -> impl FnMut() {
    let mut finished_at = Duration::ZERO;
    move || {
        let until = finished_at + cost();
        while thread_cpu() < until {}
        finished_at = thread_cpu();
    }
}

/// Whether a whole request is in `bytes`, with any body.
pub(crate) fn is_complete(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes).to_lowercase();
    text.split_once("\r\n\r\n").is_some_and(|(head, body)| {
        let length =
            head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        body.len() >= length.unwrap_or(0)
    })
}

fn stays_open(request: &[u8]) -> bool {
    request.starts_with(b"GET /keep")
}

fn work(connections: impl Iterator<Item = TcpStream>, mut handle: impl FnMut()) {
    for mut stream in connections {
        let (mut request, mut buffer) = (Vec::new(), [0; 4096]);
        while let Ok(len @ 1..) = stream.read(&mut buffer) {
            request.extend(&buffer[..len]);
            if is_complete(&request) {
                handle();
                if stream.write_all(RESPONSE).is_err() || !stays_open(&std::mem::take(&mut request))
                {
                    break;
                }
            }
        }
    }
}

fn read_eagerly(listener: TcpListener) -> io::Result<()> {
    let (jobs, queue) = mpsc::channel::<tokio::sync::oneshot::Sender<()>>();
    thread::spawn(move || {
        let mut compute = computer();
        for done in queue {
            compute();
            let _ = done.send(());
        }
    });
    listener.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = tokio::net::TcpListener::from_std(listener)?;
        loop {
            if let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(converse(stream, jobs.clone()));
            }
        }
    })
}

async fn converse(
    mut stream: tokio::net::TcpStream,
    jobs: mpsc::Sender<tokio::sync::oneshot::Sender<()>>,
) -> Result<()> {
    let mut request = Vec::with_capacity(512);
    while stream.read_buf(&mut request).await? > 0 {
        if request.starts_with(b"GET /poll") {
            tokio::time::sleep(Duration::from_secs(5)).await;
        } else if is_complete(&request) {
            let (done, finished) = tokio::sync::oneshot::channel();
            jobs.send(done)?;
            finished.await?;
        } else {
            continue;
        }
        stream.write_all(RESPONSE).await?;
        if !stays_open(&std::mem::take(&mut request)) {
            break;
        }
    }
    Ok(())
}
