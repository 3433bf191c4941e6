//! The figures of one trial. A time that never came is infinite.

use std::{fmt, ops::Range, time::Duration};

use lab::{
    load::{Record, Reply},
    millis,
};
use shedder_common::Tier;

use super::{
    cases::{Case, Incident, Traffic},
    plan::Plan,
    timeline::Timeline,
};

/// How far from its final value the admitted rate may be, once settled.
const SETTLED_WITHIN: f64 = 0.2;
/// Standard deviations of a Poisson count that must fit within that.
const NOISE_MARGIN: f64 = 3.5;
/// Service is back only if no request failed for this long at the end.
const CLEAN_ENDING: Duration = millis(500);
/// A client whose p99 is further behind its schedule distorts the figures.
const TOLERATED_LAG: Duration = millis(20);

/// Shares are percentages, and times milliseconds.
pub struct Outcome {
    /// Of capacity.
    pub goodput: f64,
    pub served: [f64; 4],
    /// Of first attempts: during an overload, or else in the whole trial.
    pub refused: f64,
    pub p0_p99: f64,
    pub calm_p0_p99: f64,
    pub p0_from_onset: f64,
    pub settled_after: f64,
    /// `None` where no calm follows the event.
    pub back_after: Option<f64>,
    /// With a daemon that starts late: from the end of the backlog that it found, until P0 is served.
    pub recovered_after: Option<f64>,
    /// From the first traffic.
    pub blind_after: Option<Duration>,
    /// Answers that were neither good nor a 503 with both headers.
    pub odd_replies: usize,
    pub is_consistent: bool,
    pub steal: f64,
    pub notes: Vec<String>,
}

impl Outcome {
    pub fn of(case: &Case, plan: &Plan, timeline: &Timeline) -> Self {
        let records = &timeline.records;
        let (event, goodput) = (&plan.event, goodput(case, plan, timeline));
        let served = |window: &Range<Duration>| {
            records.by_tier(window.clone()).map(|tier| 100.0 * tier.share())
        };
        let judged = if case.is_overload() { event.clone() } else { Duration::ZERO..Duration::MAX };
        // A collapsed server's rate of connections is steady too.
        let is_held = case.is_overload() && goodput >= 50.0;
        Self {
            goodput,
            served: served(&plan.measured),
            refused: 100.0 * timeline.counts(judged).refused_share(),
            p0_p99: records.p0_p99_millis(plan.measured.clone()),
            calm_p0_p99: records
                .p0_p99_millis(Duration::ZERO..event.start - case.server.cost.min(millis(100))),
            p0_from_onset: served(event)[0],
            settled_after: if is_held {
                settled_after(case, event, timeline)
            } else {
                f64::INFINITY
            },
            back_after: plan
                .tail
                .map(|tail| back_after(records.0.iter(), event.end..event.end + tail)),
            recovered_after: recovered_after(case, plan, timeline),
            blind_after: timeline.blind_after(),
            odd_replies: records.0.iter().filter(|it| it.reply == Some(Reply::Other)).count(),
            is_consistent: timeline.contradiction().is_none(),
            steal: timeline.steal,
            notes: notes(case, plan, timeline),
        }
    }
}

/// The work that was answered in time during the measured window, as a percentage of capacity.
fn goodput(case: &Case, plan: &Plan, timeline: &Timeline) -> f64 {
    let (window, is_work) = (&plan.measured, matches!(case.traffic, Traffic::QuietNeighbour(_)));
    let all = timeline.records.0.iter().chain(timeline.background.0.iter().filter(|_| is_work));
    let within = all.filter(|record| record.served_at().is_some_and(|at| window.contains(&at)));
    let work: Duration = within.filter_map(|record| record.cost).sum();
    let requests = work.div_duration_f64(case.server.cost);
    100.0 * requests / (window.end - window.start).as_secs_f64() / plan.capacity.rate
}

/// The client's view is the finer, but takes a full backlog's drops for refusals.
fn settled_after(case: &Case, event: &Range<Duration>, timeline: &Timeline) -> f64 {
    // To a client, a held request has its connection.
    if case.requests.is_some() || case.proxy().is_some() {
        return steady_after(timeline.admissions(), event);
    }
    let records = timeline.records.0.iter();
    let connected = records.filter_map(|record| Some(record.at + record.connected_after?));
    let (by_client, admissions) = (steady_after(connected.collect(), event), timeline.admissions());
    // The daemon counts no requests on open connections, and nothing while it is down.
    let is_counted = !matches!(case.traffic, Traffic::Pooled(_)) && case.incident == Incident::None;
    if is_counted && !admissions.is_empty() {
        by_client.max(steady_after(admissions, event))
    } else {
        by_client
    }
}

/// From the onset, until every later window holds nearly the connections that the event's last half
/// leads one to expect. Windows are as short as Poisson noise allows, and the band widens for a
/// server so slow that half of the event is too short.
fn steady_after(mut times: Vec<Duration>, event: &Range<Duration>) -> f64 {
    times.sort();
    let count = |from: Duration, lasting: Duration| {
        let before = |time: Duration| times.partition_point(|at| *at < time);
        (before(from + lasting) - before(from)) as f64
    };
    let half = (event.end - event.start) / 2;
    let in_last_half = count(event.end - half, half);
    let expected = (NOISE_MARGIN / SETTLED_WITHIN).powi(2).min(in_last_half);
    if expected == 0.0 {
        return f64::INFINITY;
    }
    let (window, step) = (half.mul_f64(expected / in_last_half), millis(10));
    let starts = (0..).map(|index| event.start + index * step);
    let strays = starts
        .take_while(|from| *from + window <= event.end)
        .filter(|from| (count(*from, window) - expected).abs() > NOISE_MARGIN * expected.sqrt());
    match strays.last() {
        None => 0.0,
        Some(from) if from >= event.end - half => f64::INFINITY,
        Some(from) => (from + step - event.start).as_secs_f64() * 1e3,
    }
}

/// From the window's start to the last request in it that failed.
fn back_after<'a>(records: impl Iterator<Item = &'a Record>, window: Range<Duration>) -> f64 {
    let failed = records.filter(|record| record.latency.is_none() && window.contains(&record.at));
    match failed.map(|record| record.at).max() {
        None => 0.0,
        Some(last) if last + CLEAN_ENDING > window.end => f64::INFINITY,
        Some(last) => (last - window.start).as_secs_f64() * 1e3,
    }
}

fn recovered_after(case: &Case, plan: &Plan, timeline: &Timeline) -> Option<f64> {
    let ready = timeline.daemon_ready_at().filter(|_| case.incident == Incident::LateStart)?;
    let (records, event) = (&timeline.records.0, &plan.event);
    let unguarded = records.iter().filter(|record| (event.start..ready).contains(&record.at));
    let queued = unguarded.filter(|record| record.connected_after.is_some()).count();
    let backlog_end = event.start + Duration::from_secs_f64(queued as f64 / plan.capacity.rate);
    let p0 = records.iter().filter(|record| record.tier == Tier::P0);
    Some(if backlog_end < event.end {
        back_after(p0, backlog_end..event.end)
    } else {
        f64::INFINITY
    })
}

fn notes(case: &Case, plan: &Plan, timeline: &Timeline) -> Vec<String> {
    let (Timeline { records, background, .. }, mut notes) = (timeline, Vec::new());
    if let early @ 1.. =
        timeline.counts(Duration::ZERO..plan.event.start).refused.iter().sum::<u64>()
    {
        notes.push(format!("{early} refused before the onset"));
    }
    let reading = timeline.reading("latency", plan.event.end);
    notes.extend(reading.map(|seconds| format!("`latency` reads {:.0} ms", seconds * 1e3)));
    if let Some((after, ready)) =
        recovered_after(case, plan, timeline).zip(timeline.daemon_ready_at())
    {
        let late = ready.as_secs_f64() - plan.event.start.as_secs_f64();
        notes.push(format!("started {late:.1} s late, P0 back {after:.0} ms after that backlog"));
    }
    notes.extend(timeline.contradiction());
    let blind = timeline.blind_after();
    notes.extend(blind.map(|after| format!("`blind` after {:.1} s", after.as_secs_f64())));
    if matches!(case.traffic, Traffic::QuietNeighbour(_)) {
        let [settled, in_all] = [&plan.measured, &plan.event]
            .map(|window| 100.0 * background.by_tier(window.clone())[2].share());
        notes.push(format!("the quiet source got {settled:.1}%, and {in_all:.1}% from the onset"));
    }
    if case.is_peer() {
        notes.push(format!("P0 p99 {:.0} ms", records.p0_p99_millis(plan.measured.clone())));
    }
    if matches!(case.traffic, Traffic::LongPolls | Traffic::Slow(_)) {
        let served = background.0.iter().filter(|record| record.latency.is_some()).count();
        notes.push(format!("{served} of {} slow requests served", background.0.len()));
    }
    let mut lags: Vec<_> = records.0.iter().map(|record| record.began_after).collect();
    lags.sort();
    let lag = lags.get(lags.len() * 99 / 100).filter(|lag| **lag > TOLERATED_LAG);
    notes.extend(lag.map(|lag| format!("the client ran {} ms late", lag.as_millis())));
    notes
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { goodput, served, refused, p0_p99, calm_p0_p99, p0_from_onset, .. } = self;
        write!(out, "goodput {goodput:.0}%, served {served:.1?}%, refused {refused:.2}%, ")?;
        write!(
            out,
            "P0 p99 {p0_p99:.0} ms (calm {calm_p0_p99:.0}), P0 from onset {p0_from_onset:.1}%"
        )?;
        if self.settled_after.is_finite() {
            write!(out, ", settled in {:.0} ms", self.settled_after)?;
        }
        if let Some(back_after) = self.back_after {
            write!(out, ", back in {back_after:.0} ms")?;
        }
        write!(out, ", steal {:.0}%", self.steal)?;
        self.notes.iter().try_for_each(|note| write!(out, "; {note}"))
    }
}
