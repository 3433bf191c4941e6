//! shedder on a simulated host: the real verdict logic, token bucket and engine, with nothing modelled.

use std::{fmt::Write, net::Ipv4Addr, sync::Arc, time::Duration};

use lab::frame::Frame;
use shedder::{
    config::Source,
    engine::{
        Engine, Observation, QUICK_TICK, TICK,
        observation::{Connection, ConnectionState},
    },
    rules::{Ids, compile, native::NativeMaps},
};
use shedder_common::{
    Tier,
    maps::Sample,
    packet::ACK,
    rules::ServiceId,
    verdict::{Verdict, decide},
};

use crate::{outcome::Outcome, server::nanos};

pub const PORT: u16 = 8080;
const SERVICE: ServiceId = ServiceId::from_bits(0);
/// The kernel's coarse clock at HZ=250.
const CLOCK_STEP: Duration = Duration::from_millis(4);
/// At zero, a gate that was never written would be within its lease.
const UPTIME: u64 = 1_000_000_000_000;
/// Connection `n` comes from this address plus `n`.
const CLIENTS: u32 = 10 << 24;

pub struct Guard {
    maps: NativeMaps,
    engine: Engine,
    frames: [Vec<u8>; 4],
    handshakes: Vec<(Connection, Duration)>,
    probes: Vec<Connection>,
    is_traced: bool,
}

impl Guard {
    pub fn new(settings: &str) -> Self {
        let text = format!(
            "trust-dscp = [\"10.0.0.0/8\"]\n[[service]]\nname = \"web\"\nports = [{PORT}]\n{settings}"
        );
        let mut config = Source::default().parse(&text).expect("valid");
        let compiled = compile(&config, &Ids::default().carried_to(&config)).expect("valid");
        // The port would otherwise depend on what other tests have run, and so would the samples.
        let syn = Frame { from: (Ipv4Addr::UNSPECIFIED, 10_000).into(), ..Frame::syn(false, PORT) };
        Self {
            maps: NativeMaps::new(compiled),
            engine: Engine::new(Arc::new(config.services.remove(0)), CLOCK_STEP),
            frames: Tier::ALL.map(|tier| syn.clone().marked(tier).bytes()),
            handshakes: Vec::new(),
            probes: Vec::new(),
            is_traced: std::env::var_os("SHEDDER_TRACE").is_some(),
        }
    }

    fn set_time(&mut self, now: f64) {
        self.maps.set_time(UPTIME + nanos(now) - nanos(now) % CLOCK_STEP.as_nanos() as u64);
    }

    /// Whether a segment of a connection's handshake passes.
    pub fn passes(&mut self, now: f64, connection: usize, tier: usize, flags: u8) -> bool {
        self.set_time(now);
        let (frame, number) = (&mut self.frames[tier], connection as u32);
        let seq = number.wrapping_mul(0x2545_f491).wrapping_add((flags == ACK).into());
        frame[26..30].copy_from_slice(&(CLIENTS + number).to_be_bytes());
        frame[38..42].copy_from_slice(&seq.to_be_bytes());
        frame[47] = flags;
        let passes = decide(&frame[..], &self.maps).verdict == Verdict::Pass;
        if self.maps.take_sample().is_some_and(|sample| sample.kind == Sample::HANDSHAKE) {
            let [local, peer] = [0, CLIENTS + number].map(|ip| (Ipv4Addr::from(ip), PORT).into());
            let connection = Connection { local, peer, interface: number };
            self.handshakes.push((connection, Duration::from_secs_f64(now)));
        }
        passes
    }

    /// Adds what the kernel program and probes show to `seen`, and steps the engine. Returns the
    /// time to the next tick.
    pub fn tick(
        &mut self,
        now: f64,
        seen: Observation,
        look_up: impl Fn(usize) -> Option<ConnectionState>,
        outcome: &mut Outcome,
    ) -> Duration {
        let handshakes = std::mem::take(&mut self.handshakes);
        let wanted = self.probes.iter().chain(handshakes.iter().map(|(connection, _)| connection));
        let probed = wanted.map(|it| (*it, look_up(it.interface as usize))).collect();
        let observation =
            Observation { counters: self.maps.counters(SERVICE), handshakes, probed, ..seen };
        let output = self.engine.step(Duration::from_secs_f64(now), &observation);
        self.set_time(now);
        if let Some(gate) = output.gate {
            self.maps.set_gate(SERVICE, gate.keep, gate.meter);
        }
        self.probes = output.probes;
        outcome.evicted += output.evictions.map_or(0, |order| order.count);
        for event in output.events {
            writeln!(outcome.log, "{now:.2} {event}").expect("a string takes it");
        }
        let summary = self.engine.summary(Duration::from_secs_f64(now));
        outcome.p0_overload_ticks += u32::from(summary.p0_overload);
        if self.is_traced {
            let values: Vec<_> = summary.signals.iter().map(|it| it.1.clone().ok()).collect();
            let rates =
                [summary.rate, summary.capacity].map(|rate| rate.map(|rate| rate.0.round()));
            println!("{now:.2} {} {rates:?} {values:.3?} {}", summary.keep, summary.cause);
        }
        outcome.headroom = summary.headroom.map(|it| it.share);
        outcome.warnings = summary.warnings;
        if output.hurry { QUICK_TICK } else { TICK }
    }
}
