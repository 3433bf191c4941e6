//! A workload's server: sockets around its [`Workers`]. Each request says what it costs.

use std::{
    cell::RefCell,
    io,
    sync::atomic::{AtomicBool, Ordering},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use socket2::SockRef;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{Notify, mpsc},
    task::{LocalSet, spawn_local},
    time::{sleep, sleep_until, timeout_at},
};

use super::{LEAD, Live};
use crate::{
    load::raise_descriptor_limit,
    server::listen,
    workload::{
        NEVER, PORT, Queue, Seconds, Workload,
        http::{
            ANSWER, CHUNK, CHUNK_GAP, HEAD, LAST_CHUNK, PING, PING_GAP, PONG, REJECTION, UPGRADE,
            UPGRADED,
        },
        workers::{Job, Progress, Scheduler, Workers},
    },
};

/// While it is set, a thread keeps the CPU busy.
static IS_COMPUTING: AtomicBool = AtomicBool::new(false);

struct Server {
    workload: &'static Workload,
    start: Instant,
    workers: RefCell<Workers<'static>>,
    /// By job, whom to tell of its progress.
    owners: RefCell<Vec<mpsc::UnboundedSender<Progress>>>,
    job_added: Notify,
    job_ended: Notify,
    computer: Thread,
}

/// A request that has been looked at, and given to the workers if it needs one.
struct Taken {
    unread: usize,
    progress: Option<mpsc::UnboundedReceiver<Progress>>,
    wait: Seconds,
    streams_for: Seconds,
    is_websocket: bool,
}

/// Listens, and from a line on standard input serves until it is killed.
pub fn serve(name: &str) -> Result<()> {
    raise_descriptor_limit()?;
    let (workload, listener) = (&*Box::leak(Box::new(Live::workload(name)?)), listen(PORT)?);
    SockRef::from(&listener).listen(workload.backlog as i32)?;
    listener.set_nonblocking(true)?;
    io::stdin().read_line(&mut String::new())?;
    let (start, workers) = (Instant::now() + LEAD, RefCell::new(Workers::new(workload)));
    let (owners, job_added, job_ended) = Default::default();
    let computer = thread::spawn(compute).thread().clone();
    let server = &*Box::leak(Box::new(Server {
        workload,
        start,
        workers,
        owners,
        job_added,
        job_ended,
        computer,
    }));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, async {
        spawn_local(server.keep_time());
        spawn_local(server.pause_when_due());
        server.accept(TcpListener::from_std(listener)?).await
    })
}

fn compute() -> Result<()> {
    // It must not hold up the thread that keeps the workers' time.
    rustix::process::nice(19)?;
    loop {
        if !IS_COMPUTING.load(Ordering::Relaxed) {
            thread::park();
        }
    }
}

impl Server {
    fn instant(&self, time: Seconds) -> Instant {
        self.start + Duration::from_secs_f64(time.min(NEVER))
    }

    /// Timers are late by a millisecond, so each change is made at the time when it was due.
    fn catch_up(&self, job: Option<Job>) {
        let (now, mut workers) = (self.start.elapsed().as_secs_f64(), self.workers.borrow_mut());
        let poll = |workers: &mut Workers, time| {
            while let Some((id, progress)) = workers.poll(time) {
                // Its client may have left.
                _ = self.owners.borrow()[id].send(progress);
                self.job_ended.notify_one();
            }
        };
        while let Some(due) = Some(workers.next_change()).filter(|due| *due <= now) {
            poll(&mut workers, due);
        }
        job.into_iter().for_each(|job| workers.add(now, job));
        poll(&mut workers, now);
        IS_COMPUTING.store(self.workload.computes && workers.is_working(), Ordering::Relaxed);
        if self.workload.computes {
            self.computer.unpark();
        }
    }

    async fn keep_time(&self) {
        loop {
            let due = self.instant(self.workers.borrow().next_change());
            _ = timeout_at(due.into(), self.job_added.notified()).await;
            self.catch_up(None);
        }
    }

    async fn pause_when_due(&self) {
        for (pause, _) in self.workload.speed.spans().filter(|(_, speed)| *speed == 0.0) {
            sleep_until(self.instant(pause.start).into()).await;
            IS_COMPUTING.store(false, Ordering::Relaxed);
            // Blocking the one thread stops everything.
            thread::sleep(self.instant(pause.end).saturating_duration_since(Instant::now()));
            self.catch_up(None);
        }
    }

    async fn accept(&'static self, listener: TcpListener) -> Result<()> {
        let is_lazy = self.workload.queue == Queue::Kernel;
        loop {
            while is_lazy && !self.workers.borrow().is_idle() {
                self.job_ended.notified().await;
            }
            let (mut stream, _) = listener.accept().await?;
            let first = if is_lazy { self.take(&mut stream).await.ok() } else { None };
            spawn_local(self.converse(stream, first));
        }
    }

    /// Any error ends the connection.
    async fn converse(&self, mut stream: TcpStream, mut taken: Option<Taken>) -> Result<()> {
        stream.set_nodelay(true)?;
        loop {
            match taken.take() {
                Some(request) => self.answer(&mut stream, request).await?,
                None => taken = Some(self.take(&mut stream).await?),
            }
        }
    }

    async fn take(&self, stream: &mut TcpStream) -> Result<Taken> {
        let mut bytes = [0; 256];
        let unread = stream.peek(&mut bytes).await?;
        let text = str::from_utf8(&bytes[..unread])?;
        let numbers: Vec<Seconds> =
            text.split('/').skip(1).map_while(|it| it.parse().ok()).collect();
        let [work, wait, streams_for] = numbers.try_into().ok().context("the client has closed")?;
        let progress = (work > 0.0).then(|| {
            let (owner, progress) = mpsc::unbounded_channel();
            let id = self.owners.borrow().len();
            self.owners.borrow_mut().push(owner);
            self.catch_up(Some(Job { id, work, tier: 0, due_by: NEVER }));
            self.job_added.notify_one();
            progress
        });
        Ok(Taken { unread, progress, wait, streams_for, is_websocket: text.contains(UPGRADE) })
    }

    async fn answer(&self, stream: &mut TcpStream, mut request: Taken) -> Result<()> {
        let Workload { queue, sends_head_first, .. } = *self.workload;
        if let Some(progress) = request.progress.as_mut().filter(|_| queue == Queue::Unread) {
            progress.recv().await;
        }
        stream.read_exact(&mut vec![0; request.unread]).await?;
        let has_head_first = sends_head_first && request.progress.is_some();
        if has_head_first {
            stream.write_all(HEAD).await?;
        }
        let is_served = tokio::select! {
            is_served = request.be_served() => is_served,
            _ = stream.read_u8(), if queue == Queue::BehindProxy => anyhow::bail!("the client has left"),
        };
        ensure!(is_served || !has_head_first, "it is too late for a 503");
        let parts: &[&[u8]] = match has_head_first {
            _ if !is_served => &[REJECTION],
            _ if request.is_websocket => return ping(stream).await,
            true => &[CHUNK],
            false if request.streams_for > 0.0 => &[HEAD, CHUNK],
            false => &[ANSWER],
        };
        for part in parts {
            stream.write_all(part).await?;
        }
        if parts.ends_with(&[CHUNK]) {
            for _ in 0..(request.streams_for / CHUNK_GAP) as u32 {
                sleep(Duration::from_secs_f64(CHUNK_GAP)).await;
                stream.write_all(CHUNK).await?;
            }
            stream.write_all(LAST_CHUNK).await?;
        }
        Ok(())
    }
}

impl Taken {
    /// False if it is rejected.
    async fn be_served(&mut self) -> bool {
        while let Some(progress) = &mut self.progress {
            match progress.recv().await {
                Some(Progress::Started) => {}
                Some(Progress::Finished) => self.progress = None,
                Some(Progress::Rejected) | None => return false,
            }
        }
        if self.wait > 0.0 {
            sleep(Duration::from_secs_f64(self.wait)).await;
        }
        true
    }
}

async fn ping(stream: &mut TcpStream) -> Result<()> {
    stream.write_all(UPGRADED).await?;
    loop {
        sleep(Duration::from_secs_f64(PING_GAP)).await;
        stream.write_all(PING).await?;
        // A pong that shedder holds must not put off the next ping.
        _ = stream.try_read(&mut [0; PONG.len()]);
    }
}
