//! Every number that the engine's behaviour depends on.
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
/// Standard deviations of what chance would give.
pub type Sigmas = f64;
pub type Count = usize;

macro_rules! tunables {
    ($($(#[doc = $reason:literal])+ $name:ident: $unit:ty = $value:literal in $low:literal..=$high:literal;)+) => {$(
        $(#[doc = $reason])+
        #[doc = concat!("\n\nRange: ", $low, " to ", $high, ".")]
        pub const $name: $unit = $value;
        const _: () = assert!($low <= $name && $name <= $high);
    )+};
}

pub const TICK: Duration = Duration::from_millis(TICK_MILLIS as u64);

// The loop.
tunables! {
    /// A tenfold spike queues nine ticks of work in each tick; shorter ticks cost the daemon CPU.
    TICK_MILLIS: Count = 20 in 10..=50;
    /// A closed gate must outlast a few late ticks.
    RENEWALS_PER_LEASE: Times = 4.0 in 2.0..=10.0;
    /// After this long with no observation, the law's decision is void.
    OBSERVATION_LIFETIME: Seconds = 1.0 in 0.2..=2.0;
    /// How long `shedding` stays on after a refusal, so that it does not flicker.
    SHEDDING_LINGERS: Seconds = 1.0 in 0.5..=5.0;
    /// How long shedding may leave a signal over its limit before that is worth a warning.
    RELIEF_EXPECTED: Seconds = 3.0 in 2.0..=30.0;
    /// How long a mark, or the lack of one, is remembered. Marked traffic may be rare.
    MARK_MEMORY: Seconds = 600.0 in 60.0..=3600.0;
}

// Demand.
tunables! {
    /// Short enough to follow a spike.
    DEMAND_MEMORY: Seconds = 0.3 in 0.1..=1.0;
    /// Long enough to see past chance.
    STEADY_MEMORY: Seconds = 1.0 in 0.5..=5.0;
    /// Handshakes that it takes to know what share of them completes.
    COMPLETION_SAMPLE: Requests = 30.0 in 10.0..=100.0;
    /// That share is averaged over this long, to follow a flood's start.
    COMPLETION_MEMORY: Seconds = 0.3 in 0.1..=1.0;
    /// Or over this long while there are too few handshakes.
    SPARSE_COMPLETION_MEMORY: Seconds = 3.0 in 1.0..=10.0;
}

// Queues and resources.
tunables! {
    /// Ticks of arrivals kept to date the head of a queue: longer than any client waits.
    ARRIVAL_HISTORY: Count = 512 in 128..=2048;
    /// A queue this full may overflow between two looks, and the kernel then drops P0 too.
    NEARLY_FULL: Share = 0.75 in 0.5..=0.95;
    /// Intervals in a CPU reading. `/proc/stat` counts in steps of 10 ms, too coarse for just one.
    CPU_INTERVALS: Count = 3 in 2..=10;
    /// How long a CPU reading outlives counters that stand still or go backwards.
    CPU_STALE: Seconds = 2.0 in 1.0..=10.0;
    /// The share of its limit at which the CPU counts as used up, allowing for those steps.
    CPU_EXHAUSTED: Share = 0.89 in 0.8..=1.0;
    /// How much of the work on its CPUs must be the service's own for it to be the bottleneck.
    CPU_OWN_SHARE: Share = 0.8 in 0.5..=0.95;
    /// Readings in a stall share. The kernel's own averages span ten seconds, too slow to act on.
    STALL_READINGS: Count = 6 in 4..=20;
    /// One look at the run queue is chance, so each counts for this much.
    RUN_QUEUE_WEIGHT: Share = 0.5 in 0.1..=1.0;
}

// Probing connections.
tunables! {
    /// New connections probed at a time, which bounds a tick's cost.
    MAX_PROBED: Count = 48 in 16..=128;
    /// A connection is given up on at this age, when its client has too.
    MAX_PROBED_AGE: Seconds = 30.0 in 5.0..=120.0;
    /// A connection is probed this often within its age: an old one's wait is known well enough.
    PROBES_PER_AGE: Times = 16.0 in 4.0..=64.0;
    /// How many connections that moved on decide where the front of the line is. One may be chance.
    PASSERS: Count = 5 in 3..=15;
    /// How much less readily two probed connections merge if they are at different stages.
    UNLIKE_MERGE_COST: Times = 4.0 in 1.0..=16.0;
    /// A served connection younger than this may ask again before a census finds it.
    SETTLED_AGE: Seconds = 0.5 in 0.25..=2.0;
    /// Connections that have asked nothing for this long are idle, and are probed less often.
    IDLE_AFTER: Seconds = 1.0 in 0.5..=5.0;
    /// They are probed this often within their idle time. A request is still timed from its arrival.
    PROBES_PER_IDLE_TIME: Times = 4.0 in 2.0..=16.0;
    /// But at least this often, so that a request on one is not missed for long.
    LONGEST_PROBE_GAP: Seconds = 1.0 in 0.1..=2.0;
    /// How long a finished request counts in the `latency` percentile.
    LATENCY_WINDOW: Seconds = 1.0 in 0.5..=10.0;
    /// The most that do, which bounds the sort.
    LATENCY_SAMPLE: Count = 1024 in 256..=4096;
}

// The ladder.
tunables! {
    /// Ticks over which the queue must stand, so that a chance burst takes no tier away.
    STANDING_TICKS: Count = 5 in 2..=25;
}

// The adaptive law: engaging and letting go.
tunables! {
    /// A backlog shorter than this is chance, however long it waits.
    LEAST_BACKLOG: Requests = 4.0 in 2.0..=16.0;
    /// By how much arrivals must exceed capacity to count as a surge.
    SURGE_SIGMAS: Sigmas = 4.0 in 3.0..=6.0;
    /// A surge must also have queued this much more than is aimed for.
    SURGE_WAIT: Seconds = 0.05 in 0.02..=0.2;
    /// How long over a limit counts as overload without a surge. A short stall ends sooner.
    PATIENCE: Seconds = 1.0 in 0.5..=5.0;
    /// How much faster patience returns than it runs out. A brief dip must not reset it.
    PATIENCE_RECOVERY: Times = 2.0 in 1.0..=10.0;
    /// The patience for a signal with no backlog to tell a surge by.
    LEVEL_PATIENCE: Seconds = 0.2 in 0.1..=1.0;
    /// Chance makes short backlogs in a slow service, so a standing one must be this long,
    TELLING_BACKLOG: Requests = 32.0 in 16.0..=256.0;
    /// or take this long to drain,
    TELLING_WAIT: Seconds = 0.5 in 0.2..=2.0;
    /// or have lasted this long.
    TELLING_AGE: Seconds = 5.0 in 2.0..=30.0;
    /// Old ticks of a backlog fade, or one that never empties would dilute every surge.
    EPISODE_MEMORY: Seconds = 2.0 in 1.0..=10.0;
    /// The backlog's trend is averaged over this long, to see past single ticks.
    TREND_MEMORY: Seconds = 0.2 in 0.1..=1.0;
    /// A backlog that its trend empties within this long needs no help.
    DRAINS_WITHIN: Seconds = 3.0 in 1.0..=10.0;
    /// Nor does one whose service is asked for less than this much of what it delivers.
    DRAINING_DEMAND: Share = 0.85 in 0.5..=1.0;
    /// Demand within this much of proven throughput fits, and needs no metering.
    FITTING_DEMAND: Share = 0.9 in 0.7..=1.0;
    /// Throughput is trusted for between one and two of these after it was last seen.
    PROOF_LIFETIME: Seconds = 1.0 in 0.5..=10.0;
    /// How long within the limit with nothing refused before the law lets go.
    RELEASE_AFTER: Seconds = 1.0 in 0.5..=2.0;
    /// Refusals at a rate this far above demand are a chance burst's, and do not keep it engaged.
    BINDING_RATE: Times = 2.0 in 1.2..=4.0;
    /// How much longer than usual requests wait before an exhausted resource is overload.
    RESOURCE_WAIT: Seconds = 0.1 in 0.05..=0.5;
    /// The usual wait is learnt over this long,
    USUAL_WAIT_MEMORY: Seconds = 2.0 in 1.0..=30.0;
    /// and only below this pressure, so that the start of an overload does not count.
    USUAL_PRESSURE: Share = 0.9 in 0.5..=1.0;
}

// The adaptive law: holding.
tunables! {
    /// The part of a signal's limit to aim for, which leaves the rest for swings.
    AIM_SHARE: Share = 0.5 in 0.2..=0.8;
    /// The least backlog to aim for, so that the service does not run dry between ticks.
    LEAST_AIM: Requests = 3.0 in 1.0..=8.0;
    /// The most of a kernel queue to aim for, so that a tick's burst still fits.
    ROOM_SHARE: Share = 0.33 in 0.1..=0.5;
    /// The time in which a backlog is steered to its aim: several round trips, or it would oscillate.
    HORIZON: Seconds = 0.25 in 0.1..=1.0;
    /// And at least this many of the waits aimed for, which delay the effect likewise.
    HORIZON_WAITS: Times = 2.0 in 1.5..=5.0;
    /// The time over which tiers that fit help to work off a deep backlog: slowly, to spare them.
    ASSURED_HORIZON: Seconds = 3.0 in 1.0..=10.0;
    /// Capacity is averaged over this many departures, for an error of a tenth,
    CAPACITY_SAMPLE: Requests = 100.0 in 25.0..=400.0;
    /// but over no less than this, which is a few of the scheduler's hiccups,
    SHORTEST_MEMORY: Seconds = 0.25 in 0.1..=0.5;
    /// and no more than this, to follow a change of cost.
    LONGEST_MEMORY: Seconds = 0.6 in 0.5..=2.0;
    /// The same where there is no backlog to count by, or the count is in doubt.
    LEVEL_MEMORY: Seconds = 0.5 in 0.2..=2.0;
    /// With this much of the aim queued, the service is the bottleneck and its rate is its capacity.
    BUSY_FILL: Share = 0.3 in 0.1..=0.8;
    /// How long a backlog's running dry is remembered.
    DRY_MEMORY: Seconds = 2.0 in 1.0..=10.0;
    /// Uneven requests make a backlog swing. The aim doubles once it is dry this much of the time.
    DOUBLING_DRY_SHARE: Share = 0.25 in 0.05..=0.5;
    /// With no backlog, the estimate grows by this much of itself: gently, since it may be right,
    FIRST_GROWTH: PerSecond = 0.2 in 0.05..=1.0;
    /// by this much more for each second that no backlog forms,
    GROWTH_RISE: PerSecond = 4.0 in 1.0..=10.0;
    /// and by this much at most, which overshoots by a tenth in two ticks.
    FASTEST_GROWTH: PerSecond = 3.0 in 1.0..=5.0;
    /// Growth ends this far above demand, where it can show nothing more.
    GROWTH_LIMIT: Times = 3.0 in 2.0..=10.0;
    /// Connections that are let in to test an inferred backlog, and where growth starts.
    TRICKLE: PerSecond = 3.0 in 1.0..=10.0;
    /// Or from this much of proven throughput, if that is more.
    FLOOR_SHARE: Share = 0.02 in 0.01..=0.2;
    /// For a signal with no backlog, the rate moves by this much of capacity for each 1 of pressure.
    LEVEL_GAIN: Share = 0.5 in 0.1..=1.0;
    /// Such a signal leaves the service room to spare at this pressure,
    LEVEL_SLACK: Share = 0.5 in 0.2..=0.9;
    /// and this much of capacity then needs no metering.
    LEVEL_ASSURED: Share = 0.8 in 0.5..=1.0;
    /// The `latency` percentile is steered to this much of its limit, by trimming the aim,
    LATENCY_TARGET: Share = 0.85 in 0.5..=1.0;
    /// over this long, since the percentile lags by its window,
    LATENCY_TRIM_TIME: Seconds = 1.5 in 1.0..=5.0;
    /// by no more than this factor in that time,
    LATENCY_TRIM: Times = 1.5 in 1.1..=2.0;
    /// only while the backlog is within this much of its aim,
    ON_TARGET: Share = 0.5 in 0.2..=0.8;
    /// and to no nearer than this to none or all of the limit.
    LATENCY_MARGIN: Share = 0.05 in 0.01..=0.2;
}

// The adaptive law: spending the rate.
tunables! {
    /// Below this, only P0 is admitted.
    LEAST_RATE: PerSecond = 1.0 in 0.5..=5.0;
    /// A tier stays until those above ask for this much of the rate; till then the bucket decides.
    KEEP_MARGIN: Times = 1.5 in 1.1..=3.0;
    /// Tokens that a tier may take beyond the next lower one: enough for its chance bursts,
    TIER_LEAD: Requests = 12.0 in 4.0..=32.0;
    /// but no more than this long's worth, for P0 waits behind them.
    LONGEST_LEAD: Seconds = 0.5 in 0.1..=1.0;
    /// The bucket's clock moves in steps, so even the lowest tier's burst must cover this many.
    BURST_CLOCK_STEPS: Times = 2.0 in 1.0..=4.0;
    /// The part of that burst left to P3's retransmissions, so that first attempts go before them.
    RETRY_BURST: Share = 0.25 in 0.0..=0.9;
}

// Eviction.
tunables! {
    /// Strain that must add up before the first connection is closed. A burst ends sooner.
    EVICTION_PATIENCE: Seconds = 0.4 in 0.2..=5.0;
    /// The time between rounds, in which the last one's effect shows.
    EVICTION_ROUND: Seconds = 0.1 in 0.05..=1.0;
    /// What a round closes of what the tier had at first: all of it within a second.
    EVICTION_SHARE: Share = 0.1 in 0.01..=0.5;
    /// Strain with nothing left to close, after which higher tiers may be refused.
    EVICTION_EXHAUSTED: Seconds = 0.8 in 0.5..=5.0;
    /// After a round the tier's new connections are refused for this long, or they would undo it.
    EMBARGO: Seconds = 1.0 in 0.5..=10.0;
    /// Then they are let back in at this rate,
    FIRST_RETURNS: PerSecond = 2.0 in 1.0..=10.0;
    /// which doubles at this interval, slowly enough for strain to show,
    RETURNS_DOUBLE: Seconds = 2.0 in 1.0..=10.0;
    /// until none has been refused for this long.
    ALL_BACK: Seconds = 3.0 in 1.0..=30.0;
}
