//! shedder's kernel programs, run natively on the frames of simulated connections.

use std::{net::Ipv4Addr, time::Duration};

use etherparse::{EtherType, Ethernet2Header};
use shedder::{
    config::Config,
    engine::Gate,
    rules::{Ids, compile, native::NativeMaps, native_tracker::NativeTracker},
};
use shedder_common::{
    Tier,
    connection::Event,
    maps::Sample,
    packet::{ACK, SYN},
    protocol::Side,
    rules::ServiceId,
    verdict::{Outcome, Verdict, decide},
};

use super::connection::Connection;
use crate::workload::{Seconds, workers::nanos};

pub const SERVICE: ServiceId = ServiceId::from_bits(0);
/// The kernel's coarse clock at HZ=250.
pub const CLOCK_STEP: Duration = Duration::from_millis(4);
/// Connection `n` comes from the first of these addresses plus `n`.
pub const CLIENTS: &str = "10.0.0.0/8";
const FIRST_CLIENT: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 0);
const CLIENT_PORT: u16 = 40_000;
const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

/// The monotonic clock. At zero, a gate that was never written would be within its lease.
pub fn uptime(now: Seconds) -> Duration {
    Duration::from_secs(1000) + Duration::from_nanos(nanos(now))
}

pub struct Kernel {
    pub maps: NativeMaps,
    pub tracker: NativeTracker,
    frame: Vec<u8>,
    /// What waits in the two rings. A sample comes with its connection's number.
    pub events: Vec<Event>,
    pub samples: Vec<(u32, Sample)>,
    pub has_rung: bool,
}

impl Kernel {
    pub fn new(config: &Config) -> Self {
        let compiled = compile(config, &Ids::default().carried_to(config)).expect("it is valid");
        let (maps, tracker) = (NativeMaps::new(compiled), NativeTracker::default());
        Self {
            maps,
            tracker,
            frame: Vec::new(),
            events: Vec::new(),
            samples: Vec::new(),
            has_rung: false,
        }
    }

    fn set_coarse_time(&mut self, now: Seconds) {
        let now = uptime(now).as_nanos();
        self.maps.set_time((now - now % CLOCK_STEP.as_nanos()) as u64);
    }

    pub fn set_gate(&mut self, now: Seconds, gate: Gate) {
        self.set_coarse_time(now);
        self.maps.set_gate(SERVICE, gate.keep, gate.meter);
    }

    /// A segment from the client, which begins `offset` beyond what has got through.
    pub fn ingress(
        &mut self,
        now: Seconds,
        connection: &Connection,
        (flags, offset): (u8, u32),
        payload: &[u8],
    ) -> Outcome {
        self.write_frame(connection, Side::Client, (flags, offset), payload);
        self.set_coarse_time(now);
        let outcome = decide(&self.frame[..], &self.maps);
        let precise = |sample| Sample { at: uptime(now).as_nanos() as u64, ..sample };
        self.samples.extend(self.maps.take_sample().map(|it| (connection.number, precise(it))));
        if outcome.verdict == Verdict::Pass {
            self.track(now);
        }
        outcome
    }

    pub fn egress(&mut self, now: Seconds, connection: &Connection, flags: u8, payload: &[u8]) {
        self.write_frame(connection, Side::Server, (flags, 0), payload);
        self.set_coarse_time(now);
        self.track(now);
    }

    /// What the programs at tc do with the frame.
    fn track(&mut self, now: Seconds) {
        let events = self.tracker.track(&self.maps, &self.frame, self.frame.len());
        let at = uptime(now).as_nanos() as u64;
        self.has_rung |= events.iter().any(|event| event.is_alarm != 0);
        self.events.extend(events.into_iter().map(|event| Event { at, ..event }));
    }

    /// With no checksums, which the programs do not read: [`crate::frame::Frame`] would take most of the time.
    fn write_frame(
        &mut self,
        it: &Connection,
        from: Side,
        (flags, offset): (u8, u32),
        payload: &[u8],
    ) {
        let [client_first, server_first] =
            [0x2545_f491, 0x9e37_79b1].map(|odd| it.number.wrapping_mul(odd));
        let client =
            (FIRST_CLIENT.to_bits() + it.number, CLIENT_PORT, client_first, it.received + offset);
        let server = (SERVER.to_bits(), it.port, server_first, it.sent);
        let (from, to) = if from == Side::Client { (client, server) } else { (server, client) };
        let seq = if flags & SYN != 0 { from.2 } else { from.2.wrapping_add(1 + from.3) };
        let ack = if flags & ACK != 0 { to.2.wrapping_add(1 + to.3) } else { 0 };
        let class = u32::from(Tier::ALL[it.tier].dscp().traffic_class());
        let ip = [
            0x45 << 24 | class << 16 | (40 + payload.len() as u32),
            0,
            64 << 24 | 6 << 16,
            from.0,
            to.0,
        ];
        let ports = u32::from(from.1) << 16 | u32::from(to.1);
        let tcp = [ports, seq, ack, 5 << 28 | u32::from(flags) << 16 | 64_000, 0];
        let ethernet =
            Ethernet2Header { ether_type: EtherType::IPV4, ..Ethernet2Header::default() };
        self.frame.clear();
        self.frame.extend_from_slice(&ethernet.to_bytes());
        self.frame.extend_from_slice(ip.map(u32::to_be_bytes).as_flattened());
        self.frame.extend_from_slice(tcp.map(u32::to_be_bytes).as_flattened());
        self.frame.extend_from_slice(payload);
    }
}
