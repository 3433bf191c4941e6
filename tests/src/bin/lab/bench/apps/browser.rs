//! Fetching pages, and the files that they link to, on a kept-alive connection.

use std::{collections::BTreeSet, net::SocketAddr};

use anyhow::{Context, Result, ensure};
use lab::{
    host::{Host, Side, address},
    secs,
};
use shedder_common::Tier;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpSocket, TcpStream},
    task::LocalSet,
    time::timeout,
};

use crate::bench::PORT;

pub fn site() -> SocketAddr {
    (address(false, 1), PORT).into()
}

/// Runs `work` on the client CPU of `host`. Then its tasks end, and their connections close.
pub fn browse<T: Send>(host: &Host, work: impl AsyncFnOnce() -> T + Send) -> Result<T> {
    host.enter(|| {
        Side::Client.pin_thread()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(LocalSet::new().block_on(&runtime, work()))
    })
}

pub struct Browser {
    tier: Tier,
    connection: Option<BufReader<TcpStream>>,
}

impl Browser {
    pub fn new(tier: Tier) -> Self {
        Self { tier, connection: None }
    }

    /// Returns whether it was served.
    pub fn visit_once(host: &Host, page: &str) -> Result<bool> {
        browse(host, async || {
            matches!(timeout(secs(30), Self::new(Tier::P0).visit(page)).await, Ok(Ok(())))
        })
    }

    /// A first visit: nothing is in the cache.
    pub async fn visit(&mut self, page: &str) -> Result<()> {
        for file in linked_files(&String::from_utf8_lossy(&self.get(page).await?)) {
            self.get(&file).await?;
        }
        Ok(())
    }

    /// Fails unless the status is 200.
    pub async fn get(&mut self, path: &str) -> Result<Vec<u8>> {
        let mut stream = match self.connection.take() {
            Some(stream) => stream,
            None => {
                let socket = TcpSocket::new_v4()?;
                // Its address shows its tier, and for routes a header.
                socket.bind((address(false, 2 + self.tier as u8), 0).into())?;
                BufReader::new(socket.connect(site()).await?)
            }
        };
        let request =
            format!("GET {path} HTTP/1.1\r\nHost: {}\r\nX-Plan: {}\r\n\r\n", site(), self.tier);
        stream.write_all(request.as_bytes()).await?;
        let (status, mut length, mut is_kept) = (line(&mut stream).await?, None, true);
        while let Some(header) = line(&mut stream).await?.to_lowercase().split_once(": ") {
            match header {
                ("content-length", value) => length = Some(value.parse()?),
                ("connection", "close") => is_kept = false,
                _ => {}
            }
        }
        let body = match length {
            Some(length) => bytes(&mut stream, length).await?,
            None => chunks(&mut stream).await?,
        };
        self.connection = is_kept.then_some(stream);
        ensure!(status.starts_with("HTTP/1.1 200"), "{path}: {status}");
        Ok(body)
    }
}

async fn line(stream: &mut BufReader<TcpStream>) -> Result<String> {
    let mut line = String::new();
    stream.read_line(&mut line).await?;
    Ok(line.strip_suffix("\r\n").context("the answer was cut short")?.into())
}

async fn bytes(stream: &mut BufReader<TcpStream>, length: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

async fn chunks(stream: &mut BufReader<TcpStream>) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    loop {
        let length = usize::from_str_radix(&line(stream).await?, 16)?;
        body.extend(bytes(stream, length).await?);
        line(stream).await?;
        if length == 0 {
            return Ok(body);
        }
    }
}

/// The paths of a page's scripts, images, style sheets and icons on the same site.
fn linked_files(html: &str) -> BTreeSet<String> {
    let origin = format!("http://{}", site());
    let file = |tag: &str| {
        let tag = tag.split_once('>')?.0;
        let attribute = |name| tag.split_once(name)?.1.split(['"', '\'']).nth(1);
        let url = match tag.split_once(' ')?.0 {
            "script" | "img" => attribute(" src=")?,
            "link" if attribute(" rel=")?.ends_with("icon") => attribute(" href=")?,
            "link" if attribute(" rel=")? == "stylesheet" => attribute(" href=")?,
            _ => return None,
        };
        let path = url.strip_prefix(&origin).unwrap_or(url);
        path.starts_with('/').then(|| path.into())
    };
    html.split('<').filter_map(file).collect()
}
