//! A workload's clients, on one thread.

use std::{
    cell::RefCell,
    io,
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::Result;
use shedder_common::{Tier, socket::stamp};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpSocket, TcpStream},
    task::{JoinSet, LocalSet, spawn_local},
    time::{sleep, sleep_until, timeout},
};

use crate::{
    host::address,
    workload::{
        Crowd, Fate, Kind, PORT, Request, Seconds, Workload,
        http::{ANSWER, CHUNK, HEAD, LAST_CHUNK, PING, PONG, REJECTION, UPGRADE, UPGRADED, get},
    },
};

type Connection = BufReader<TcpStream>;

struct Clients {
    workload: Workload,
    start: Instant,
    pools: [RefCell<Vec<Connection>>; 4],
    fates: RefCell<Vec<Fate>>,
}

/// It ends with the last ordinary request, and cuts off whatever else is open then.
pub fn run(workload: &Workload, requests: Vec<Request>, start: Instant) -> Result<Vec<Fate>> {
    let (pools, fates) = Default::default();
    let clients = Rc::new(Clients { workload: workload.clone(), start, pools, fates });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, async {
        let (mut ordinary, mut others) = (JoinSet::new(), JoinSet::new());
        for request in requests {
            clients.wait_until(request.at).await;
            let tasks = if request.kind == Kind::Ordinary { &mut ordinary } else { &mut others };
            tasks.spawn_local(clients.clone().keep_asking(request));
        }
        clients.wait_until(workload.end).await;
        ordinary.join_all().await.into_iter().collect::<Result<()>>()?;
        std::iter::from_fn(|| others.try_join_next()).try_for_each(|ended| ended?)?;
        Ok(clients.fates.take())
    })
}

impl Clients {
    fn now(&self) -> Seconds {
        self.start.elapsed().as_secs_f64()
    }

    async fn wait_until(&self, time: Seconds) {
        let due = self.start + Duration::from_secs_f64(time);
        if due > Instant::now() {
            sleep_until(due.into()).await;
        }
    }

    /// An error is the client's own, such as too few descriptors.
    async fn keep_asking(self: Rc<Self>, mut request: Request) -> Result<()> {
        for earlier in 1.. {
            let latency = self.persist(request).await?;
            self.fates.borrow_mut().push(Fate::of(request, latency));
            let Kind::Crowd(member) = request.kind else { break };
            if latency.is_none() {
                sleep(Duration::from_secs_f64(Crowd::PAUSE_AFTER_FAILURE)).await;
            }
            request = self.workload.of_crowd(member, earlier, self.now());
            if request.at >= self.workload.end {
                break;
            }
        }
        Ok(())
    }

    async fn persist(self: &Rc<Self>, request: Request) -> Result<Option<Seconds>> {
        let retries = if request.kind == Kind::Ordinary { self.workload.retries } else { 0 };
        for _ in 0..=retries {
            let deadline = Duration::from_secs_f64(request.deadline);
            if timeout(deadline, self.attempt(request)).await.unwrap_or(Ok(false))? {
                return Ok(Some(self.now() - request.at));
            }
            if self.now() >= self.workload.end {
                break;
            }
        }
        Ok(None)
    }

    async fn attempt(self: &Rc<Self>, request: Request) -> Result<bool> {
        let may_reuse = request.is_kept_alive && request.kind != Kind::Spare;
        loop {
            let idle = self.pools[request.tier].borrow_mut().pop_if(|_| may_reuse);
            let is_reusing = idle.is_some();
            let Some(connection) = (if is_reusing { idle } else { connect(request.tier).await? })
            else {
                return Ok(false);
            };
            match self.ask(connection, request).await {
                // The server may have closed it meanwhile, and real pools then take another.
                Err(_) if is_reusing => {}
                outcome => return Ok(outcome.unwrap_or(false)),
            }
        }
    }

    /// Returns once the body begins, with whether it is an answer. The rest is read meanwhile.
    async fn ask(
        self: &Rc<Self>,
        mut connection: Connection,
        request: Request,
    ) -> io::Result<bool> {
        let mut head = Vec::new();
        if request.kind != Kind::Spare {
            let Request { work, wait, streams_for, .. } = request;
            let headers = if request.kind == Kind::WebSocket { UPGRADE } else { "" };
            connection
                .write_all(get(&format!("/{work}/{wait}/{streams_for}/"), headers).as_bytes())
                .await?;
            while !head.ends_with(b"\r\n\r\n") {
                if connection.read_until(b'\n', &mut head).await? == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            let body =
                if head == HEAD { CHUNK } else { ANSWER.strip_prefix(&head[..]).unwrap_or(&[]) };
            read(&mut connection, body.len()).await?;
        }
        let (clients, is_answer) = (self.clone(), head != REJECTION);
        spawn_local(async move {
            if read_rest(&mut connection, &head).await.is_ok() && request.is_kept_alive {
                clients.pools[request.tier].borrow_mut().push(connection);
            }
        });
        Ok(is_answer)
    }
}

/// `None` if it was refused.
async fn connect(tier: usize) -> Result<Option<Connection>> {
    let socket = TcpSocket::new_v4()?;
    stamp(&socket, Tier::ALL[tier])?;
    socket.set_nodelay(true)?;
    match socket.connect((address(false, 1), PORT).into()).await {
        Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => Err(error.into()),
        stream => Ok(stream.ok().map(|stream| BufReader::with_capacity(256, stream))),
    }
}

async fn read(connection: &mut Connection, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    connection.read_exact(&mut bytes).await.map(|_| bytes)
}

async fn read_rest(connection: &mut Connection, head: &[u8]) -> io::Result<()> {
    while head == UPGRADED && read(connection, PING.len()).await? == PING {
        connection.write_all(PONG).await?;
    }
    while head == HEAD && read(connection, LAST_CHUNK.len()).await? != LAST_CHUNK {
        read(connection, CHUNK.len() - LAST_CHUNK.len()).await?;
    }
    Ok(())
}
