//! A service's totals over the last half minute, or from then on through an episode of any length.

use std::time::Duration;

use super::tally::Tallies;

const STEP: Duration = Duration::from_secs(1);
/// The marks from before an episode, which with as many of its onset are never thinned.
const PRELUDE: usize = 31;
pub const MOST_MARKS: usize = 150;

/// The totals at each of some times, oldest first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timeline {
    pub marks: Vec<(Duration, Tallies)>,
    thinnings: u32,
}

impl Timeline {
    /// Outside an episode.
    pub(super) fn slide(&mut self, now: Duration, totals: &Tallies) {
        self.thinnings = 0;
        self.grow(now, totals);
        self.marks.retain(|(at, _)| now.saturating_sub(*at) < STEP * PRELUDE as u32);
    }

    pub(super) fn grow(&mut self, now: Duration, totals: &Tallies) {
        let step = STEP * (1 << self.thinnings);
        if self.marks.last().is_some_and(|(at, _)| now < *at + step) {
            return;
        }
        if self.marks.len() == MOST_MARKS {
            let mut keeps = (0..).map(|index| index < 2 * PRELUDE || index % 2 == 1);
            self.marks.retain(|_| keeps.next() == Some(true));
            self.thinnings += 1;
        }
        self.marks.push((now, *totals));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_day_fits_with_its_onset_in_seconds() {
        let (mut timeline, totals) = (Timeline::default(), Tallies::default());
        (0..100).for_each(|second| timeline.slide(STEP * second, &totals));
        (100..86_400).for_each(|second| timeline.grow(STEP * second, &totals));
        let seconds: Vec<_> = timeline.marks.iter().map(|(at, _)| at.as_secs()).collect();
        assert!(seconds.len() <= MOST_MARKS && seconds[seconds.len() - 1] > 84_000, "{seconds:?}");
        assert_eq!(seconds[..62], (69..131).collect::<Vec<_>>());
    }
}
