//! The line of requests at one port: those that wait, and that no later ones have overtaken.
//!
//! In an overload everybody waits behind everybody else, so the line grows. A long poll, an upload
//! or a request to a slow upstream is overtaken, and leaves the line although it is unanswered.

use std::collections::VecDeque;

use super::{crowding::Crowding, usual::Usual};
use crate::engine::{estimators::average::fade, tuning::*};

/// Places kept before the first in line.
const RUN_KEPT: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum State {
    Waiting,
    /// Still at the server, but its client has left.
    Abandoned,
    Served,
    Overtaken,
    Gone,
}

#[derive(Clone, Copy, Debug)]
struct Place {
    id: u64,
    joined: Seconds,
    /// The requests that it stands for, and their work.
    weight: f32,
    work: f32,
    state: State,
}

/// How a request leaves the line, other than by being overtaken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Exit {
    Answered,
    Failed,
    /// It turned out not to be the server's turn.
    Withdrawn,
}

/// The work that joined and left the line on one tick.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Moved {
    pub joined: f64,
    pub served: f64,
    /// The part of that which had waited longer than usual.
    pub served_late: f64,
    pub instant: f64,
    pub overtaken: f64,
    pub failed: f64,
    /// This is still in line, but its clients left on this tick.
    pub abandoned: f64,
}

#[derive(Debug, Default)]
pub(super) struct Line {
    pub port: u16,
    places: VecDeque<Place>,
    /// The id of the first in line.
    first: u64,
    newest_served: Option<u64>,
    /// The requests answered without delay past the first in line.
    prompt: Requests,
    pub usual: Usual,
    pub crowding: Crowding,
    /// The work that waits.
    pub len: f64,
    pub moved: Moved,
    /// How long the first in line has waited.
    pub wait: Seconds,
    pub served_at: Seconds,
    /// Fading sums: of the work that came, of that which left after standing in line, and of that
    /// which did not have to.
    pub asked: f64,
    pub passed: f64,
    pub bypassed: f64,
    /// Likewise, of what was served, and served late.
    served: [f64; 2],
}

impl Line {
    pub fn new(port: u16, usual: Usual) -> Self {
        Self { port, usual, ..Self::default() }
    }

    /// Whether the first in line has waited longer than it would with no queue.
    pub fn is_standing(&self) -> bool {
        self.is_late(self.wait - self.usual.lag())
    }

    pub fn is_stalled(&self, now: Seconds) -> bool {
        let patience = STALL.max(STALL_RESPONSES * self.usual.time.unwrap_or(0.0));
        self.wait.min(now - self.served_at) > patience
    }

    pub fn is_slowed(&self) -> bool {
        2.0 * self.served[1] > self.served[0] || self.is_standing() && self.wait > RESOURCE_WAIT
    }

    /// Whether this request is older than the first in line.
    pub fn has_passed(&self, id: u64) -> bool {
        id < self.first
    }

    /// The usual answers that have failed to come since the first in line was due. Those that did
    /// come count twice, since an overload would have let none through.
    pub fn missing(&self) -> Requests {
        (self.usual.rate * self.queueing() - 2.0 * self.prompt).max(0.0)
    }

    /// How much longer than usual the first in line has waited.
    pub fn queueing(&self) -> Seconds {
        (self.wait - self.usual.time.unwrap_or(self.wait)).max(0.0)
    }

    fn is_late(&self, wait: Seconds) -> bool {
        let usual = self.usual.time.unwrap_or(0.0);
        wait > usual + LATE_SHARE * (held_time(usual) - usual)
    }

    pub fn join(&mut self, id: u64, at: Seconds, weight: f64, cost: Times) {
        let (weight, work) = (weight as f32, (weight * cost) as f32);
        self.places.push_back(Place { id, joined: at, weight, work, state: State::Waiting });
        self.len += f64::from(work);
        self.moved.joined += f64::from(work);
        self.usual.period.asked += 1.0;
    }

    fn waiting(&mut self, id: u64) -> Option<&mut Place> {
        let index = self.places.binary_search_by_key(&id, |place| place.id).ok()?;
        Some(&mut self.places[index]).filter(|it| it.state <= State::Abandoned)
    }

    pub fn abandon(&mut self, id: u64) {
        let Some(place) = self.waiting(id) else { return };
        place.state = State::Abandoned;
        self.moved.abandoned += f64::from(place.work);
    }

    pub fn leave(&mut self, id: u64, at: Seconds, exit: Exit) {
        let Some(&mut Place { joined, weight, work, state, .. }) = self.waiting(id) else { return };
        let (latency, work) = ((at - joined).max(0.0), f64::from(work));
        let is_served = exit == Exit::Answered && !self.usual.is_instant(latency);
        if let Some(place) = self.waiting(id) {
            place.state = if is_served { State::Served } else { State::Gone };
        }
        self.len -= work;
        self.usual.period.left += 1.0;
        if !is_served {
            let has_failed =
                exit == Exit::Failed || exit == Exit::Withdrawn && state != State::Waiting;
            return *if has_failed { &mut self.moved.failed } else { &mut self.moved.instant } +=
                work;
        }
        self.moved.served += work;
        if self.is_late(latency) {
            self.moved.served_late += work;
        } else if id > self.first {
            self.prompt += f64::from(weight);
        }
        (self.served_at, self.newest_served) = (at, self.newest_served.max(Some(id)));
        if state == State::Waiting {
            self.usual.period.add_served(latency, weight.into());
        }
    }

    /// How many places lie before the newest run of requests that were answered at a good part of
    /// the usual rate, or of their own. A few health checks make no such run.
    fn overtaken(&self, newest_served: u64) -> usize {
        let end = self.places.partition_point(|place| place.id <= newest_served);
        // For both measures, the run's lead over what is due of it, and its newest place.
        let (mut runs, mut later) = ([(0.0_f64, end); 2], None);
        for (index, place) in self.places.range(..end).enumerate().rev() {
            let gap = (later.replace(place.joined).unwrap_or(place.joined) - place.joined).max(0.0);
            let by_time = self.usual.rate * gap / f64::from(place.weight);
            let by_share = f64::from(place.state != State::Gone);
            for ((lead, newest), due) in runs.iter_mut().zip([by_time, by_share]) {
                *lead = (*lead - PROMPT_SHARE * due).max(0.0);
                *newest = if *lead == 0.0 { index } else { *newest };
                *lead += f64::from(place.state == State::Served);
                if *lead >= OVERTAKERS {
                    return *newest;
                }
            }
        }
        0
    }

    /// Ends a tick, after all its events.
    pub fn advance(&mut self, now: Seconds, elapsed: Seconds, is_held: bool) {
        let overtaken = self.newest_served.take().map_or(0, |newest| self.overtaken(newest));
        for place in self.places.range_mut(..overtaken).filter(|it| it.state <= State::Abandoned) {
            place.state = State::Overtaken;
            self.len -= f64::from(place.work);
            self.moved.overtaken += f64::from(place.work);
            self.usual.period.add_overtaken((now - elapsed / 2.0 - place.joined).max(0.0));
        }
        // The last few answers stay, to make a run with the next.
        let first = self.places.iter().position(|place| place.state <= State::Abandoned);
        let passed = first.unwrap_or(self.places.len()).saturating_sub(RUN_KEPT);
        self.places.drain(..passed);
        self.wait = first
            .map(|first| self.places[first - passed])
            .map_or(0.0, |first| (now - first.joined).max(0.0));
        let earlier = self.first;
        self.first = first.map_or(u64::MAX, |first| self.places[first - passed].id);
        if self.first != earlier {
            self.prompt = 0.0;
        }
        if first.is_none() {
            self.len = 0.0;
        }
        let kept = 1.0 - fade(elapsed, MIX_MEMORY);
        self.asked = self.asked * kept + self.moved.joined;
        self.passed = self.passed * kept + self.moved.served + self.moved.overtaken;
        let earlier = self.served.map(|sum| sum * (1.0 - fade(elapsed, LATENESS_MEMORY)));
        self.served = [earlier[0] + self.moved.served, earlier[1] + self.moved.served_late];
        self.bypassed = self.bypassed * kept + self.moved.instant;
        self.usual.advance(elapsed, self.is_standing(), is_held);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four seconds of 500 requests a second, each answered after `latency(number)` or never.
    fn line_after(latency: impl Fn(u64) -> Option<Seconds>) -> Line {
        let (mut line, joined) = (Line::default(), |id: u64| id as f64 * 0.002);
        for tick in 0..200 {
            let (from, now) = (tick as f64 * 0.02, (tick + 1) as f64 * 0.02);
            line.moved = Moved::default();
            (tick * 10..tick * 10 + 10).for_each(|id| line.join(id, joined(id), 1.0, 1.0));
            for id in 0..tick * 10 + 10 {
                let at = latency(id).map(|latency| joined(id) + latency);
                if let Some(at) = at.filter(|at| from < *at && *at <= now) {
                    if !line.is_standing() {
                        line.usual.take_answer(at - joined(id));
                    }
                    line.leave(id, at, Exit::Answered);
                }
            }
            line.advance(now, 0.02, false);
        }
        line
    }

    #[test]
    fn long_polls_are_overtaken_however_many_they_are() {
        for ordinary in [2, 10] {
            let line = line_after(|id| (id % ordinary == 0).then_some(0.025));
            assert!(line.wait < 0.1 && line.len < 50.0, "{} s, {}", line.wait, line.len);
        }
    }

    #[test]
    fn logins_that_a_busy_host_delays_do_not_overtake_the_line() {
        let line = line_after(|id| match (id % 2, id < 1500) {
            (0, is_calm) => Some(if is_calm { 0.0005 } else { 0.008 }),
            (_, is_calm) => is_calm.then_some(0.05),
        });
        assert!(line.wait > 0.95, "{} s", line.wait);
    }

    #[test]
    fn health_checks_and_static_files_do_not_hide_a_line() {
        let stuck_from_3s = |id: u64| (id < 1500).then_some(0.025);
        for (every, latency) in [(100, 0.005), (2, 0.0005)] {
            let line =
                line_after(|id| if id % every == 0 { Some(latency) } else { stuck_from_3s(id) });
            assert!(line.wait > 0.95 && line.is_standing(), "{} s", line.wait);
            assert!((0.02..0.03).contains(&line.usual.time.unwrap()));
        }
    }
}
