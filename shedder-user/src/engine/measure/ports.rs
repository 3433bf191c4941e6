//! Finding a port that is stuck while the service's others work. Refusing does nothing for it.

use std::collections::BTreeMap;

use crate::engine::tuning::{FEW, Requests, Seconds};

/// Further ports are not judged.
const MAX_PORTS: usize = 64;

#[derive(Clone, Copy, Default)]
struct Port {
    /// Since its last answer: the requests that it has had, and when the first came.
    unanswered: Requests,
    silent_since: Seconds,
    /// The requests that came to other ports after that, and have been answered.
    passed_by: Requests,
}

#[derive(Default)]
pub(super) struct Ports(BTreeMap<u16, Port>);

impl Ports {
    pub fn ask(&mut self, port: u16, at: Seconds) {
        if self.0.len() < MAX_PORTS {
            self.0.entry(port).or_insert(Port { silent_since: at, ..Port::default() });
        }
        self.0.get_mut(&port).into_iter().for_each(|port| port.unanswered += 1.0);
    }

    /// A request that came at `asked` has ended.
    pub fn end(&mut self, port: u16, asked: Seconds, is_answered: bool) {
        if is_answered {
            self.0.remove(&port);
            let passed = self.0.values_mut().filter(|other| other.silent_since < asked);
            passed.for_each(|other| other.passed_by += 1.0);
        }
    }

    /// Those silent since before `overdue`, while more of the later requests were answered elsewhere.
    /// Behind one queue, nothing that came later would be.
    pub fn stuck(&self, overdue: Seconds) -> impl Iterator<Item = u16> {
        let is_stuck = move |port: &Port| {
            port.silent_since < overdue && (FEW..port.passed_by).contains(&port.unanswered)
        };
        self.0.iter().filter(move |(_, port)| is_stuck(port)).map(|(number, _)| *number)
    }
}
