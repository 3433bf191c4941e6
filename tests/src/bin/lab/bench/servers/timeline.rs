//! All that was seen of a trial: each request, and the daemon's status ten times a second.

use std::{
    io::{BufRead, BufReader, Write},
    ops::Range,
    os::unix::net::UnixStream,
    path::Path,
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use lab::{
    load::{Record, Records},
    millis, secs,
};
use serde_json::Value;
use shedder::{serve::ctl::Request, status::timestamp};
use shedder_common::Tier;

const STEP: Duration = millis(100);

pub fn sleep_until(time: Instant) {
    thread::sleep(time.saturating_duration_since(Instant::now()));
}

/// The service's status as plain JSON, so that a daemon of any release will do.
fn ask_status(socket: &Path) -> Result<Value> {
    let (mut stream, mut reply) = (UnixStream::connect(socket)?, String::new());
    stream.set_read_timeout(Some(secs(1)))?;
    stream.write_all((serde_json::to_string(&Request::Status)? + "\n").as_bytes())?;
    BufReader::new(stream).read_line(&mut reply)?;
    let mut reply: Value = serde_json::from_str(&reply)?;
    Ok(reply.pointer_mut("/status/services/0").map(Value::take).unwrap_or_default())
}

/// The status at the end of each step, which is null while no daemon answers.
pub fn watch(socket: &Path, start: Instant, lasting: Duration) -> Vec<Value> {
    let ends = (1..=lasting.div_duration_f64(STEP).ceil() as u32).map(|step| start + step * STEP);
    ends.map(|end| {
        sleep_until(end);
        ask_status(socket).unwrap_or_default()
    })
    .collect()
}

/// First attempts that the daemon judged, by tier.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    admitted: [u64; 4],
    pub refused: [u64; 4],
}

impl Counts {
    fn of(status: &Value) -> Option<Self> {
        let tiers = status.get("tiers")?;
        let count = |tier: usize, name: &str| tiers[tier][name].as_u64().unwrap_or(0);
        let admitted = if status["shed"] == "requests" { "requests_admitted" } else { "admitted" };
        Some(Self {
            admitted: std::array::from_fn(|tier| count(tier, admitted)),
            refused: std::array::from_fn(|tier| count(tier, "shed") + count(tier, "requests_shed")),
        })
    }

    fn combine(self, other: Self, each: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            admitted: std::array::from_fn(|tier| each(self.admitted[tier], other.admitted[tier])),
            refused: std::array::from_fn(|tier| each(self.refused[tier], other.refused[tier])),
        }
    }

    pub fn refused_share(self) -> f64 {
        let [admitted, refused] =
            [self.admitted, self.refused].map(|tiers| tiers.iter().sum::<u64>());
        refused as f64 / (admitted + refused).max(1) as f64
    }
}

pub struct Timeline {
    pub began: SystemTime,
    pub records: Records,
    pub background: Records,
    /// From [`watch`].
    pub statuses: Vec<Value>,
    /// A percentage.
    pub steal: f64,
}

impl Timeline {
    /// Each step's start, the status at its end, and what was judged in it.
    fn steps(&self) -> impl Iterator<Item = (Duration, &Value, Counts)> {
        let mut last = Counts::default();
        (0..).zip(&self.statuses).map(move |(step, status): (u32, _)| {
            let total = Counts::of(status).unwrap_or(last);
            let before = std::mem::replace(&mut last, total);
            (step * STEP, status, total.combine(before, u64::saturating_sub))
        })
    }

    /// Of the steps that lie wholly inside `window`, but for the last, whose status may be late.
    pub fn counts(&self, window: Range<Duration>) -> Counts {
        let within = self.steps().filter(|(at, ..)| window.start <= *at && *at + STEP < window.end);
        within.fold(Counts::default(), |sum, (.., counts)| sum.combine(counts, u64::saturating_add))
    }

    /// For each attempt that the daemon admitted, the start of its step.
    pub fn admissions(&self) -> Vec<Duration> {
        let each = |(at, _, counts): (_, _, Counts)| {
            std::iter::repeat_n(at, counts.admitted.iter().sum::<u64>() as usize)
        };
        self.steps().flat_map(each).collect()
    }

    /// The first way in which the status, which every view renders, is at odds with itself.
    pub fn contradiction(&self) -> Option<String> {
        let steps: Vec<_> = self.steps().collect();
        steps.windows(3).filter(|steps| steps.iter().all(|it| !it.1.is_null())).find_map(|steps| {
            let (at, status, counts) = steps[1];
            let (sheds, warnings) = (status["shedding"] == true, status["warnings"].to_string());
            let is_never_shedding = steps.iter().all(|it| it.1["shedding"] == false);
            let odds = [
                (!sheds && status["keep_tier"] != 3, "a tier is out, yet everything is admitted"),
                (
                    is_never_shedding && counts.refused != [0; 4],
                    "refusals, yet everything is admitted",
                ),
                (
                    sheds
                        && (warnings.contains("nothing is refused")
                            || warnings.contains("stopped shedding")),
                    "shedding, yet said not to",
                ),
                (sheds && status["headroom"].as_f64() > Some(0.0), "shedding, yet with headroom"),
                (
                    !sheds && warnings.contains("shedding is not lowering"),
                    "not shedding, yet said to",
                ),
            ];
            odds.into_iter().find(|odd| odd.0).map(|odd| format!("{} at {at:?}", odd.1))
        })
    }

    /// When a daemon first answered.
    pub fn daemon_ready_at(&self) -> Option<Duration> {
        self.steps().find(|(_, status, _)| !status.is_null()).map(|(at, ..)| at + STEP)
    }

    /// A signal's last value before `end`.
    pub fn reading(&self, signal: &str, end: Duration) -> Option<f64> {
        let (_, status, _) = self.steps().take_while(|(at, ..)| *at < end).last()?;
        signals(status).find(|each| each["name"] == signal)?["value"].as_f64()
    }

    /// How long after the first traffic the daemon said that it was blind.
    pub fn blind_after(&self) -> Option<Duration> {
        self.steps().find(|(_, status, _)| status["blind"].is_string()).map(|(at, ..)| at + STEP)
    }

    /// A line for each step.
    pub fn text(&self, event: &Range<Duration>) -> String {
        let mut lines = vec![
            format!("# Time 0 is {}, and the event is {event:?}.", timestamp(self.began)),
            "# For each tier, of the requests due in the step: offered, served in time, refused by \
             the daemon, median ms."
                .into(),
            "# `lost` never connected, whether refused or not. The status is from the step's end."
                .into(),
            format!(
                " time |{} lost | keep pressure capacity  admit | signals | cause",
                Tier::ALL.map(|tier| format!(" {tier}:off serv  ref   ms |")).concat()
            ),
        ];
        let mut alerts = String::new();
        for (at, status, counts) in self.steps() {
            let before = |time| self.records.0.partition_point(|record| record.at < time);
            let due = &self.records.0[before(at)..before(at + STEP)];
            let tiers = Tier::ALL.map(|tier| show_tier(due, tier, counts)).concat();
            let lost = due.iter().filter(|record| record.connected_after.is_none()).count();
            let time = at.as_secs_f64();
            lines.push(format!("{time:5.1} |{tiers} {lost:4} |{}", show_status(status)));
            let now = format!("# warnings: {}, blind: {}", status["warnings"], status["blind"]);
            if !status.is_null() && now != alerts {
                lines.push(now.clone());
                alerts = now;
            }
        }
        lines.join("\n") + "\n"
    }
}

fn signals(status: &Value) -> impl Iterator<Item = &Value> {
    status["signals"].as_array().into_iter().flatten()
}

fn show_tier(due: &[Record], tier: Tier, counts: Counts) -> String {
    let own = || due.iter().filter(|record| record.tier == tier);
    let mut latencies: Vec<_> = own().filter_map(|record| record.latency).collect();
    latencies.sort();
    let (offered, served, refused) =
        (own().count(), latencies.len(), counts.refused[tier as usize]);
    let median = latencies.get(served / 2).map_or("-".into(), |time| time.as_millis().to_string());
    format!(" {offered:6} {served:4} {refused:4} {median:>4} |")
}

fn show_status(status: &Value) -> String {
    let Some(cause) = status["cause"].as_str() else { return String::new() };
    let number = |value: &Value, decimals: usize| {
        value.as_f64().map_or("-".into(), |value| format!("{value:.decimals$}"))
    };
    let readings = signals(status).map(|signal| {
        format!(" {}={}", signal["name"].as_str().unwrap_or_default(), number(&signal["value"], 3))
    });
    format!(
        " {:>4} {:>8} {:>8} {:>6} |{} | {cause}",
        number(&status["keep_tier"], 0),
        number(&status["pressure"], 2),
        number(&status["capacity"], 0),
        number(&status["admit_rate"], 0),
        readings.collect::<String>(),
    )
}
