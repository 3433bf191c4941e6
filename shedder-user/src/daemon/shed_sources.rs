//! The sources shed most often, estimated from samples in fixed memory (the Space-Saving algorithm).

use std::{net::IpAddr, time::Duration};

use crate::{engine::EPISODE_GAP, status::ShedSource};

const TRACKED: usize = 64;
const SHOWN: usize = 10;

struct Entry {
    source: IpAddr,
    count: f64,
    /// The part of the count that was taken over from the source that this one displaced.
    inherited: f64,
}

#[derive(Default)]
pub struct ShedSources {
    pub since_start: Ranking,
    /// Of first tries, since the last gap in refusals that would end an episode.
    pub lately: Ranking,
    sampled: Vec<IpAddr>,
    sampled_at: Duration,
    /// The total of refusals that have been shared out.
    apportioned: Option<[u64; 2]>,
}

impl ShedSources {
    pub fn saw(&mut self, source: IpAddr) {
        self.sampled.push(source);
    }

    /// Shares the growth in the totals of `refusals`, all and of first tries, among the sources seen since the last call.
    pub fn apportion(&mut self, now: Duration, refusals: [u64; 2]) {
        let apportioned = self.apportioned.get_or_insert(refusals);
        if self.sampled.is_empty() {
            return;
        }
        let earlier = std::mem::replace(apportioned, refusals);
        let [all, first] = [0, 1]
            .map(|it| refusals[it].saturating_sub(earlier[it]) as f64 / self.sampled.len() as f64);
        if now > std::mem::replace(&mut self.sampled_at, now) + EPISODE_GAP {
            self.lately = Ranking::default();
        }
        for source in self.sampled.drain(..) {
            self.since_start.add(source, all);
            self.lately.add(source, first);
        }
    }
}

#[derive(Default)]
pub struct Ranking(Vec<Entry>);

impl Ranking {
    fn add(&mut self, source: IpAddr, weight: f64) {
        if let Some(known) = self.0.iter_mut().find(|entry| entry.source == source) {
            known.count += weight;
        } else if self.0.len() < TRACKED {
            self.0.push(Entry { source, count: weight, inherited: 0.0 });
        } else if let Some(least) = self.0.iter_mut().min_by(|a, b| a.count.total_cmp(&b.count)) {
            *least = Entry { source, count: least.count + weight, inherited: least.count };
        }
    }

    pub fn top(&self) -> Vec<ShedSource> {
        let estimate = |entry: &Entry| ShedSource {
            source: entry.source,
            shed: (entry.count - entry.inherited).round() as u64,
        };
        let mut top: Vec<_> = self.0.iter().map(estimate).collect();
        top.sort_by_key(|source| std::cmp::Reverse(source.shed));
        top.truncate(SHOWN);
        top
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heavy_source_stands_out_of_a_flood_of_distinct_ones() {
        let (mut sources, heavy) = (ShedSources::default(), IpAddr::from([10, 0, 0, 1]));
        sources.apportion(Duration::ZERO, [0; 2]);
        for number in 0..10_000_u32 {
            sources.saw(if number % 10 == 0 {
                heavy
            } else {
                IpAddr::from((number << 8).to_be_bytes())
            });
            sources.apportion(Duration::ZERO, [100 * u64::from(number + 1), 0]);
        }
        let top = sources.since_start.top();
        assert_eq!((top[0].source, top[0].shed), (heavy, 100_000));
        assert_eq!(sources.since_start.0.len(), TRACKED);

        sources.saw(heavy);
        sources.apportion(2 * EPISODE_GAP, [1_000_020, 7]);
        assert_eq!(sources.lately.top().iter().map(|it| it.shed).collect::<Vec<_>>(), [7]);
    }
}
