//! An open-loop client: Poisson arrivals in four tiers, one connection for each request.

use std::{
    collections::VecDeque,
    io::Read,
    net::{IpAddr, SocketAddr},
    ops::Range,
    time::{Duration, Instant},
};

use anyhow::Result;
use rustix::{
    buffer::spare_capacity,
    event::{Timespec, epoll},
    process::{Resource, getrlimit, setrlimit},
};
use shedder_common::Tier;
use socket2::Socket;

use crate::{
    host::{Host, Side},
    millis, wire,
};

/// Shorter than TCP's first retransmission, so each request gets one SYN.
pub const DEADLINE: Duration = millis(900);

pub fn raise_descriptor_limit() -> Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    Ok(setrlimit(Resource::Nofile, limit)?)
}

/// Requests a second by tier at `load` times `capacity`: P0 is 20% of capacity, P1 30%, and P2 and P3
/// share the rest.
pub fn mix(capacity: f64, load: f64) -> [f64; 4] {
    let rest = (load - 0.5) / 2.0;
    [0.2, 0.3, rest, rest].map(|share| share * capacity)
}

#[derive(Clone)]
pub struct Load {
    pub target: SocketAddr,
    pub from: Option<IpAddr>,
    /// Each phase's length and its rates by tier.
    pub phases: Vec<(Duration, [f64; 4])>,
    pub deadline: Duration,
    /// How often a client that has failed starts again, as long as the phases last.
    pub retries: u32,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// When the request was due, which is what its latency counts from.
    pub at: Duration,
    pub tier: Tier,
    pub earlier_tries: u32,
    pub connected_after: Option<Duration>,
    /// `None` unless it got a 200 inside the deadline.
    pub latency: Option<Duration>,
}

impl Load {
    pub fn new(target: SocketAddr, phases: &[(Duration, [f64; 4])]) -> Self {
        Self { target, from: None, phases: phases.into(), deadline: DEADLINE, retries: 0, seed: 1 }
    }

    fn schedule(&self) -> Vec<Record> {
        let (mut random, mut records, mut start) =
            (fastrand::Rng::with_seed(self.seed), Vec::new(), 0.0);
        for (lasting, rates) in &self.phases {
            let end = start + lasting.as_secs_f64();
            for (tier, rate) in Tier::ALL.into_iter().zip(rates) {
                let times = std::iter::successors(Some(start), |at| {
                    Some(at - (1.0 - random.f64()).ln() / rate)
                });
                let due = times.skip(1).take_while(|at| *at < end).map(Duration::from_secs_f64);
                records.extend(due.map(|at| Record {
                    at,
                    tier,
                    earlier_tries: 0,
                    connected_after: None,
                    latency: None,
                }));
            }
            start = end;
        }
        records.sort_by_key(|record| record.at);
        records
    }

    /// Runs on the client CPU of `host`, and stops by itself.
    pub fn run(&self, host: &Host) -> Result<Records> {
        raise_descriptor_limit()?;
        host.enter(|| Side::Client.pin_thread().and_then(|()| self.drive()))
    }

    fn drive(&self) -> Result<Records> {
        let (mut records, poller) = (self.schedule(), epoll::create(epoll::CreateFlags::CLOEXEC)?);
        // The sockets of `records[first..]`, as far as they have begun.
        let (mut open, mut first) = (VecDeque::<Option<Socket>>::new(), 0);
        let (mut events, start) = (Vec::with_capacity(256), Instant::now());
        let end: Duration = self.phases.iter().map(|phase| phase.0).sum();
        while first < records.len() {
            while let Some(record) =
                records.get(first + open.len()).filter(|record| record.at <= start.elapsed())
            {
                let socket = wire::socket(self.target, self.from, Some(record.tier))?;
                socket.set_nonblocking(true)?;
                // The outcome comes through the poller.
                let _ = socket.connect(&self.target.into());
                let interest =
                    epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET;
                epoll::add(
                    &poller,
                    &socket,
                    epoll::EventData::new_u64((first + open.len()) as u64),
                    interest,
                )?;
                open.push_back(Some(socket));
            }
            events.clear();
            epoll::wait(
                &poller,
                spare_capacity(&mut events),
                Some(&Timespec::try_from(millis(1))?),
            )?;
            for event in &events {
                let index = event.data.u64() as usize;
                let (slot, record) = (&mut open[index - first], &mut records[index]);
                let waited = start.elapsed() - record.at;
                slot.take_if(|socket| advance(socket, record, waited, self.deadline));
            }
            while open.front().is_some_and(|socket| {
                socket.is_none() || start.elapsed() > records[first].at + self.deadline
            }) {
                let (failed, at) = (records[first], start.elapsed());
                if failed.latency.is_none() && failed.earlier_tries < self.retries && at < end {
                    let again = Record {
                        at,
                        earlier_tries: failed.earlier_tries + 1,
                        connected_after: None,
                        ..failed
                    };
                    records.insert(first + open.len(), again);
                }
                open.pop_front();
                first += 1;
            }
        }
        Ok(Records(records))
    }
}

/// Takes a request one step further, and returns whether it is over.
fn advance(socket: &mut Socket, record: &mut Record, waited: Duration, deadline: Duration) -> bool {
    if record.connected_after.is_none() {
        let request =
            format!("GET /{} HTTP/1.1\r\nHost: lab\r\nConnection: close\r\n\r\n", record.tier);
        record.connected_after = socket.send(request.as_bytes()).is_ok().then_some(waited);
        return record.connected_after.is_none();
    }
    let mut response = [0; 512];
    match socket.read(&mut response) {
        Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => false,
        _ => {
            record.latency =
                (response.starts_with(b"HTTP/1.1 200") && waited <= deadline).then_some(waited);
            true
        }
    }
}

pub struct Records(pub Vec<Record>);

/// The requests of one tier in one stretch of time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Summary {
    pub offered: usize,
    pub served: usize,
    /// Over the served ones.
    pub p99: Option<Duration>,
}

impl Summary {
    pub fn share(&self) -> f64 {
        self.served as f64 / self.offered as f64
    }
}

impl Records {
    pub fn by_tier(&self, window: Range<Duration>) -> [Summary; 4] {
        Tier::ALL.map(|tier| {
            let within = || {
                self.0.iter().filter(|record| record.tier == tier && window.contains(&record.at))
            };
            let mut latencies: Vec<_> = within().filter_map(|record| record.latency).collect();
            latencies.sort();
            let p99 = latencies.get(latencies.len() * 99 / 100).copied();
            Summary { offered: within().count(), served: latencies.len(), p99 }
        })
    }

    /// Requests served a second.
    pub fn goodput(&self, window: Range<Duration>) -> f64 {
        let served: usize = self.by_tier(window.clone()).iter().map(|tier| tier.served).sum();
        served as f64 / (window.end - window.start).as_secs_f64()
    }
}
