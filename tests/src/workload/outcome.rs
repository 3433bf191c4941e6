//! What became of a run's requests.

use std::ops::Range;

use shedder::engine::{Episode, Load, Warning, tally::Tallies};

use super::{Request, Seconds, Share};

#[derive(Clone, Copy, Debug)]
pub struct Fate {
    pub request: Request,
    /// From its first try, if any was answered in time.
    pub latency: Option<Seconds>,
    /// Only the simulation knows the rest.
    pub was_refused: bool,
    /// How much later the server finished it than it would have with nothing else to do.
    pub queued_for: Seconds,
}

impl Fate {
    pub fn of(request: Request, latency: Option<Seconds>) -> Self {
        Self { request, latency, was_refused: false, queued_for: 0.0 }
    }
}

/// shedder's verdict on a SYN, or on a request over an open connection.
#[derive(Clone, Copy, Debug)]
pub struct Judged {
    pub at: Seconds,
    pub tier: usize,
    pub is_retransmission: bool,
    pub is_admitted: bool,
}

#[derive(Default)]
pub struct Outcome {
    /// In no order. It leaves out those of a crowd that were still waiting when the run ended.
    pub fates: Vec<Fate>,
    /// In order of time.
    pub verdicts: Vec<Judged>,
    pub evicted: usize,
    /// On real sockets, the first attempts and requests that the daemon counted as refused.
    pub counted_refusals: u64,
    /// When the daemon looked.
    pub ticks: Vec<Seconds>,
    pub p0_overload_ticks: u32,
    /// All that the engine announced, with the time.
    pub log: String,
    /// What it said when the last request had been made.
    pub warnings: Vec<Warning>,
    pub headroom: Option<Share>,
    pub load: Option<Load>,
    /// Its own totals at the onset, and then.
    pub tallies: [Tallies; 2],
    pub episodes: Vec<Episode>,
    /// The share of the workers' time that was used, from the onset until then.
    pub utilisation: Share,
}

impl Outcome {
    /// The scored requests that were first made in this time.
    pub fn made(&self, span: Range<Seconds>) -> impl Iterator<Item = &Fate> {
        self.fates.iter().filter(move |it| it.request.is_scored() && span.contains(&it.request.at))
    }

    /// The share of these tiers' requests that were served. Of none, all were.
    pub fn served_of(&self, span: Range<Seconds>, tiers: Range<usize>) -> Share {
        let of_tiers = self.made(span).filter(|it| tiers.contains(&it.request.tier));
        let (made, lost) = of_tiers.fold((0.0, 0.0), |(made, lost), it| {
            (made + 1.0, lost + f64::from(it.latency.is_none()))
        });
        1.0 - lost / f64::max(made, 1.0)
    }

    pub fn served(&self, span: Range<Seconds>, tier: usize) -> Share {
        self.served_of(span, tier..tier + 1)
    }

    /// For each tier, the work of the requests that were served within this time.
    pub fn useful_work(&self, span: Range<Seconds>) -> [Seconds; 4] {
        let mut work = [0.0; 4];
        for Fate { request, latency, .. } in &self.fates {
            if latency.is_some_and(|latency| span.contains(&(request.at + latency))) {
                work[request.tier] += request.work;
            }
        }
        work
    }

    /// The share of all that was asked in this time of which anything was refused.
    pub fn refused(&self, span: Range<Seconds>) -> Share {
        let asked = || self.fates.iter().filter(|it| span.contains(&it.request.at));
        asked().filter(|it| it.was_refused).count() as f64 / asked().count().max(1) as f64
    }

    pub fn refusals(&self, span: Range<Seconds>) -> impl DoubleEndedIterator<Item = &Judged> {
        let [first, last] =
            [span.start, span.end].map(|at| self.verdicts.partition_point(|it| it.at < at));
        self.verdicts[first..last].iter().filter(|it| !it.is_admitted)
    }

    /// A percentile of the latency of these tiers' served requests.
    pub fn latency(&self, span: Range<Seconds>, tiers: Range<usize>, percent: usize) -> Seconds {
        let of_tiers = self.made(span).filter(|it| tiers.contains(&it.request.tier));
        let mut all: Vec<_> = of_tiers.filter_map(|it| it.latency).collect();
        all.sort_by(f64::total_cmp);
        all.get(all.len() * percent / 100).copied().unwrap_or(Seconds::INFINITY)
    }
}
