//! The `[service.signals]` table.

use std::{collections::BTreeMap, fmt};

use serde::Deserialize;
use toml::Spanned;

use super::{
    Unit,
    decode::OrTable,
    error::{Problem, problem},
    scrape::{LabelName, LabelValue, MetricName, Page, Scrape, Series},
    value::{Count, Name, Share, Span},
};

const MAX_APP_SIGNALS: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub enum SignalKind {
    Queue,
    Slowdown,
    Cpu,
    MemoryStall,
    CpuStall,
    IoStall,
    Latency { percentile: f64 },
    QueueDepth,
    InFlight,
    RunQueue,
    Threads,
    App(String),
}

impl SignalKind {
    pub fn unit(&self) -> Unit {
        match self {
            Self::Queue | Self::Latency { .. } => Unit::Seconds,
            Self::Cpu | Self::MemoryStall | Self::CpuStall | Self::IoStall => Unit::Share,
            _ => Unit::Count,
        }
    }

    /// Whether it is read from timed requests.
    pub fn is_timed(&self) -> bool {
        matches!(self, Self::Slowdown | Self::Latency { .. })
    }

    /// Whether it is the use of a resource, which matters only if that runs out while requests wait.
    pub fn is_resource(&self) -> bool {
        matches!(self, Self::Cpu | Self::MemoryStall)
    }

    /// Whether it has no backlog behind it, and is taken at its word.
    pub fn is_level(&self) -> bool {
        !self.is_timed() && !self.is_resource() && !matches!(self, Self::Queue | Self::QueueDepth)
    }

    /// Whether it can show a queue inside a server whose requests cannot be timed.
    pub fn sees_inside_without_timing(&self) -> bool {
        matches!(self, Self::App(_) | Self::InFlight | Self::Threads | Self::RunQueue)
    }

    /// The limit of a signal that is on by default.
    fn default_limit(&self) -> Option<f64> {
        match self {
            Self::Queue => Some(0.020),
            Self::Slowdown | Self::Cpu => Some(1.0),
            Self::MemoryStall => Some(0.20),
            _ => None,
        }
    }
}

impl fmt::Display for SignalKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Queue => "queue",
            Self::Slowdown => "slowdown",
            Self::Cpu => "cpu",
            Self::MemoryStall => "memory-stall",
            Self::CpuStall => "cpu-stall",
            Self::IoStall => "io-stall",
            Self::Latency { .. } => "latency",
            Self::QueueDepth => "queue-depth",
            Self::InFlight => "in-flight",
            Self::RunQueue => "run-queue",
            Self::Threads => "threads",
            Self::App(name) => return write!(f, "app.{name}"),
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Signal {
    pub kind: SignalKind,
    /// The reading at which pressure is 1.0, in the kind's unit.
    pub limit: f64,
    pub weight: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings<Limit> {
    limit: Option<Limit>,
    weight: Option<Count>,
    percentile: Option<Count>,
    scrape: Option<Page>,
    metric: Option<MetricName>,
    labels: Option<BTreeMap<LabelName, LabelValue>>,
}

impl<Limit> Settings<Limit> {
    const NONE: Self = Self {
        limit: None,
        weight: None,
        percentile: None,
        scrape: None,
        metric: None,
        labels: None,
    };

    fn is_scraped(&self) -> bool {
        self.scrape.is_some() || self.metric.is_some() || self.labels.is_some()
    }
}

type Written<Limit> = Spanned<OrTable<bool, Settings<Limit>>>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct SignalsFile {
    queue: Option<Written<Span>>,
    slowdown: Option<Written<Count>>,
    cpu: Option<Written<Share>>,
    memory_stall: Option<Written<Share>>,
    cpu_stall: Option<Written<Share>>,
    io_stall: Option<Written<Share>>,
    latency: Option<Written<Span>>,
    queue_depth: Option<Written<Count>>,
    in_flight: Option<Written<Count>>,
    run_queue: Option<Written<Count>>,
    threads: Option<Written<Count>>,
    app: BTreeMap<Name, Written<Count>>,
}

impl SignalsFile {
    /// `slowdown` is on unless named only if `wants_slowdown`.
    pub(super) fn check(self, wants_slowdown: bool) -> Result<Vec<Signal>, Problem> {
        use SignalKind as Kind;
        let seconds = |span: &Span| span.0.as_secs_f64();
        let share = |share: &Share| share.0;
        let count = |count: &Count| count.0;
        if let Some(extra) = self.app.values().nth(MAX_APP_SIGNALS) {
            return Err(problem(
                extra,
                format!("more than the limit of {MAX_APP_SIGNALS} app signals"),
            ));
        }
        let has_slowdown = wants_slowdown || self.slowdown.is_some();
        let built_in = [
            signal(Kind::Queue, self.queue, seconds),
            signal(Kind::Cpu, self.cpu, share),
            signal(Kind::MemoryStall, self.memory_stall, share),
            signal(Kind::Slowdown, self.slowdown, count).map(|it| it.filter(|_| has_slowdown)),
            signal(Kind::CpuStall, self.cpu_stall, share),
            signal(Kind::IoStall, self.io_stall, share),
            signal(Kind::Latency { percentile: 99.0 }, self.latency, seconds),
            signal(Kind::QueueDepth, self.queue_depth, count),
            signal(Kind::InFlight, self.in_flight, count),
            signal(Kind::RunQueue, self.run_queue, count),
            signal(Kind::Threads, self.threads, count),
        ];
        let reported = self
            .app
            .into_iter()
            .map(|(name, written)| signal(Kind::App(name.0), Some(written), count));
        built_in.into_iter().chain(reported).filter_map(Result::transpose).collect()
    }

    pub(super) fn scrapes(&self) -> Result<Vec<Scrape>, Problem> {
        let mut scrapes = Vec::new();
        for (Name(name), written) in &self.app {
            match written.get_ref() {
                OrTable::Table(Settings {
                    scrape: Some(page),
                    metric: Some(metric),
                    labels,
                    ..
                }) => {
                    let labels = labels.iter().flatten();
                    let labels = labels.map(|(name, value)| (name.0.clone(), value.0.clone()));
                    let series = Series { metric: metric.0.clone(), labels: labels.collect() };
                    scrapes.push(Scrape { signal: name.clone(), page: page.clone(), series });
                }
                OrTable::Table(settings) if settings.is_scraped() => {
                    let fix =
                        "give both `scrape`, the page's URL, and `metric`, a name on that page";
                    return Err(problem(written, format!("signal app.{name}: {fix}")));
                }
                _ => {}
            }
        }
        Ok(scrapes)
    }
}

fn signal<Limit>(
    mut kind: SignalKind,
    written: Option<Written<Limit>>,
    to_number: impl Fn(&Limit) -> f64,
) -> Result<Option<Signal>, Problem> {
    let Some(written) = written else {
        return Ok(kind.default_limit().map(|limit| Signal { kind, limit, weight: 1.0 }));
    };
    let name = kind.to_string();
    let fail = |cause: &str| Err(problem(&written, format!("signal {name}: {cause}")));
    let settings = match written.get_ref() {
        OrTable::Plain(false) => return Ok(None),
        OrTable::Plain(true) => &Settings::NONE,
        OrTable::Table(settings) => settings,
    };
    let Some(limit) = settings.limit.as_ref().map(to_number).or(kind.default_limit()) else {
        return fail("it has no default limit; write { limit = … }");
    };
    if settings.is_scraped() && !matches!(kind, SignalKind::App(_)) {
        return fail("`scrape`, `metric` and `labels` are for app.NAME signals only");
    }
    let weight = settings.weight.map_or(1.0, |weight| weight.0);
    if limit < 1e-9 || !(1e-9..=1e9).contains(&weight) {
        return fail("limit and weight must be more than zero; write `false` to turn a signal off");
    }
    match (&mut kind, settings.percentile) {
        (_, None) => {}
        (SignalKind::Latency { percentile }, Some(Count(given)))
            if (1.0..=100.0).contains(&given) =>
        {
            *percentile = given;
        }
        _ => return fail("`percentile` is for latency only, and is 1 to 100, like 99"),
    }
    Ok(Some(Signal { kind, limit, weight }))
}
