//! What became of a tier's connections or requests, as its clients would count them.

use std::array::from_fn;

use super::tuning::Seconds;

/// The last three are of the timed requests.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    /// First tries.
    pub asked: u64,
    /// Admitted, at any try.
    pub served: u64,
    /// The requests among those that came over open connections.
    pub on_open: u64,
    /// Refused at the first try. In a dry run, those that would have been.
    pub refused: u64,
    pub unanswered: f64,
    pub answers: f64,
    pub answer_seconds: Seconds,
}

pub type Tallies = [Tally; 4];

pub fn since(later: &Tallies, earlier: &Tallies) -> Tallies {
    from_fn(|tier| {
        let (later, earlier) = (later[tier], earlier[tier]);
        Tally {
            asked: later.asked.saturating_sub(earlier.asked),
            served: later.served.saturating_sub(earlier.served),
            on_open: later.on_open.saturating_sub(earlier.on_open),
            refused: later.refused.saturating_sub(earlier.refused),
            unanswered: later.unanswered - earlier.unanswered,
            answers: later.answers - earlier.answers,
            answer_seconds: later.answer_seconds - earlier.answer_seconds,
        }
    })
}
