//! A case's timetable and loads, once its server's capacity is known.

use std::{num::NonZeroU16, ops::Range, time::Duration};

use lab::{
    load::{Connections, Cost, DEADLINE, Load, Manner, Spread, mix},
    secs,
    servers::{Capacity, PORT},
};

use super::cases::{Case, Incident, Traffic};

pub const STUCK_PORT: u16 = PORT + 1;
/// One request in a hundred costs nearly three times the mean.
const SPREAD: Spread = Spread::Lognormal(0.5);

pub struct Plan {
    pub capacity: Capacity,
    /// From the onset.
    pub event: Range<Duration>,
    /// The part of the event that goodput and shares are taken from.
    pub measured: Range<Duration>,
    /// The calm after the event, where recovery is measured.
    pub tail: Option<Duration>,
    pub load: Load,
    pub background: Option<Load>,
}

/// Requests a second by tier, in the proportions that [`mix`] has at capacity.
fn spread(rate: f64) -> [f64; 4] {
    mix(rate, 1.0)
}

/// Requests a second by tier, at `load` times capacity.
fn rates(case: &Case, capacity: f64, load: f64) -> [f64; 4] {
    match case.traffic {
        Traffic::BackToBack => [0.0; 4],
        _ if case.is_overload() => mix(capacity, load),
        _ => spread(capacity * load),
    }
}

impl Plan {
    /// The most requests a second that the client makes.
    pub fn peak_rate(&self) -> f64 {
        let peak = |load: &Load| {
            load.phases.iter().map(|(_, rates)| rates.iter().sum()).fold(0.0, f64::max)
        };
        [&self.load].into_iter().chain(&self.background).map(peak).sum()
    }

    pub fn new(case: &Case, capacity: Capacity, seed: u64) -> Self {
        let response = case.server.cost;
        let deadline = DEADLINE.max(10 * response);
        let onset = match case.traffic {
            Traffic::BackToBack => secs(3),
            _ => secs(3).max(25 * response),
        };
        // How long the event lasts, and how much of its start is left out.
        let (lasting, unsettled) = match case.incident {
            // The backlog from before the daemon takes up to ten seconds to serve.
            Incident::LateStart => (secs(15), secs(12)),
            Incident::PinnedRestart => (secs(8), secs(2)),
            // A held connection is retransmitted ever more rarely.
            _ if case.is_overload() && case.traffic == Traffic::Multiplexed => (secs(12), secs(4)),
            _ if case.is_overload() => (secs(5).max(25 * response), secs(2).max(deadline)),
            // A stall's backlog must have drained, or a refusal that it causes could be missed.
            Incident::Pause(stall) | Incident::Reload(stall) => {
                (secs(5).max(stall.div_f64(1.0 - case.load) + secs(1)), Duration::ZERO)
            }
            _ if case.traffic == Traffic::Multiplexed => (secs(8), Duration::ZERO),
            _ => (secs(5), Duration::ZERO),
        };
        let tail = case.is_spike().then_some(secs(3));
        let [calm, during] = [case.calm, case.load].map(|load| rates(case, capacity.rate, load));
        let phases = [(onset, calm), (lasting, during), (tail.unwrap_or_default(), calm)];
        let mut load = Load { seed, deadline, ..case.server.load(&phases) };

        let beside = |before: f64, after: f64| Load {
            seed: seed + (1 << 32),
            ..case.server.load(&[(onset, spread(before)), (lasting, spread(after))])
        };
        let (mut cost, mut background) =
            (Cost { spread: SPREAD, ..Cost::constant(response) }, None);
        match case.traffic {
            Traffic::Plain => {}
            Traffic::Costlier => {
                cost = Cost { mean: response.mul_f64(1.5), at_first: (onset, 1.0 / 1.5), ..cost }
            }
            Traffic::Pooled(connections) => load.connections = connections,
            Traffic::Multiplexed => load.connections = Connections::KeptAlive,
            Traffic::BackToBack => {
                load.connections = Connections::KeptAlive;
                load.callers = (case.load * case.server.workers as f64).round() as usize;
            }
            Traffic::LongPolls => {
                let held = secs(5);
                let (manner, cost) = (Manner::LongPoll, Some(Cost::constant(held)));
                background =
                    Some(Load { manner, cost, deadline: held + DEADLINE, ..beside(1.0, 1.0) });
            }
            Traffic::Slow(manner) => {
                background =
                    Some(Load { manner, deadline: lasting, ..beside(0.0, 0.3 * capacity.rate) });
            }
            Traffic::Abandoning => {
                background =
                    Some(Load { deadline: response / 2, ..beside(0.0, 0.3 * capacity.rate) });
            }
            Traffic::QuietNeighbour(connections) => {
                let quiet = [0.0, 0.0, during[2] / 30.0, 0.0];
                let phases = vec![(onset, quiet), (lasting, quiet)];
                let from = Some(lab::host::address(false, 3));
                background = Some(Load { from, phases, connections, ..beside(0.0, 0.0) });
                load.connections = connections;
            }
            Traffic::Equals(sources, connections) => {
                (load.crowd, load.connections) = (NonZeroU16::new(sources), connections);
            }
            Traffic::StuckPort => {
                let target = (load.target.ip(), STUCK_PORT).into();
                background = Some(Load { target, ..beside(0.0, 2.0) });
            }
        }
        load.cost = Some(cost);
        load.target = case.gateway.map_or(load.target, |gateway| gateway.target());
        let end = onset + lasting;
        Self {
            capacity,
            event: onset..end,
            measured: onset + unsettled..end,
            tail,
            load,
            background,
        }
    }
}
