//! The timed requests that a service has yet to answer, and what their ends show.

mod events;
mod steps;

use std::{collections::BTreeMap, time::Duration};

use super::{
    average::Ratio, backlog::Backlog, baseline::Baseline, costs::Costs, crowding::Crowding,
    effort::Effort, history::Flow, latency::Finished, lateness::Lateness, overtaking::Overtaking,
    ports::Ports, room::RoomFinder, utilisation::Step, visibility::Visibility,
};
use crate::{
    engine::{Known, Unknown, memory::Learnt, observation::Requests as Observed, tuning::*},
    histogram::Histogram,
};

#[derive(Clone, Copy, Default)]
struct Open {
    port: u16,
    tier: usize,
    /// The requests that it stands for, and those times its tier's cost.
    weight: Times,
    work: Requests,
    asked: Seconds,
    /// When its last piece came.
    since: Seconds,
    /// The backlog that it found.
    ahead: Requests,
    /// How long P0 and P1 were waiting when it came, unless it found a long queue.
    expected_wait: Option<Seconds>,
    /// What it has added to the evidence of lateness, and of starvation.
    surprise: Nats,
    starvation: Nats,
    /// Whether it has joined the backlog, and is not yet overdue.
    has_joined: bool,
    is_counted: bool,
    is_passed: bool,
    is_first: bool,
    /// Whether it was taken for a long poll at the last look.
    is_parked: bool,
    has_first_byte: bool,
    gave_up: bool,
}

impl Open {
    fn waiting_work(&self) -> Requests {
        if self.is_parked { 0.0 } else { self.work }
    }
}

/// The work in flight: what is in line, and for each tier what has been overtaken.
#[derive(Clone, Copy, Default)]
struct Count {
    in_line: Requests,
    passed: [Requests; 4],
}

impl Count {
    fn waiting(self, are_waiting: [bool; 4]) -> Requests {
        let passed = self.passed.into_iter().zip(are_waiting);
        self.in_line + passed.map(|(work, waits)| f64::from(waits) * work).sum::<f64>()
    }
}

/// What the rest of the engine knows that bears on the requests.
#[derive(Clone, Copy, Default)]
pub struct Context {
    pub max_wait: Option<Duration>,
    pub is_engaged: bool,
    pub is_exhausted: bool,
    pub is_surging: [bool; 4],
}

#[derive(Default)]
pub struct InFlight {
    state: Option<Known<()>>,
    now: Seconds,
    context: Context,
    open: BTreeMap<u64, Open>,
    /// No request before this one is counted.
    counted_from: u64,
    last_count: Count,
    tick: Flow,
    /// The work that has left the backlog on this tick without being delivered.
    undelivered: Requests,
    pub backlog: Backlog,
    /// The backlog in each step of the last tick.
    pub steps: Vec<Step>,
    pub visibility: Visibility,
    pub effort: Effort,
    baseline: Baseline,
    lateness: Lateness,
    overtaking: Overtaking,
    costs: Costs,
    crowding: Crowding,
    ports: Ports,
    room: RoomFinder,
    finished: Finished,
    /// Means over the answers of late: of their usual time, of their work, and of P0's and P1's wait.
    usual_time: Ratio,
    work: Ratio,
    upper_wait: Ratio,
    last_weight: Times,
    /// For each tier, the requests of this tick that came over open connections.
    pub later: [Requests; 4],
    /// The requests of P0 and P1 that were lost or overdue on this tick, less what may be by chance.
    pub upper_losses: Requests,
    pub responses: [Histogram; 4],
    /// For each tier, the requests so far whose client left, or whose server closed, before any answer.
    pub unanswered: [Requests; 4],
    /// Likewise, those that came over open connections.
    pub on_open: [Requests; 4],
    pub untimed: f64,
    /// Whether the baseline was learnt anew since the law engaged.
    pub is_rebased: bool,
}

impl InFlight {
    pub fn observe(
        &mut self,
        now: Seconds,
        elapsed: Seconds,
        news: &Option<Known<Observed>>,
        context: Context,
    ) {
        if let Some(Err(why)) = news.as_ref().filter(|it| !matches!(it, Err(Unknown::Pending))) {
            let Self { responses, unanswered, on_open, untimed, .. } = *self;
            *self = Self {
                state: Some(Err(why.clone())),
                responses,
                unanswered,
                on_open,
                untimed,
                ..Self::default()
            }
        }
        self.context = context;
        (self.later, self.upper_losses) = ([0.0; 4], 0.0);
        let observed = news.as_ref().and_then(|it| it.as_ref().ok());
        self.visibility.observe(now, observed);
        if let Some(observed) = observed {
            self.state = Some(Ok(()));
            self.untimed += observed.untimed;
        }
        self.replay(observed.map_or(&[], |it| &it.events), now, elapsed);
        self.on_open = std::array::from_fn(|tier| self.on_open[tier] + self.later[tier]);
    }

    /// Takes the latest answers for what is usual.
    pub fn rebase(&mut self) {
        self.baseline.rebase(self.longest_stay());
        (self.baseline.seconds, self.is_rebased) = (0.0, true);
        self.overtaking.forget_starvation();
        (self.lateness, self.costs, self.usual_time, self.backlog.room) = Default::default();
    }

    pub(in crate::engine) fn remember(&self, learnt: &mut Learnt) {
        (learnt.usual_time, learnt.times) = (self.baseline.response_time, self.baseline.moments());
    }

    pub(in crate::engine) fn resume(&mut self, learnt: &Learnt) {
        self.baseline = Baseline::resumed(learnt.times);
    }

    pub fn state(&self) -> Known<()> {
        self.state.clone().unwrap_or(Err(Unknown::Pending))
    }

    /// The mean time of an answer that is not instant, with no queue. Zero until it is known.
    pub fn response_time(&self) -> Seconds {
        self.baseline.response_time
    }

    /// The same for one tier. A costly one may have been rare in calm.
    fn own_time(&self, tier: usize) -> Seconds {
        let (means, cost) = (self.baseline.means, self.costs()[tier]);
        means[tier].max(cost * means.into_iter().fold(f64::MAX, f64::min))
    }

    pub fn max_wait(&self) -> Seconds {
        let set = self.context.max_wait.map(|wait| wait.as_secs_f64());
        set.unwrap_or(default_max_wait(self.response_time()))
    }

    fn longest_stay(&self) -> Seconds {
        self.response_time() + self.max_wait()
    }

    /// For each tier, the work of one request.
    pub fn costs(&self) -> [Times; 4] {
        self.costs.relative
    }

    /// The requests that each timed one stands for.
    pub fn sampling_weight(&self) -> Times {
        self.last_weight.max(1.0)
    }

    /// Whether requests that have not changed take longer than they used to.
    pub fn is_late(&self) -> bool {
        self.lateness.is_evident(self.context.is_surging)
    }

    /// Likewise, but counting a surging tier's unanswered requests, which may be long polls.
    pub fn seems_late(&self) -> bool {
        self.lateness.is_evident([false; 4])
    }

    /// Whether all is well with the requests, whatever their number says.
    pub fn are_prompt(&self) -> bool {
        self.baseline.is_known() && !self.is_late() && !self.overtaking.is_starving
    }

    pub fn is_starving(&self) -> bool {
        self.overtaking.has_just_starved(self.now)
    }

    /// What one worker manages.
    pub fn least_capacity(&self) -> PerSecond {
        if self.baseline.is_known() { self.baseline.mean.recip() } else { 0.0 }
    }

    /// The most that capacity can be, going by how requests slow each other down.
    pub fn capacity_bound(&self) -> Option<PerSecond> {
        let per_answer = self.response_time() / self.backlog.usual_time;
        Some(self.crowding.capacity_bound()? * per_answer.max(1.0))
    }

    pub fn outstanding(&self) -> Requests {
        self.open.len() as f64 * self.backlog.request_weight
    }

    pub fn stuck_ports(&self) -> impl Iterator<Item = u16> {
        self.ports.stuck(self.now - self.longest_stay() / 2.0)
    }

    /// The `slowdown` signal: the time that a request takes now, over what would be too long.
    pub fn slowdown(&self) -> Known<f64> {
        self.state()?;
        let (backlog, usual) = (&self.backlog, self.response_time());
        let rate =
            backlog.line_share() * backlog.throughput().max(backlog.len / self.longest_stay());
        let is_queue = self.is_late() || self.context.is_engaged && !self.baseline.is_known();
        let wait = if is_queue { backlog.wait_at(rate) } else { 0.0 };
        Ok((usual + wait) / slow_time(usual))
    }

    /// The `latency` signal.
    pub fn latency(&self, percentile: f64) -> Seconds {
        let waiting = self.open.values().filter(|it| !it.has_first_byte);
        let ages = waiting.map(|it| (self.now - it.since, it.weight));
        self.finished.percentile(self.now, ages, self.open.len(), percentile)
    }
}
