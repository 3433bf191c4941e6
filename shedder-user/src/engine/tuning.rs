//! The numbers that shape the adaptive law.
//!
//! None is a setting: each must hold for any service. The type is the unit, the range is where the
//! reason given still applies, and a value outside it does not compile.

use std::time::Duration;

pub type Seconds = f64;
pub type PerSecond = f64;
/// Requests, or connections where each brings one.
pub type Requests = f64;
/// A part of a whole, from 0 to 1.
pub type Share = f64;
/// A plain multiplier.
pub type Times = f64;
/// Minus the natural logarithm of a chance.
pub type Nats = f64;

macro_rules! tunables {
    ($($(#[doc = $reason:literal])+ $name:ident: $unit:ty = $value:literal in $low:literal..=$high:literal;)+) => {$(
        $(#[doc = $reason])+
        #[doc = concat!("\n\nRange: ", $low, " to ", $high, ".")]
        pub const $name: $unit = $value;
        const _: () = assert!($low <= $name && $name <= $high);
    )+};
}

/// A tenfold spike queues nine ticks of work in each tick; shorter ticks cost the daemon CPU.
pub const TICK: Duration = Duration::from_millis(20);
/// The tick while a service is calm. The kernel says at once if its requests pile up.
pub const CALM_TICK: Duration = Duration::from_millis(250);
/// How often CPU time and stalls are read, and how often while every service is calm.
pub const RESOURCES_TICK: Duration = Duration::from_millis(100);
pub const CALM_RESOURCES_TICK: Duration = Duration::from_millis(500);
/// The tick while a spike may be starting.
pub const QUICK_TICK: Duration = Duration::from_millis(4);

/// `max-wait` where it is not set, if a request takes `usual` with no queue.
pub fn default_max_wait(usual: Seconds) -> Seconds {
    (4.0 * usual).max(1.0)
}

/// The time that a request takes when `slowdown` reads 1.
pub fn slow_time(usual: Seconds) -> Seconds {
    3.0 * usual + 0.02
}

tunables! {
    // Measuring.
    /// What is usual is learnt over this long: longer than a spike takes to build, shorter than a day's drift.
    BASELINE_WINDOW: Seconds = 60.0 in 30.0..=300.0;
    /// A rate is taken from this many requests, which gives it to within a quarter,
    RATE_SAMPLE: Requests = 16.0 in 8.0..=64.0;
    /// over no less than this. It is also the least time in which a queue is corrected.
    HORIZON: Seconds = 0.25 in 0.1..=0.5;
    /// No average is longer, however few the requests.
    LONGEST_AVERAGE: Seconds = 3.0 in 1.0..=10.0;
    /// A backlog's trend is judged over at least this long.
    TREND_WINDOW: Seconds = 1.0 in 0.5..=2.0;
    /// A count that is this many standard deviations out is no chance.
    SIGMAS: Times = 2.0 in 1.0..=4.0;
    /// Rates that differ by less are alike, however many requests they come from.
    ALIKE_SHARE: Share = 0.15 in 0.05..=0.3;
    /// Fewer requests are no queue, and fewer answers no evidence.
    FEW: Requests = 3.0 in 2.0..=6.0;
    /// An answer that comes within this long did no work: a health check, or a static file.
    INSTANT: Seconds = 0.003 in 0.001..=0.01;
    /// At least this share of the requests is taken to stand in line.
    LEAST_LINE_SHARE: Share = 0.05 in 0.01..=0.1;
    /// A pause or a restart is over within this long.
    LONGEST_STALL: Seconds = 12.0 in 5.0..=30.0;

    // Evidence.
    /// A tier surges when it asks this many times what it used to,
    SURGE: Times = 1.5 in 1.2..=3.0;
    /// by this many requests in all.
    SURGE_EVIDENCE: Requests = 8.0 in 4.0..=16.0;
    /// So many times what a service manages is beyond any error in that figure.
    SPIKE: Times = 2.0 in 1.5..=4.0;
    /// So many times is beyond what long polls can explain.
    STEEP: Times = 6.0 in 3.0..=12.0;
    /// A wait that is this surprising is no cause for worry. A usual request brings 1.
    SURPRISE_ALLOWED: Nats = 1.5 in 1.1..=3.0;
    /// Requests are late, or starve, once their surprise adds up to this.
    LATE_EVIDENCE: Nats = 8.0 in 4.0..=16.0;
    /// A request that later ones have overtaken starves, once its wait for them is more surprising than this.
    STARVED_SURPRISE: Nats = 2.5 in 1.0..=5.0;
    /// What each request that ends takes off that evidence.
    STARVATION_ALLOWED: Nats = 0.35 in 0.1..=1.0;
    /// For how long starvation, long polls and a short queue are remembered.
    EVIDENCE_WINDOW: Seconds = 10.0 in 5.0..=30.0;
    /// No tier is charged more than this many times the cheapest.
    GREATEST_COST: Times = 16.0 in 4.0..=32.0;

    // Engaging.
    /// The law engages at this share of `max-wait`, so that the wait peaks within it.
    TRIGGER_SHARE: Share = 0.67 in 0.3..=1.0;
    /// A service is not calm once its wait is this share of `max-wait`.
    CALM_SHARE: Share = 0.1 in 0.05..=0.2;
    /// A wait of this share of the one that engages bears out a suspicion.
    TELLING_SHARE: Share = 0.5 in 0.25..=1.0;
    /// A queue that has used this share of its room, or of the wait that engages the law, is about to lose requests.
    NEARLY_FULL: Share = 0.75 in 0.5..=0.9;
    /// Until more has been seen, a service is taken to manage this many times the most that it has done.
    /// One that does so has beaten its measured capacity.
    BEATEN: Times = 1.25 in 1.1..=2.5;

    // Limiting.
    /// The wait is held at this share of a `queue` or `latency` limit,
    TARGET_SHARE: Share = 0.5 in 0.25..=1.0;
    /// or the time in the server at this share of what `slowdown` allows,
    SLOWDOWN_TARGET: Share = 0.67 in 0.4..=1.0;
    /// or the queue at this share of its room.
    ROOM_SHARE: Share = 0.33 in 0.15..=0.66;
    /// With less than this share of the target queue, the service is not the bottleneck.
    BUSY_SHARE: Share = 0.3 in 0.15..=0.6;
    /// The estimate of capacity then grows by this share in each horizon.
    GROWTH: Share = 0.35 in 0.15..=0.7;
    /// Tiers that together ask less than this share of capacity are not metered.
    FITTING_SHARE: Share = 0.9 in 0.45..=1.0;
    /// Delivering less than this share of its best, with answers still late, a service has been cut in vain.
    FALLEN_SHARE: Share = 0.75 in 0.35..=0.9;
    /// The law lets go when it has refused nothing for this long.
    RELEASE_DELAY: Seconds = 0.5 in 0.25..=2.0;
    /// What a signal with no backlog takes off the rate, for each unit of pressure over its limit.
    LEVEL_GAIN: Share = 0.5 in 0.25..=1.0;
    /// Less is no rate to meter by.
    LEAST_RATE: PerSecond = 1.0 in 0.5..=2.0;
    /// A tier may draw this many more tokens than the next, so that its bursts are not refused.
    TIER_LEAD: Requests = 12.0 in 6.0..=24.0;
    /// With `shed = "auto"`, requests are held once refused tiers have asked over open connections for this long.
    HOLD_DELAY: Seconds = 0.03 in 0.02..=0.2;

    // The ceiling.
    /// It lets in at once at least what a few browsers open together.
    LEAST_BURST: Requests = 24.0 in 12.0..=48.0;
    /// A measured capacity is forgotten after this long.
    CAPACITY_LIFETIME: Seconds = 3600.0 in 600.0..=7200.0;
}
