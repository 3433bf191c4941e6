//! Drawing a workload's requests from its seed, so that every run of it has the same.

use fastrand::Rng;

use super::{Crowd, NEVER, PerSecond, Seconds, Spread, Steps, Times, Workload};

/// What a static file takes, and so the least that any answer does.
const INSTANT: Seconds = 0.0003;
/// A client waits at least this many times what its request costs.
const PATIENCE: Times = 3.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Only these and the crowd's count as served or lost.
    Ordinary,
    /// Of this member.
    Crowd(u16),
    LongPoll,
    WebSocket,
    /// A connection for its tier's pool, with nothing to ask yet.
    Spare,
    /// A SYN and no more.
    Flood,
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub at: Seconds,
    pub kind: Kind,
    pub tier: usize,
    /// What it takes a worker at a speed of 1, and then with none until its answer begins.
    pub work: Seconds,
    pub wait: Seconds,
    pub streams_for: Seconds,
    /// How long each try waits for the answer's body to begin.
    pub deadline: Seconds,
    pub is_kept_alive: bool,
}

impl Request {
    pub fn is_scored(&self) -> bool {
        matches!(self.kind, Kind::Ordinary | Kind::Crowd(_))
    }
}

/// An index, in proportion to its weight.
fn choose(random: &mut Rng, weights: impl Iterator<Item = f64> + Clone) -> usize {
    let drawn = random.f64() * weights.clone().sum::<f64>();
    let sums = weights.scan(0.0, |sum, weight| {
        *sum += weight;
        Some(*sum)
    });
    sums.take_while(|sum| *sum <= drawn).count()
}

impl Workload {
    /// Each tier's requests a second.
    pub fn rates(&self) -> Steps<[PerSecond; 4]> {
        let work: Times = self.classes.iter().map(|class| class.share * class.work).sum();
        let rate = |load: Times, tier: usize| load * self.capacity / work / self.tier_cost[tier];
        self.demand.map(|loads| std::array::from_fn(|tier| rate(loads[tier], tier)))
    }

    /// In order of time, with only the first of each member of the crowd.
    pub fn requests(&self) -> Vec<Request> {
        let random = &mut Rng::with_seed(self.seed);
        let (mut requests, rates) = (Vec::new(), self.rates());
        let (in_all, mut at) = (rates.map(|rates| rates.iter().sum()), 0.0);
        let mut trace = self.trace.map(|(trace, row)| trace.rows_from(row));
        loop {
            let row = trace.as_mut().and_then(Iterator::next);
            let [gap, size] =
                row.unwrap_or_else(|| [Spread::Exponential.draw(random), self.spread.draw(random)]);
            at = in_all.reaches(at, gap);
            if at >= self.end {
                break;
            }
            let tier = choose(random, rates.at(at).into_iter());
            requests.push(self.request(random, at, tier, size));
        }
        requests.extend(self.others(random));
        if let Some(Crowd { size, joins, .. }) = &self.crowd {
            let gap = (joins.end - joins.start) / *size as f64;
            let first = |member| self.of_crowd(member, 0, joins.start + gap * f64::from(member));
            requests.extend((0..*size as u16).map(first));
        }
        requests.sort_by(|left, right| left.at.total_cmp(&right.at));
        requests
    }

    /// What a member of the crowd asks after `earlier` requests.
    pub fn of_crowd(&self, member: u16, earlier: u32, at: Seconds) -> Request {
        let turn = u64::from(member) << 32 | u64::from(earlier);
        let random = &mut Rng::with_seed(Rng::with_seed(!self.seed).u64(..) ^ turn).fork();
        let size = self.spread.draw(random);
        let request = self.request(random, at, 3, size);
        Request {
            kind: Kind::Crowd(member),
            deadline: request.deadline.max(Crowd::DEADLINE),
            is_kept_alive: self.crowd.as_ref().is_some_and(|crowd| crowd.is_kept_alive),
            ..request
        }
    }

    fn request(&self, random: &mut Rng, at: Seconds, tier: usize, size: Times) -> Request {
        let class = self.classes[choose(random, self.classes.iter().map(|class| class.share))];
        let unit = self.response_time() * size * self.tier_cost[tier];
        let (work, wait) = (unit * class.work, unit * class.wait);
        let called = if random.f64() < self.dependency.0 { self.dependency.1.at(at) } else { 0.0 };
        Request {
            at,
            kind: Kind::Ordinary,
            tier,
            work,
            wait: (wait + called * size.sqrt()).max(if work == 0.0 { INSTANT } else { 0.0 }),
            streams_for: if random.f64() < self.streams.0 { self.streams.1 } else { 0.0 },
            deadline: self.deadline.max(PATIENCE * (work + wait)),
            is_kept_alive: self.pools.is_some(),
        }
    }

    /// What takes no worker, and is not scored.
    fn others(&self, random: &mut Rng) -> Vec<Request> {
        let plain = |kind, tier, at| Request {
            at,
            kind,
            tier,
            work: 0.0,
            wait: INSTANT,
            streams_for: 0.0,
            deadline: self.deadline,
            is_kept_alive: kind == Kind::Spare,
        };
        let mut poisson = |rate: &Steps<PerSecond>| -> Vec<_> {
            let next = |at: &Seconds| Some(rate.reaches(*at, Spread::Exponential.draw(random)));
            std::iter::successors(Some(0.0), next).skip(1).take_while(|at| *at < self.end).collect()
        };
        let ((polls, held), (flood, flooded)) = (&self.long_polls, &self.network.flood);
        let poll = |at| Request {
            wait: *held,
            deadline: held + self.deadline,
            ..plain(Kind::LongPoll, 2, at)
        };
        let mut others: Vec<_> = poisson(polls).into_iter().map(poll).collect();
        others.extend(poisson(flood).into_iter().map(|at| plain(Kind::Flood, *flooded, at)));

        let mut early = || random.f64() * (self.onset / 2.0).max(1.0);
        let websocket = |at| Request { streams_for: NEVER, ..plain(Kind::WebSocket, 2, at) };
        others.extend((0..self.websockets).map(|_| websocket(early())));
        let spares = 0..4 * self.pools.unwrap_or(0);
        others.extend(spares.map(|number| plain(Kind::Spare, number % 4, early())));
        others
    }
}
