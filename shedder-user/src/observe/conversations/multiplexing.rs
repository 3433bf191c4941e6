//! Recognising connections on which the server's next bytes need not answer the client's last.

use shedder_common::{maps::Nanos, timing::TimingEvent};

/// Two pieces that are both this small and this far apart are two messages, rather than a request's
/// head and body or the segments of an upload.
const SMALL_PIECE: u16 = 1200;
const SEPARATE: Nanos = 2_000_000;
/// A turn with several messages counts this much against a connection, and any turn one for it.
const OVERLAP: u8 = 3;
const DISORDERLY: u8 = 10;
/// How long before an MPTCP connection's first request it may have added a path.
const JOIN_LEAD: Nanos = 60_000_000_000;
const HALF_LIFE_SECS: f32 = 1.5;
/// What is left of a single turn after about ten seconds.
const NO_TRAFFIC: f32 = 0.01;

/// A service's recent turns, fading.
#[derive(Clone, Default)]
pub struct Multiplexing {
    timed: f32,
    untimed: f32,
    last_join: Option<Nanos>,
}

impl Multiplexing {
    pub fn age(&mut self, elapsed: Nanos) {
        let left = (-(elapsed as f32) / 1e9 / HALF_LIFE_SECS).exp2();
        (self.timed, self.untimed) = (self.timed * left, self.untimed * left);
    }

    pub fn count_untimed(&mut self, turns: f32) {
        self.untimed += turns;
    }

    /// The share of the last few seconds' turns that could not be timed. `None` without traffic.
    pub fn share(&self) -> Option<f32> {
        let all = self.timed + self.untimed;
        (all > NO_TRAFFIC).then(|| self.untimed / all)
    }

    /// Notes that some MPTCP connection has a second path, by which its answers may leave. Packets do
    /// not show which. Returns whether MPTCP requests may be open, which must then be forgotten.
    pub fn note_join(&mut self, at: Nanos) -> bool {
        self.last_join.replace(at).is_none_or(|last| last + JOIN_LEAD < at)
    }
}

/// How one connection behaves.
#[derive(Clone, Copy, Default)]
pub struct Manner {
    /// For MPTCP, when its first turn was; zero if it is older than that.
    mptcp_since: Option<Nanos>,
    /// The weight of its requests that were counted as timed.
    counted: f32,
    disorder: u8,
    turn_overlaps: bool,
    last_piece_was_small: bool,
}

impl Manner {
    pub fn new(event: &TimingEvent) -> Self {
        let since = if event.has(TimingEvent::FIRST_TURN) { event.at } else { 0 };
        Self { mptcp_since: event.has(TimingEvent::MPTCP).then_some(since), ..Self::default() }
    }

    pub fn is_mptcp(&self) -> bool {
        self.mptcp_since.is_some()
    }

    pub fn takes_turns(&self, service: &Multiplexing) -> bool {
        let has_one_path = |since: Nanos| {
            since != 0 && service.last_join.is_none_or(|join| join + JOIN_LEAD < since)
        };
        self.disorder < DISORDERLY && self.mptcp_since.is_none_or(has_one_path)
    }

    pub fn note_http2(&mut self) {
        self.disorder = DISORDERLY;
    }

    /// `earlier` is the time of the piece before, if that is still unanswered.
    pub fn note_piece(&mut self, event: &TimingEvent, earlier: Option<Nanos>) {
        if self.disorder >= DISORDERLY {
            return;
        }
        if event.has(TimingEvent::NEW_TURN) {
            (self.disorder, self.turn_overlaps) = (self.disorder.saturating_sub(1), false);
        }
        let is_small = event.len < SMALL_PIECE;
        let are_small = std::mem::replace(&mut self.last_piece_was_small, is_small) && is_small;
        let is_another = are_small && earlier.is_some_and(|at| at + SEPARATE <= event.at);
        if !self.turn_overlaps && (is_another || event.has(TimingEvent::CROSSED)) {
            (self.disorder, self.turn_overlaps) = (self.disorder + OVERLAP, true);
        }
    }

    pub fn count_timed(&mut self, weight: f32, service: &mut Multiplexing) {
        // Only the last few can have been mistaken.
        self.counted = (self.counted + weight).min(weight * f32::from(DISORDERLY));
        service.timed += weight;
    }

    /// Takes back what was counted as timed before the connection was recognised.
    pub fn recant(&mut self, service: &mut Multiplexing) {
        let mistaken = std::mem::take(&mut self.counted).min(service.timed);
        service.timed -= mistaken;
        service.untimed += mistaken;
    }
}
