//! Reading a service's signals.
//!
//! A [`Sensor`] runs on every tick and does a bounded amount of work. What takes longer the more
//! processes or sockets there are ([`site`], [`census`]) is done elsewhere and handed to it.

pub mod census;
pub mod cgroup;
mod cpu;
pub mod follow;
mod host;
mod latency;
mod listeners;
pub mod parse;
mod process;
pub mod queue;
pub mod site;
mod stall;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, net::SocketAddr, time::Duration};

use census::Census;
use cpu::CpuMeter;
use follow::{Follower, Stage};
pub use host::{Host, Roots};
use queue::QueueMeter;
use shedder_common::maps::Sample;
use site::Site;
use stall::StallMeter;

use crate::{
    config::{Service, Signal, SignalKind},
    control::{Backlog, Evidence, Reading, Traffic},
    sockets::SocketId,
};

/// How often files in `/proc` and cgroups are read, and the sockets of a service with no traffic.
const SLOW_PERIOD: Duration = Duration::from_millis(100);

/// A value, or why there is none.
type Known<T> = Result<T, String>;

fn not_yet<T>() -> Known<T> {
    Err(NOT_YET.into())
}

/// Why a signal is unknown in the moment before its first reading.
pub const NOT_YET: &str = "not read yet";

pub struct Sensor {
    site: Known<Site>,
    census: Census,
    follower: Follower,
    /// Connections that completed their handshake since the last tick.
    newcomers: Vec<(SocketId, Duration)>,
    queue: QueueMeter,
    cpu: CpuMeter,
    stalls: [StallMeter; 3],
    /// Each reported value and when it expires.
    reports: HashMap<String, (f64, Duration)>,
    next_slow_read: Duration,
}

impl Default for Sensor {
    fn default() -> Self {
        Self {
            site: not_yet(),
            census: Census::default(),
            follower: Follower::default(),
            newcomers: Vec::new(),
            queue: QueueMeter::default(),
            cpu: CpuMeter::default(),
            stalls: Default::default(),
            reports: HashMap::new(),
            next_slow_read: Duration::ZERO,
        }
    }
}

impl Sensor {
    pub fn site(&self) -> Option<&Site> {
        self.site.as_ref().ok()
    }

    pub fn relocate(&mut self, site: Known<Site>) {
        self.site = site;
    }

    pub fn take_census(&mut self, now: Duration, census: Census) {
        if let Some(Ok(sockets)) = &census.sockets {
            self.follower.follow_open(now, &sockets.sample, sockets.settled);
        }
        self.census.update(census);
    }

    /// Takes note of a completed handshake that the XDP program sampled.
    pub fn saw_handshake(&mut self, sample: &Sample) {
        let Ok(site) = &self.site else { return };
        let peer = SocketAddr::new(sample.tuple.source.into(), sample.tuple.source_port());
        let on_wire =
            SocketAddr::new(sample.tuple.destination.into(), sample.tuple.destination_port());
        // DNAT keeps the peer, and the census has seen what the local end becomes.
        let local = match self.census.local_end() {
            Some(translated) if site.is_elsewhere() && translated.is_ipv4() == peer.is_ipv4() => {
                translated
            }
            _ => on_wire,
        };
        let id = SocketId::of_packets(local, peer, sample.interface);
        self.newcomers.push((id, Duration::from_nanos(sample.at)));
    }

    pub fn report(&mut self, name: &str, value: f64, expires: Duration) {
        self.reports.insert(name.into(), (value, expires));
    }

    pub fn is_overflowing(&self) -> bool {
        self.queue.is_overflowing()
    }

    /// One reading for each of the service's signals.
    pub fn read(
        &mut self,
        now: Duration,
        service: &Service,
        traffic: &Traffic,
        host: &mut Host,
    ) -> Vec<Reading> {
        let is_slow_tick = now >= self.next_slow_read;
        if is_slow_tick {
            // On a grid, so that all services share one read of each host-wide file.
            let periods = (now.as_millis() / SLOW_PERIOD.as_millis() + 1) as u64;
            self.next_slow_read = Duration::from_millis(periods * SLOW_PERIOD.as_millis() as u64);
            self.read_files(now, service, host);
        }
        self.queue.note_arrivals(now, traffic);
        let is_busy =
            traffic.arrivals > 0.0 || traffic.datagram_bytes > 0 || self.queue.has_backlog();
        if is_slow_tick || is_busy {
            let site = self.site.as_ref().map_err(Clone::clone);
            let doors = site.and_then(|site| host.doors(now, service, site));
            self.queue.observe(now, doors.map(|doors| doors.into_iter().map(Into::into).collect()));
        }
        self.follow(now, service, traffic, host);
        service.signals.iter().map(|signal| self.reading(now, signal)).collect()
    }

    fn read_files(&mut self, now: Duration, service: &Service, host: &mut Host) {
        let site = self.site.as_ref().map_err(Clone::clone);
        if service.has_signal(|kind| matches!(kind, SignalKind::Cpu | SignalKind::CpuStall)) {
            self.cpu.observe(now, site.clone().and_then(|site| cpu::read(now, site, host)));
        }
        for (meter, (kind, resource)) in self.stalls.iter_mut().zip(stall::RESOURCES) {
            if service.has_signal(|wanted| *wanted == kind) {
                meter.observe(
                    now,
                    site.clone().and_then(|site| stall::read(now, resource, site, host)),
                );
            }
        }
    }

    fn follow(&mut self, now: Duration, service: &Service, traffic: &Traffic, host: &mut Host) {
        let newcomers = std::mem::take(&mut self.newcomers);
        let (Ok(site), Ok(_)) = (&self.site, self.queue.reading()) else {
            self.follower = Follower::default();
            return;
        };
        self.follower
            .time_requests(service.has_signal(|kind| matches!(kind, SignalKind::Latency { .. })));
        self.follower.follow_new(&newcomers, traffic.arrivals);
        let due = self.follower.due(now);
        match host.namespaces.diag(&site.namespace).and_then(|diag| diag.look_up(&due)) {
            Ok(sockets) => self.follower.update(now, &sockets),
            Err(_) => self.follower = Follower::default(),
        }
    }

    fn reading(&self, now: Duration, signal: &Signal) -> Reading {
        let resource = |value: Known<f64>, exhausted| {
            let (unanswered, wait) = self.follower.waiting(now, Stage::Unanswered);
            Reading { value, evidence: Evidence::Resource { exhausted, unanswered, wait } }
        };
        let with = |known: Known<(f64, Evidence)>| match known {
            Ok((value, evidence)) => Reading { value: Ok(value), evidence },
            Err(why) => Reading::level(Err(why)),
        };
        let counted = |count: &Option<Known<f64>>| {
            let site = self.site.as_ref().map_err(Clone::clone);
            Reading::level(site.and_then(|_| count.clone().unwrap_or_else(not_yet)))
        };
        let [memory_stall, cpu_stall, io_stall] = &self.stalls;
        match &signal.kind {
            SignalKind::Queue => {
                with(self.queue.reading().map(|queue| self.follower.add_unread(now, queue)))
            }
            SignalKind::QueueDepth => with(
                self.queue.reading().map(|queue| (queue.depth, Evidence::Depth(queue.backlog))),
            ),
            SignalKind::Latency { percentile } => with(self.queue.reading().map(|_| {
                let (latency, len) = self.follower.latency(now, *percentile);
                (
                    latency.as_secs_f64(),
                    Evidence::Latency(Backlog { len, room: None, counted: false }),
                )
            })),
            SignalKind::Cpu => {
                resource(self.cpu.share(), self.cpu.is_exhausted_by_service(signal.limit))
            }
            SignalKind::MemoryStall => resource(
                memory_stall.share(),
                memory_stall.share().is_ok_and(|share| share >= signal.limit),
            ),
            SignalKind::CpuStall => Reading::level(cpu_stall.share().and_then(|stalled| {
                // Host-wide, one throttled cgroup reads as a stall although the CPUs are idle.
                let is_own = self.site().is_some_and(|site| !site.pressure_cgroups.is_empty());
                Ok(if is_own { stalled } else { stalled.min(self.cpu.share()?) })
            })),
            SignalKind::IoStall => Reading::level(io_stall.share()),
            SignalKind::InFlight => counted(&self.census.in_flight()),
            SignalKind::RunQueue => counted(&self.census.run_queue),
            SignalKind::Threads => counted(&self.census.threads),
            SignalKind::App(name) => Reading::level(match self.reports.get(name) {
                Some((value, expires)) if now < *expires => Ok(*value),
                Some(_) => Err("the last report has expired".into()),
                None => Err("nothing has been reported with `shedder report`".into()),
            }),
        }
    }
}
