//! Noticing that traffic arrives whose overload no signal could show.

use shedder_common::{counters::TierCounters, rules::Protocol};

use super::{
    measure::{Demand, InFlight},
    reading::Reading,
    tuning::{Requests, Seconds},
    warning::{Blindness, WARNING_DELAY},
};
use crate::config::{Service, SignalKind};

/// So many connections with no request are more than health checks make.
const BLIND_CONNECTIONS: Requests = 60.0;

/// Counts a service's connections in periods of [`WARNING_DELAY`].
#[derive(Default)]
pub struct Coverage {
    /// In this period and in the last.
    connections: [f64; 2],
    exempt: [f64; 2],
    seconds: Seconds,
    /// The proxy's connections so far, and those since it last asked about a request.
    to_proxy: Option<u64>,
    unasked: u64,
}

impl Coverage {
    pub fn observe(&mut self, demand: &Demand, to_proxy: Option<[TierCounters; 4]>) {
        let to_proxy = to_proxy.map(|all| all.iter().map(|it| it.admitted + it.would_shed).sum());
        let new = to_proxy.zip(std::mem::replace(&mut self.to_proxy, to_proxy));
        self.unasked = match new.filter(|_| demand.asked() == 0.0) {
            Some((total, earlier)) => self.unasked + total.saturating_sub(earlier),
            None => 0,
        };
        self.seconds += demand.elapsed;
        if self.seconds >= WARNING_DELAY {
            (self.connections, self.seconds) = ([0.0, self.connections[0]], 0.0);
            self.exempt = [0.0, self.exempt[0]];
        }
        self.connections[0] += demand.connections;
        self.exempt[0] += demand.exempt as f64;
    }

    pub fn blindness(
        &self,
        service: &Service,
        readings: &[Reading],
        requests: &InFlight,
    ) -> Option<Blindness> {
        let known = || readings.iter().filter(|it| it.value.is_ok()).map(|it| &it.signal.kind);
        let has_traffic = self.connections.iter().sum::<f64>() >= 1.0;
        if readings.iter().all(|it| it.value.as_ref().is_err_and(|why| why.fault().is_some())) {
            return has_traffic.then_some(Blindness::AllUnknown);
        }
        if self.unasked as f64 >= BLIND_CONNECTIONS && !has_traffic {
            return Some(Blindness::Unasked);
        }
        let is_probed = service.replica.as_ref().is_some_and(|it| !it.probed_ports.is_empty());
        if is_probed && self.exempt[1] >= BLIND_CONNECTIONS.max(self.connections[1] / 2.0) {
            return Some(Blindness::MostlyExempt);
        }
        // Turning the timed signals off, or naming a signal that needs no timing, is the operator's own answer.
        let is_answered = !service.has_signal(SignalKind::is_timed)
            || known().any(SignalKind::sees_inside_without_timing);
        match requests.state() {
            Ok(()) if !is_answered && requests.visibility.answers_in_parts => {
                Some(Blindness::InParts)
            }
            _ if is_answered || requests.visibility.sees_requests() => None,
            _ if service.decide.is_some() && !service.observe_sockets.is_empty() => None,
            _ if service.decide.is_some() && !service.observes_backend() => {
                has_traffic.then_some(Blindness::NoBackend)
            }
            _ if !service.speaks(Protocol::Tcp) => {
                (has_traffic && service.speaks(Protocol::Quic)).then_some(Blindness::Quic)
            }
            Err(why) => why.fault().filter(|_| has_traffic).cloned().map(Blindness::Untimed),
            Ok(()) if requests.visibility.is_mostly_untimed => Some(Blindness::Multiplexed),
            Ok(()) => (self.connections[1] >= BLIND_CONNECTIONS).then_some(Blindness::NoRequests),
        }
    }
}
