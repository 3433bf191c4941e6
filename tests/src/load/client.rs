//! Making a load's requests on time, on one thread.

use std::{
    cell::{Cell, RefCell},
    io,
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use rustix::{
    io::fcntl_dupfd_cloexec,
    process::{Resource, getrlimit, setrlimit},
};
use shedder_common::{Tier, socket::stamp};
use socket2::{Domain, Socket, Type};
use tokio::{
    net::TcpSocket,
    sync::Semaphore,
    task::{JoinSet, LocalSet, spawn_local},
    time::{sleep, sleep_until, timeout_at},
};

use super::{
    protocol::Connection,
    records::{Record, Records},
    spec::{Connections, Load, Protocol},
};
use crate::{
    host::{Host, Side, in_crowd},
    millis,
};

/// Keeps a caller that is refused at once from spinning.
const PAUSE_AFTER_FAILURE: Duration = millis(10);
/// More descriptors than any load holds at once.
const MOST_DESCRIPTORS: u64 = 1 << 15;

pub fn raise_descriptor_limit() -> Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit)?;
    // Each time a threaded process's table grows, it waits for an RCU grace period. Grow it now,
    // and not at the start of a spike.
    let last = limit.maximum.unwrap_or(u64::MAX).min(MOST_DESCRIPTORS) - 1;
    let _ = fcntl_dupfd_cloexec(io::stderr(), last as i32);
    Ok(())
}

impl Load {
    /// Runs on the client CPU of `host`, and stops by itself.
    pub fn run(&self, host: &Host) -> Result<Records> {
        Ok(self.run_beside(None, host, None)?.0)
    }

    /// Likewise from `start` if there is one, together with a background load that is cut off when
    /// this one is over. The second records are of the background's requests that had ended by then.
    pub fn run_beside(
        &self,
        background: Option<&Self>,
        host: &Host,
        start: Option<Instant>,
    ) -> Result<(Records, Records)> {
        raise_descriptor_limit()?;
        host.enter(|| Side::Client.pin_thread().and_then(|()| run(self, background, start)))
    }
}

fn run(
    load: &Load,
    background: Option<&Load>,
    start: Option<Instant>,
) -> Result<(Records, Records)> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let schedule = load.schedule();
    let background = background.map(|load| (load, load.schedule()));
    let start = start.unwrap_or_else(Instant::now);
    LocalSet::new().block_on(&runtime, async {
        let background = background.map(|(load, schedule)| {
            let client = Client::new(load, start);
            (client.clone(), spawn_local(client.drive(schedule)))
        });
        let main = Client::new(load, start);
        main.clone().drive(schedule).await?;
        let Some((client, task)) = background else {
            return Ok((main.records(), Records(Vec::new())));
        };
        if task.is_finished() {
            task.await??;
        }
        Ok((main.records(), client.records()))
    })
}

/// One tier's connections.
struct Pool {
    idle: RefCell<Vec<Connection>>,
    room: Semaphore,
}

struct Client {
    load: Load,
    start: Instant,
    pools: [Pool; 4],
    sockets_made: Cell<u16>,
    ended: RefCell<Vec<Record>>,
}

impl Client {
    fn new(load: &Load, start: Instant) -> Rc<Self> {
        let size = match load.connections {
            Connections::KeptAliveUpTo(size) => size,
            _ => Semaphore::MAX_PERMITS,
        };
        let pools =
            Tier::ALL.map(|_| Pool { idle: RefCell::default(), room: Semaphore::new(size) });
        Rc::new(Self {
            load: load.clone(),
            start,
            pools,
            sockets_made: Cell::new(0),
            ended: RefCell::default(),
        })
    }

    fn records(&self) -> Records {
        let mut records = self.ended.take();
        records.sort_by_key(|record| record.at);
        Records(records)
    }

    async fn drive(self: Rc<Self>, schedule: Vec<Record>) -> Result<()> {
        let mut tasks = JoinSet::new();
        sleep_until(self.start.into()).await;
        for caller in 0..self.load.callers {
            tasks.spawn_local(self.clone().keep_calling(caller));
        }
        for record in schedule {
            if record.at > self.start.elapsed() {
                sleep_until((self.start + record.at).into()).await;
            }
            tasks.spawn_local(self.clone().persist(record));
            while let Some(ended) = tasks.try_join_next() {
                ended??;
            }
        }
        while let Some(ended) = tasks.join_next().await {
            ended??;
        }
        Ok(())
    }

    async fn keep_calling(self: Rc<Self>, caller: usize) -> Result<()> {
        let mut random = fastrand::Rng::with_seed(self.load.seed + caller as u64);
        let tier = Tier::ALL[caller % Tier::ALL.len()];
        while self.start.elapsed() < self.load.lasting() {
            if !self.attempt(self.load.request(self.start.elapsed(), tier, &mut random)).await? {
                sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
        Ok(())
    }

    async fn persist(self: Rc<Self>, mut record: Record) -> Result<()> {
        while !self.attempt(record).await?
            && record.earlier_tries < self.load.retries
            && self.start.elapsed() < self.load.lasting()
        {
            record.at = self.start.elapsed();
            record.earlier_tries += 1;
        }
        Ok(())
    }

    /// Returns whether it was served. An error is the client's own, such as too few descriptors.
    async fn attempt(&self, mut record: Record) -> Result<bool> {
        let due = self.start + record.at;
        record.began_after = due.elapsed();
        let outcome = timeout_at((due + self.load.deadline).into(), self.ask(&mut record)).await;
        let (is_answered, waited) = (outcome.unwrap_or(Ok(false))?, due.elapsed());
        record.latency = (is_answered && waited <= self.load.deadline).then_some(waited);
        self.ended.borrow_mut().push(record);
        Ok(record.latency.is_some())
    }

    async fn ask(&self, record: &mut Record) -> Result<bool> {
        let (pool, due) = (&self.pools[record.tier as usize], self.start + record.at);
        let _place = pool.room.acquire().await?;
        loop {
            let idle = pool.idle.borrow_mut().pop();
            let was_idle = idle.is_some();
            let opened = match idle {
                Some(connection) => {
                    record.connected_after = Some(due.elapsed());
                    Ok(connection)
                }
                None => match self.socket(record.tier)?.connect(self.load.target).await {
                    Ok(stream) => {
                        record.connected_after = Some(due.elapsed());
                        Connection::open(stream, self.load.protocol).await
                    }
                    Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {
                        return Err(error).context("the client has no port left");
                    }
                    Err(error) => Err(error),
                },
            };
            let Ok(mut connection) = opened else { return Ok(false) };
            let is_kept = self.load.connections != Connections::OnePerRequest;
            if let Some(shared) = connection.share().filter(|_| is_kept) {
                pool.idle.replace(vec![shared]);
                let outcome = connection.ask(&self.load, record).await;
                return Ok(outcome
                    .inspect_err(|_| pool.idle.borrow_mut().clear())
                    .unwrap_or(false));
            }
            match connection.ask(&self.load, record).await {
                Ok(true) if is_kept => {
                    pool.idle.borrow_mut().push(connection);
                    return Ok(true);
                }
                // The server may have closed it meanwhile, and real pools then take another.
                Err(_) if was_idle => {}
                outcome => return Ok(outcome.unwrap_or(false)),
            }
        }
    }

    fn socket(&self, tier: Tier) -> Result<TcpSocket> {
        let Load { target, from, crowd, protocol, .. } = self.load;
        let number = self.sockets_made.replace(self.sockets_made.get().wrapping_add(1));
        let from = crowd.map(|size| in_crowd(number % size)).or(from);
        let transport = (protocol == Protocol::Mptcp).then_some(socket2::Protocol::MPTCP);
        let socket =
            Socket::new(Domain::for_address(target), Type::STREAM.nonblocking(), transport)
                .context("the client cannot make a socket")?;
        stamp(&socket, tier)?;
        from.map(|from| socket.bind(&std::net::SocketAddr::new(from, 0).into())).transpose()?;
        Ok(TcpSocket::from_std_stream(socket.into()))
    }
}
