//! How much of a service's traffic is timed, and how well.

use shedder_common::maps::Nanos;

const HALF_LIFE_SECS: f32 = 1.5;
/// What is left of a single request after about ten seconds.
const NO_TRAFFIC: f32 = 0.01;
/// How long before an MPTCP connection's first request it may have added a path.
const JOIN_LEAD: Nanos = 60_000_000_000;
/// The share of answers that come in parts is over about this many.
const RECENT_ANSWERS: f32 = 32.0;
/// In an overload the later parts stop coming, so that most did is remembered for this long.
const PARTS_WINDOW: Nanos = 600_000_000_000;

#[derive(Clone, Default)]
pub struct Coverage {
    /// Recent requests, fading.
    timed: f32,
    untimed: f32,
    streams: f32,
    /// The untimed ones that the engine has yet to hear of.
    pub all_untimed: f64,
    last_join: Option<Nanos>,
    share_in_parts: f32,
    mostly_in_parts_at: Option<Nanos>,
}

impl Coverage {
    pub fn age(&mut self, elapsed: Nanos) {
        let left = (-(elapsed as f32) / 1e9 / HALF_LIFE_SECS).exp2();
        [self.timed, self.untimed, self.streams] =
            [self.timed, self.untimed, self.streams].map(|it| it * left);
    }

    pub fn count_timed(&mut self, requests: f32, are_streams: bool) {
        self.timed += requests;
        self.streams += if are_streams { requests } else { 0.0 };
    }

    pub fn count_untimed(&mut self, requests: f32) {
        self.untimed += requests;
        self.all_untimed += f64::from(requests);
    }

    /// Takes back what was counted as timed before its connection was recognised.
    pub fn recant(&mut self, requests: f32) {
        let mistaken = requests.min(self.timed);
        self.timed -= mistaken;
        self.count_untimed(mistaken);
    }

    /// The share of the last few seconds' requests that could not be timed. `None` without traffic.
    pub fn untimed_share(&self) -> Option<f32> {
        let all = self.timed + self.untimed;
        (all > NO_TRAFFIC).then(|| self.untimed / all)
    }

    pub fn has_mostly_streams(&self) -> bool {
        self.streams > NO_TRAFFIC.max(self.timed / 2.0)
    }

    /// Notes that some MPTCP connection has a second path, by which its answers may leave. Packets do
    /// not show which. Returns whether MPTCP requests may be open, which must then be forgotten.
    pub fn note_join(&mut self, at: Nanos) -> bool {
        self.last_join.replace(at).is_none_or(|last| last + JOIN_LEAD < at)
    }

    /// Of an MPTCP connection, by when its first request was.
    pub fn has_one_path(&self, first_request: Nanos) -> bool {
        self.last_join.is_none_or(|join| join + JOIN_LEAD < first_request)
    }

    pub fn note_encrypted_answer(&mut self) {
        self.share_in_parts *= 1.0 - 1.0 / RECENT_ANSWERS;
    }

    /// What passed for such an answer was only its head.
    pub fn note_later_part(&mut self, at: Nanos) {
        self.share_in_parts += 1.0 / RECENT_ANSWERS;
        if self.share_in_parts > 0.5 {
            self.mostly_in_parts_at = Some(at);
        }
    }

    pub fn answers_in_parts(&self, now: Nanos) -> bool {
        self.mostly_in_parts_at.is_some_and(|at| now < at + PARTS_WINDOW)
    }
}
