//! The share of recent frames whose headers could not be read, and which therefore passed unjudged.

use std::time::Duration;

const PERIOD: Duration = Duration::from_secs(1);
const HALF_LIFE: Duration = Duration::from_secs(10);
/// Fewer frames than this, or a smaller share, is the litter of any network.
const TELLING_FRAMES: f64 = 50.0;
const TELLING_SHARE: f64 = 0.1;

#[derive(Default)]
pub struct Unparsed {
    /// When the totals of unparsed and of received frames were last read.
    last: Option<(Duration, [u64; 2])>,
    /// Fading sums of their growth.
    recent: [f64; 2],
}

impl Unparsed {
    pub fn is_due(&self, now: Duration) -> bool {
        self.last.is_none_or(|(at, _)| now >= at + PERIOD)
    }

    pub fn note(&mut self, now: Duration, unparsed: u64, received: u64) {
        let totals = [unparsed, received];
        let Some((at, earlier)) = self.last.replace((now, totals)) else { return };
        let kept = (-(now - at).div_duration_f64(HALF_LIFE)).exp2();
        self.recent =
            [0, 1].map(|it| self.recent[it] * kept + totals[it].saturating_sub(earlier[it]) as f64);
    }

    pub fn share(&self) -> f64 {
        let [unparsed, received] = self.recent;
        if unparsed < TELLING_FRAMES { 0.0 } else { unparsed / received.max(unparsed) }
    }

    pub fn warning(&self) -> Option<String> {
        (self.share() >= TELLING_SHARE).then(|| {
            format!(
                "{:.0}% of recent frames could not be parsed, and passed unjudged; capture some for `shedder replay`, \
                 and if that reads them use --mode tc",
                100.0 * self.share()
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_many_frames_and_a_high_share_warn_and_not_for_ever() {
        for (unparsed, received, warns) in
            [(20, 20, false), (500, 50_000, false), (500, 1000, true)]
        {
            let mut meter = Unparsed::default();
            meter.note(Duration::ZERO, 7000, 9000);
            meter.note(PERIOD, 7000 + unparsed, 9000 + received);
            assert_eq!(meter.warning().is_some(), warns);
            meter.note(60 * PERIOD, 7000 + unparsed, 9000 + received);
            assert_eq!(meter.warning(), None);
        }
    }
}
