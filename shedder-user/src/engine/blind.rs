//! Noticing that traffic arrives whose overload no signal could show.

use shedder_common::rules::Protocol;

use super::{
    estimators::{RequestBook, Traffic},
    reading::Reading,
    tuning::{BLIND_AFTER, BLIND_CONNECTIONS, Seconds, UNASKED_CONNECTIONS},
    warning::Blindness,
};
use crate::config::{Service, SignalKind};

/// Counts a service's connections in periods of [`BLIND_AFTER`].
#[derive(Default)]
pub struct Sight {
    /// In this period and in the last.
    connections: [f64; 2],
    exempt: [f64; 2],
    seconds: Seconds,
    /// The proxy's connections so far, and those since it last asked about a request.
    to_proxy: Option<u64>,
    unasked: u64,
}

impl Sight {
    pub fn observe(&mut self, traffic: &Traffic, to_proxy: Option<u64>) {
        let new = to_proxy.zip(std::mem::replace(&mut self.to_proxy, to_proxy));
        self.unasked = match new.filter(|_| traffic.work.asked == 0.0) {
            Some((total, earlier)) => self.unasked + total.saturating_sub(earlier),
            None => 0,
        };
        self.seconds += traffic.elapsed;
        if self.seconds >= BLIND_AFTER {
            (self.connections, self.seconds) = ([0.0, self.connections[0]], 0.0);
            self.exempt = [0.0, self.exempt[0]];
        }
        self.connections[0] += traffic.work.connections;
        self.exempt[0] += traffic.exempt as f64;
    }

    pub fn blindness(
        &self,
        service: &Service,
        readings: &[Reading],
        book: &RequestBook,
    ) -> Option<Blindness> {
        let known = || readings.iter().filter(|it| it.value.is_ok()).map(|it| &it.signal.kind);
        let has_traffic = self.connections.iter().sum::<f64>() >= 1.0;
        if readings.iter().all(|it| it.value.as_ref().is_err_and(|why| why.fault().is_some())) {
            return has_traffic.then_some(Blindness::AllUnknown);
        }
        if self.unasked as f64 >= UNASKED_CONNECTIONS && !has_traffic {
            return Some(Blindness::Unasked);
        }
        let is_probed = service.replica.as_ref().is_some_and(|it| !it.probed_ports.is_empty());
        if is_probed && self.exempt[1] >= BLIND_CONNECTIONS.max(self.connections[1] / 2.0) {
            return Some(Blindness::MostlyExempt);
        }
        // Turning the timed signals off, or naming a signal that needs no timing, is the operator's own answer.
        let is_answered = !service.has_signal(SignalKind::is_timed)
            || known().any(SignalKind::sees_inside_without_timing);
        match book.state() {
            Ok(()) if !is_answered && book.answers_in_parts => Some(Blindness::InParts),
            _ if is_answered || book.sees_requests() => None,
            _ if service.decide.is_some() && !service.observe_sockets.is_empty() => None,
            _ if service.decide.is_some() && !service.observes_backend() => {
                has_traffic.then_some(Blindness::NoBackend)
            }
            _ if !service.speaks(Protocol::Tcp) => {
                (has_traffic && service.speaks(Protocol::Quic)).then_some(Blindness::Quic)
            }
            Err(why) => why.fault().filter(|_| has_traffic).cloned().map(Blindness::Untimed),
            Ok(()) if book.is_mostly_untimed() => Some(Blindness::Multiplexed),
            Ok(()) => (self.connections[1] >= BLIND_CONNECTIONS).then_some(Blindness::NoRequests),
        }
    }
}
