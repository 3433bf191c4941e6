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
pub const QUICK_TICK: Duration = Duration::from_millis(QUICK_TICK_MILLIS as u64);

/// The time in line that the law holds a service to, if a request takes `usual` with no queue.
pub fn held_time(usual: Seconds) -> Seconds {
    HELD_TIMES * usual + HELD_WAIT
}

/// The time in line at which `slowdown` reads 1. The aim is half of that, as for `queue`.
pub fn slow_time(usual: Seconds) -> Seconds {
    held_time(usual) / AIM_SHARE
}

// The loop.
tunables! {
    /// A tenfold spike queues nine ticks of work in each tick; shorter ticks cost the daemon CPU.
    TICK_MILLIS: Count = 20 in 10..=50;
    /// The tick while a spike may be starting,
    QUICK_TICK_MILLIS: Count = 4 in 2..=10;
    /// which is for this long at most. Within it a spike is told from a rise, or ticks matter no more.
    ALERT_TIME: Seconds = 0.2 in 0.1..=1.0;
    /// A closed gate must outlast a few late ticks, and leave most of its lease for a pinned restart.
    RENEWALS_PER_LEASE: Times = 10.0 in 2.0..=10.0;
    /// After this long with no observation, the law's decision is void.
    OBSERVATION_LIFETIME: Seconds = 1.0 in 0.2..=2.0;
    /// How long `shedding` stays on after a refusal, so that it does not flicker.
    SHEDDING_LINGERS: Seconds = 1.0 in 0.5..=5.0;
    /// How long shedding may leave a signal over its limit before that is worth a warning.
    RELIEF_EXPECTED: Seconds = 3.0 in 2.0..=30.0;
    /// Shedding that resumes within this long belongs to the same incident.
    EPISODE_GAP: Seconds = 10.0 in 2.0..=30.0;
    /// An incident's peak load is the mean over this long, so that one tick's burst is not it.
    PEAK_WINDOW: Seconds = 1.0 in 0.5..=10.0;
    /// Headroom goes by the load of about this long, so that it can be read as it changes.
    HEADROOM_MEMORY: Seconds = 2.0 in 1.0..=60.0;
    /// How long a mark, or the lack of one, is remembered. Marked traffic may be rare.
    MARK_MEMORY: Seconds = 600.0 in 60.0..=3600.0;
    /// A warning that comes back within this long is not logged again.
    WARNING_PAUSE: Seconds = 60.0 in 10.0..=600.0;
    /// Traffic must go unseen for this long before a service is called blind,
    BLIND_AFTER: Seconds = 3.0 in 1.0..=5.0;
    /// with this many connections if none has a request, which health checks alone do not reach.
    BLIND_CONNECTIONS: Requests = 60.0 in 20.0..=500.0;
    /// A proxy that takes this many connections and asks about no request has lost its snippet.
    UNASKED_CONNECTIONS: Requests = 60.0 in 20.0..=500.0;
    /// With more of its traffic untimed than this, the rest does not show a service's load.
    UNTIMED_SHARE: Share = 0.5 in 0.2..=0.9;
}

// Demand.
tunables! {
    /// Short enough to follow a spike.
    DEMAND_MEMORY: Seconds = 0.3 in 0.1..=1.0;
    /// In a slow service demand is sparse, and is averaged over this many response times.
    DEMAND_MEMORY_RESPONSES: Times = 4.0 in 1.0..=10.0;
    /// Arrivals this far from what was expected are a change, and replace the average,
    CHANGE_SIGMAS: Sigmas = 4.0 in 3.0..=6.0;
    /// unless the difference is under this share, which the average follows well enough.
    CHANGE_TOLERANCE: Share = 0.4 in 0.1..=0.6;
    /// The mix of tiers, ports and instant answers is averaged over this long.
    MIX_MEMORY: Seconds = 0.5 in 0.2..=2.0;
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
}

// Timed requests.
tunables! {
    /// Ports with a line of their own. Further ones share the last.
    MAX_LINES: Count = 8 in 2..=32;
    /// Later requests that must be answered before those they passed leave the line. Fewer may be chance.
    OVERTAKERS: Requests = 2.2 in 1.5..=8.0;
    /// They must be this much of the usual answers, or of those that arrived with them.
    PROMPT_SHARE: Share = 0.35 in 0.1..=0.5;
    /// An answer sooner than this may not have stood in line at all,
    INSTANT: Seconds = 0.003 in 0.001..=0.01;
    /// if the slower ones take this many times as long,
    INSTANT_RATIO: Times = 6.0 in 4.0..=16.0;
    /// With this many of them they are a class of their own, which uneven costs alone do not make,
    INSTANT_SHARE: Share = 0.25 in 0.2..=0.5;
    /// and any answer this many times quicker than is usual in line belongs to it.
    DELAYED_RATIO: Times = 2.5 in 2.0..=6.0;
    /// and are this much of all answers,
    SLOW_SHARE: Share = 0.05 in 0.01..=0.2;
    /// among this many,
    KINDS_SAMPLE: Requests = 500.0 in 100.0..=5000.0;
    /// not counting those that take this long, which may be long polls.
    LONG_POLL: Seconds = 1.0 in 0.5..=5.0;
    /// A request whose pieces come over longer than this waits for its client, not for the server.
    UPLOAD_TIME: Seconds = 0.05 in 0.01..=0.2;
    /// The time in line to aim for is this many usual ones, which keeps every worker busy,
    HELD_TIMES: Times = 1.5 in 1.2..=2.0;
    /// and this much more, since nothing can be steered faster than a tick.
    HELD_WAIT: Seconds = 0.01 in 0.005..=0.025;
    /// A request is late once it has waited this much of the way from the usual time to that.
    LATE_SHARE: Share = 0.5 in 0.3..=1.0;
    /// The time in line at which `slowdown` reads 1 while nothing is usual yet.
    SLOW_WITHOUT_USUAL: Seconds = 1.0 in 0.5..=10.0;
    /// What is usual is learnt from periods of at least this long,
    USUAL_PERIOD: Seconds = 0.25 in 0.1..=1.0;
    /// and this many requests.
    USUAL_SAMPLE: Requests = 8.0 in 4.0..=32.0;
    /// The usual time is the lower quartile of this many, so that a long backlog does not become it.
    USUAL_PERIODS: Count = 240 in 40..=1000;
    /// The usual rate of answers follows the load over this long,
    USUAL_RATE_MEMORY: Seconds = 2.0 in 1.0..=10.0;
    /// and the spread of their times, which takes more to measure, over this long.
    USUAL_SPREAD_MEMORY: Seconds = 20.0 in 5.0..=120.0;
    /// The squared variation of costs until it is measured: that of exponential ones.
    ASSUMED_UNEVENNESS: Times = 1.0 in 0.0..=2.0;
    /// The most that counts. Beyond it a few stragglers would put off every decision.
    GREATEST_UNEVENNESS: Times = 3.0 in 1.0..=10.0;
    /// A tier's cost is averaged over this many requests,
    COST_SAMPLE: Requests = 200.0 in 50.0..=1000.0;
    /// known after this many,
    LEAST_COST_SAMPLE: Requests = 5.0 in 3.0..=20.0;
    /// and taken this much nearer to the others' than it seems.
    COST_SIGMAS: Sigmas = 2.0 in 1.0..=4.0;
    /// A smaller ratio of costs is left to the control loop.
    TELLING_COST: Times = 1.5 in 1.2..=3.0;
    /// The highest ratio charged. What takes longer is a long poll.
    GREATEST_COST: Times = 16.0 in 4.0..=64.0;
    /// How requests slow each other down is learnt from this many,
    CROWDING_SAMPLE: Requests = 2000.0 in 500.0..=10000.0;
    /// and counts once it is this certain, and half as certain from each to the next.
    CROWDING_SIGMAS: Sigmas = 5.0 in 4.0..=8.0;
    /// A listener that gets nowhere for this long, while others do, is stuck,
    STUCK_AFTER: Seconds = 0.5 in 0.2..=0.9;
    /// if its queue is this many times the shortest on its port.
    STUCK_RATIO: Times = 4.0 in 2.0..=16.0;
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
    /// How far back a backlog is judged: long enough to see a slow service a fifth over capacity.
    HISTORY: Seconds = 30.0 in 15.0..=120.0;
    /// Its totals are kept at intervals of up to this share of their age.
    HISTORY_STEP: Share = 0.3 in 0.1..=0.5;
    /// By how much demand must exceed throughput, for it not to be chance. It is tested on every tick.
    SURGE_SIGMAS: Sigmas = 4.0 in 3.0..=6.0;
    /// An excess of this many even requests is no chance either: a queue at 90% load gets that long
    /// once in three thousand times.
    TELLING_BACKLOG: Requests = 40.0 in 16.0..=128.0;
    /// Each half of a window must have this share of the excess, so that a stall or a burst is none.
    HALF_SHARE: Share = 0.2 in 0.1..=0.4;
    /// Answers that it takes to show that a service is working steadily.
    STEADY_SAMPLE: Requests = 8.0 in 4.0..=32.0;
    /// Two counts are alike if they differ by less than this,
    STEADY_SIGMAS: Sigmas = 2.0 in 1.0..=3.0;
    /// or than this share of their sum.
    STEADY_SHARE: Share = 0.15 in 0.05..=0.3;
    /// Demand this many times what the service delivers and ever has is a spike, whatever else is wrong,
    SPIKE: Times = 2.0 in 1.5..=4.0;
    /// once this many answers have come late or not at all,
    MISSING_ANSWERS: Requests = 12.0 in 8.0..=24.0;
    /// or half as many at this many times.
    STEEP_SPIKE: Times = 5.0 in 4.0..=8.0;
    /// Demand must be this many times proven throughput to be a surge, since that is an underestimate.
    SURGE: Times = 1.2 in 1.1..=1.5;
    /// A surge must have queued this much work. Less does no harm.
    SURGE_WAIT: Seconds = 0.12 in 0.05..=0.3;
    /// With no surge, a backlog must grow for this long, which a hiccup of the host does not last,
    PATIENCE: Seconds = 1.0 in 0.5..=3.0;
    /// and for this many response times,
    PATIENCE_RESPONSES: Times = 3.0 in 2.0..=10.0;
    /// and hold this much work, at which clients are soon lost,
    HARMFUL_WAIT: Seconds = 0.4 in 0.2..=1.0;
    /// or have grown for this long.
    LONG_PATIENCE: Seconds = 4.0 in 2.0..=10.0;
    /// A queue that does not grow must stand for this long,
    STANDING_PATIENCE: Seconds = 1.5 in 1.0..=5.0;
    /// with demand at this much of throughput,
    STANDING_SHARE: Share = 0.97 in 0.95..=1.0;
    /// and after a stall for this many requests, which tell that share from nine tenths.
    DRAIN_SAMPLE: Requests = 4000.0 in 2000.0..=20000.0;
    /// A backlog of which nothing is served for this long is stalled,
    STALL: Seconds = 0.3 in 0.1..=1.0;
    /// or for this many response times.
    STALL_RESPONSES: Times = 3.0 in 2.0..=10.0;
    /// A stall longer than any pause or reload may be a server that works only for clients who left,
    LONGEST_STALL: Seconds = 12.0 in 6.0..=14.0;
    /// if this many give up for each that is answered.
    COLLAPSE_RATIO: Times = 8.0 in 4.0..=32.0;
    /// Throughput counts as proven this far below what was measured,
    PROOF_SIGMAS: Sigmas = 2.0 in 1.0..=4.0;
    /// and fades over this long, so that a lull does not make the usual load a surge.
    PROOF_MEMORY: Seconds = 120.0 in 30.0..=3600.0;
    /// It is void once requests usually take this many times as long.
    STALE_PROOF: Times = 3.0 in 2.0..=10.0;
    /// How much faster patience returns than it runs out. A brief dip must not reset it.
    PATIENCE_RECOVERY: Times = 2.0 in 1.0..=10.0;
    /// The patience for a signal with no backlog to tell a surge by.
    LEVEL_PATIENCE: Seconds = 0.2 in 0.1..=1.0;
    /// Demand within this much of proven throughput fits, and needs no metering.
    FITTING_DEMAND: Share = 0.9 in 0.7..=1.0;
    /// So must its mean over this long. A lull in a tenfold spike may then last over twice as long.
    LULL_MEMORY: Seconds = 0.25 in 0.1..=0.5;
    /// While engaged, throughput is trusted for between one and two of these after it was last seen.
    PROOF_LIFETIME: Seconds = 1.0 in 0.5..=10.0;
    /// How long after a restart demand is known well enough to take over from the old gate.
    RESUME_TIME: Seconds = 0.15 in 0.1..=0.5;
    /// How long within the limit with nothing refused before the law lets go.
    RELEASE_AFTER: Seconds = 1.0 in 0.5..=2.0;
    /// Refusals at a rate this far above demand are a chance burst's, and do not keep it engaged.
    BINDING_RATE: Times = 2.0 in 1.2..=4.0;
    /// Admitting less than this much of the best throughput is a deep cut, whose effect must show
    DEEP_CUT: Share = 0.6 in 0.4..=0.7;
    /// within this long,
    EFFECT_TIME: Seconds = 0.4 in 0.2..=2.0;
    /// or for any cut, and where requests are not timed, within this long,
    LONG_EFFECT_TIME: Seconds = 2.0 in 1.5..=10.0;
    /// as a change of this share.
    STILL_SHARE: Share = 0.1 in 0.05..=0.3;
    /// If it does not, and throughput falls to this much of the best, requests have become slower
    FALLEN_SHARE: Share = 0.75 in 0.6..=0.9;
    /// by themselves. That is assumed for about this long.
    REBASE_MEMORY: Seconds = 60.0 in 10.0..=600.0;
    /// Whether answers have become late is judged over this long, like the CPU's last interval.
    LATENESS_MEMORY: Seconds = 0.1 in 0.05..=0.5;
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
    /// As it engages, the law cuts hard for this long, to work off what the spike has queued.
    FIRST_CUT: Seconds = 0.18 in 0.1..=1.0;
    /// After that it cuts by this much of capacity at most, so that the rate is steady,
    GENTLE_CUT: Share = 0.14 in 0.1..=0.5;
    /// if what is left takes no longer than this to drain. A deeper backlog is worked off at once.
    GENTLE_WAIT: Seconds = 0.22 in 0.0..=0.3;
    /// Tiers that fit are spared while the backlog takes no longer than this to drain,
    BEARABLE_WAIT: Seconds = 0.7 in 0.3..=2.0;
    /// or than this many response times,
    BEARABLE_RESPONSES: Times = 7.0 in 3.0..=20.0;
    /// and then help to work it off over this many horizons.
    ASSURED_HORIZONS: Times = 4.0 in 2.0..=12.0;
    /// Capacity is averaged over this many departures, for an error of a tenth,
    CAPACITY_SAMPLE: Requests = 100.0 in 25.0..=400.0;
    /// but over no less than this, which is a few of the scheduler's hiccups,
    SHORTEST_MEMORY: Seconds = 0.25 in 0.1..=0.5;
    /// and no more than this, to follow a change of cost.
    LONGEST_MEMORY: Seconds = 0.6 in 0.5..=2.0;
    /// The estimate that the law engages with counts for this long's measurement.
    FIRST_MEMORY: Seconds = 0.1 in 0.05..=0.25;
    /// In a slow service it may be this many response times.
    MEMORY_RESPONSES: Times = 5.0 in 2.0..=10.0;
    /// The same while nothing is served: that may be a stall, which says nothing of capacity.
    STALLED_MEMORY: Seconds = 2.0 in 1.0..=10.0;
    /// The same where there is no backlog to count by.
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

// The adaptive law: the ceiling.
tunables! {
    /// The ceiling is this many times the capacity that was measured, and the proven throughput,
    CEILING_MARGIN: Times = 2.0 in 1.5..=4.0;
    /// or this many times a bound from calm traffic, which errs on the high side already.
    BOUND_MARGIN: Times = 1.25 in 1.1..=2.0;
    /// If only an accept queue bounds that, it also leaves room for the load to rise this many times.
    CEILING_RISE: Times = 12.0 in 10.0..=30.0;
    /// This much work may arrive at once, which is half of what clients commonly wait,
    CEILING_BURST: Seconds = 0.5 in 0.2..=0.6;
    /// or this many response times' worth,
    CEILING_RESPONSES: Times = 4.0 in 2.0..=6.0;
    /// or this many requests,
    LEAST_BURST: Requests = 32.0 in 16.0..=64.0;
    /// and this share more for each tier above P3.
    CEILING_LEAD: Share = 0.12 in 0.05..=0.5;
    /// How long a measured capacity is trusted.
    CAPACITY_LIFETIME: Seconds = 3600.0 in 60.0..=86400.0;
    /// It is dropped once the service has delivered this many times as much, which is beyond its error.
    BEATEN: Times = 1.25 in 1.1..=2.0;
    /// A queue seen for this share of the time bounds capacity,
    BUSY_SHARE: Share = 0.05 in 0.02..=0.3;
    /// if that adds up to this long.
    BUSY_TIME: Seconds = 0.2 in 0.1..=2.0;
}

// The adaptive law: spending the rate.
tunables! {
    /// Below this, only P0 is admitted.
    LEAST_RATE: PerSecond = 1.0 in 0.5..=5.0;
    /// A tier stays until those above ask for this much of the rate; till then the bucket decides.
    KEEP_MARGIN: Times = 1.5 in 1.1..=3.0;
    /// With `fair-share`, how far a quiet source may overdraw beyond a heavy one, in a tier's leads.
    QUIET_LEAD: Times = 2.0 in 1.0..=4.0;
    /// Timing and the gate disagree on up to this share of requests without any being unjudged.
    UNJUDGED_SHARE: Share = 0.2 in 0.1..=0.4;
    /// How long `status` goes on saying that a connection was untracked.
    UNTRACKED_MEMORY: Seconds = 60.0 in 10.0..=600.0;
    /// Tokens that a tier may take beyond the next lower one: enough for its chance bursts,
    TIER_LEAD: Requests = 12.0 in 4.0..=32.0;
    /// but no more than this long's worth, for P0 waits behind them.
    LONGEST_LEAD: Seconds = 0.5 in 0.1..=1.0;
    /// The share of that which the lowest tier gets while it fits, and is metered only in case of a lull.
    FITTING_LEAD: Share = 0.5 in 0.2..=0.8;
    /// The bucket's clock moves in steps, so even the lowest tier's burst must cover this many.
    BURST_CLOCK_STEPS: Times = 2.0 in 1.0..=4.0;
    /// The part of that burst left to P3's retransmissions, so that first attempts go before them.
    RETRY_BURST: Share = 0.25 in 0.0..=0.9;
}

// Eviction.
tunables! {
    /// Overload that must add up before the first connection is closed. A burst ends sooner.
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
