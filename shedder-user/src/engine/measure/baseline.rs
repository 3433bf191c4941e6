//! How long each tier's requests take when nothing is wrong.

use std::array::from_fn;

use crate::engine::tuning::*;

/// The first has the instant answers. Each later one ends this many times later than the last.
const BUCKETS: usize = 42;
const BUCKET_RATIO: Times = 1.25;

fn bucket(time: Seconds) -> usize {
    (((time / INSTANT).ln() / BUCKET_RATIO.ln()).ceil() as usize).min(BUCKETS - 1)
}

/// The requests that ended in a stretch of time, as far as they were timed.
#[derive(Clone, Debug, Default)]
pub(super) struct Period {
    pub seconds: Seconds,
    /// The tier and the time of each answer.
    pub answers: Vec<(usize, Seconds)>,
    pub asked: [Requests; 4],
    /// Those that failed, and those that stayed unanswered for longer than any queue should last.
    pub failed: [Requests; 4],
    pub overdue: [Requests; 4],
    /// For how long the service had used up its CPUs.
    pub exhausted: Seconds,
    pub is_troubled: bool,
}

impl Period {
    fn append(&mut self, mut later: Self) {
        self.answers.append(&mut later.answers);
        self.failed = from_fn(|tier| self.failed[tier] + later.failed[tier]);
        self.overdue = from_fn(|tier| self.overdue[tier] + later.overdue[tier]);
    }

    fn mean(&self) -> Seconds {
        self.answers.iter().map(|(_, time)| time).sum::<Seconds>() / self.answers.len() as f64
    }

    fn is_telling(&self) -> bool {
        self.seconds >= HORIZON.max(self.mean()) && self.answers.len() as f64 >= RATE_SAMPLE / 2.0
    }

    /// Whether about as many ended as came. While a backlog builds, only the quick answers are seen.
    fn is_level(&self) -> bool {
        let asked: Requests = self.asked.iter().sum();
        let ended =
            self.answers.len() as f64 + self.failed.iter().chain(&self.overdue).sum::<f64>();
        asked - ended <= ALIKE_SHARE * asked + asked.sqrt()
    }
}

/// Fading sums for one tier.
#[derive(Clone, Copy, Debug)]
struct Distribution {
    buckets: [Requests; BUCKETS],
    /// The powers of the answers' times, from the zeroth.
    moments: [f64; 3],
    failed: Requests,
    overdue: Requests,
}

impl Distribution {
    const NONE: Self = Self { buckets: [0.0; _], moments: [0.0; 3], failed: 0.0, overdue: 0.0 };

    fn add(&mut self, time: Seconds, weight: f64) {
        self.buckets[bucket(time)] += weight;
        self.moments = from_fn(|power| self.moments[power] + weight * time.powi(power as i32));
    }

    fn plus(self, other: &Self, weight: f64) -> Self {
        Self {
            buckets: from_fn(|at| self.buckets[at] + weight * other.buckets[at]),
            moments: from_fn(|power| self.moments[power] + weight * other.moments[power]),
            failed: self.failed + weight * other.failed,
            overdue: self.overdue + weight * other.overdue,
        }
    }

    fn count(&self) -> Requests {
        self.moments[0] + self.failed + self.overdue
    }

    fn mean(&self) -> Seconds {
        self.moments[1] / self.moments[0].max(f64::MIN_POSITIVE)
    }

    /// For each bucket, minus the logarithm of the chance that a request which is not instant gets so far.
    fn surprises(&self, count: Requests) -> [f64; BUCKETS] {
        let slow = self.count() - self.buckets[0];
        // One request in all that were seen may always be the next to take longer.
        let most = (1.0 + self.count().min(SURGE_EVIDENCE * count)).ln();
        let (mut left, mut last) = (slow, 0.0_f64);
        from_fn(|at| {
            let reaching = left - self.buckets[at] / 2.0;
            if at != 0 {
                left -= self.buckets[at];
                last = (-(reaching.max(0.0) / slow.max(1.0)).ln())
                    .min(last + SURPRISE_ALLOWED)
                    .min(most);
            }
            last
        })
    }
}

#[derive(Clone, Debug)]
pub(super) struct Baseline {
    tiers: [Distribution; 4],
    /// A period is learnt only after the next was calm too, so that the start of an overload is not.
    pub period: Period,
    last_period: Period,
    surprises: [[f64; BUCKETS]; 4],
    /// Each tier's mean time.
    pub means: [Seconds; 4],
    /// The mean of the answers that are not instant. Zero until it is known.
    pub response_time: Seconds,
    pub failed_share: Share,
    /// The mean of all answers.
    pub mean: Seconds,
    /// How much time it has been learnt from.
    pub seconds: Seconds,
}

impl Default for Baseline {
    fn default() -> Self {
        Self {
            tiers: [Distribution::NONE; 4],
            period: Period::default(),
            last_period: Period::default(),
            surprises: [[0.0; _]; 4],
            means: [0.0; 4],
            response_time: 0.0,
            failed_share: 0.0,
            mean: 0.0,
            seconds: 0.0,
        }
    }
}

impl Baseline {
    pub fn is_known(&self) -> bool {
        self.response_time > 0.0
    }

    /// How unusual it is for a request to take this long. It is 1 on average.
    pub fn surprise(&self, tier: usize, time: Seconds) -> f64 {
        self.surprises[tier][bucket(time)]
    }

    /// The share of a tier's requests that fail or are overdue.
    pub fn lost_share(&self, tier: usize) -> Share {
        let it = &self.tiers[tier];
        (it.failed + it.overdue) / (it.count() + 1.0)
    }

    fn pooled(&self) -> Distribution {
        self.tiers.iter().fold(Distribution::NONE, |all, tier| all.plus(tier, 1.0))
    }

    /// Ends a tick. Answers that took over `longest` count as overdue.
    pub fn advance(&mut self, elapsed: Seconds, is_calm: bool, longest: Seconds) {
        self.period.seconds += elapsed;
        self.period.is_troubled |= !is_calm;
        if !self.period.is_telling() {
            return;
        }
        // With nothing usual yet, nothing is late, so only the CPU can tell of a queue.
        let was_busy = self.period.exhausted > NEARLY_FULL * self.period.seconds;
        // The CPU takes a moment to tell, and a crowd's queue goes on lengthening its answers after it has formed.
        let is_queueing =
            !self.last_period.is_level() && self.period.mean() > SURGE * self.last_period.mean();
        self.period.is_troubled |=
            !self.period.is_level() || (was_busy || is_queueing) && !self.is_known();
        let earlier = std::mem::replace(&mut self.last_period, std::mem::take(&mut self.period));
        match (self.last_period.is_troubled, self.is_known()) {
            (false, false) => self.rebase(longest),
            (false, true) if !earlier.is_troubled => self.learn(&earlier, longest),
            _ => {}
        }
    }

    /// Takes the latest answers for what is usual. Those that took over `overdue_after` were counted as overdue.
    pub fn rebase(&mut self, overdue_after: Seconds) {
        let mut period = std::mem::take(&mut self.last_period);
        period.append(std::mem::take(&mut self.period));
        if period.answers.is_empty() {
            return;
        }
        let longest = longest_wait(typical_time(&period.answers));
        for (tier, _) in
            period.answers.iter().filter(|(_, time)| (overdue_after..longest).contains(time))
        {
            period.overdue[*tier] = (period.overdue[*tier] - 1.0).max(0.0);
        }
        self.tiers = [Distribution::NONE; 4];
        self.learn(&period, longest);
    }

    fn learn(&mut self, period: &Period, longest: Seconds) {
        let kept = (-period.seconds.min(LONGEST_AVERAGE) / BASELINE_WINDOW).exp();
        self.seconds += period.seconds;
        for (tier, times) in self.tiers.iter_mut().enumerate() {
            *times = Distribution::NONE.plus(times, kept);
            times.failed += period.failed[tier];
            times.overdue += period.overdue[tier];
        }
        for &(tier, time) in period.answers.iter().filter(|(_, time)| *time <= longest) {
            self.tiers[tier].add(time, 1.0);
        }
        self.summarise();
    }

    fn summarise(&mut self) {
        let all = self.pooled();
        // A tier that has had few requests is taken to be like the others, their long polls aside.
        let slow = all.moments[0] - all.buckets[0];
        let upper = self.tiers[0].plus(&self.tiers[1], 1.0);
        let overdue = all.overdue.min(all.moments[0] * upper.overdue / (upper.moments[0] + 1.0));
        let prior = Distribution { overdue, ..all };
        let weight = (RATE_SAMPLE / all.moments[0]).min(1.0);
        let tiers = self.tiers.map(|tier| tier.plus(&prior, weight));
        self.surprises = from_fn(|tier| tiers[tier].surprises(self.tiers[tier].count()));
        self.means = tiers.map(|tier| tier.mean());
        self.mean = all.mean();
        self.failed_share = all.failed / (all.count() + 1.0);
        let is_mostly_instant = slow < LEAST_LINE_SHARE * all.moments[0];
        let slow_sum = all.moments[1] - all.buckets[0] * INSTANT / 2.0;
        self.response_time =
            if is_mostly_instant { all.mean() } else { (slow_sum / slow).max(all.mean()) };
    }

    /// Each tier's count, sum and sum of squares.
    pub fn moments(&self) -> [[f64; 3]; 4] {
        self.tiers.map(|tier| tier.moments)
    }

    /// With lognormal times that have these moments.
    pub fn resumed(moments: [[f64; 3]; 4]) -> Self {
        const SCORES: [f64; 8] = [-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53];
        let mut resumed = Self::default();
        for (tier, [count, sum, squares]) in resumed.tiers.iter_mut().zip(moments) {
            let variance = (squares * count / (sum * sum)).ln().max(0.0);
            for score in SCORES.iter().filter(|_| sum > 0.0) {
                let time = sum / count * (score * variance.sqrt() - variance / 2.0).exp();
                tier.add(time, count / SCORES.len() as f64);
            }
        }
        resumed.summarise();
        resumed
    }
}

/// No queue should keep a request for longer, if requests usually take this long.
fn longest_wait(usual: Seconds) -> Seconds {
    usual + default_max_wait(usual)
}

/// The mean of the answers that are not long polls: those in reach of the quickest.
/// P0 is left out if it can be, since its health checks are quick whatever the service does.
fn typical_time(answers: &[(usize, Seconds)]) -> Seconds {
    let has_others = answers.iter().any(|(tier, _)| *tier > 0);
    let of_work = answers.iter().filter(|(tier, _)| *tier > 0 || !has_others);
    let mut times: Vec<_> = of_work.map(|(_, time)| *time).collect();
    times.sort_by(f64::total_cmp);
    let (mut count, mut sum) = (0.0, 0.0);
    for time in times {
        if count > 0.0 && time > longest_wait(sum / count) {
            break;
        }
        (count, sum) = (count + 1.0, sum + time);
    }
    sum / count
}
