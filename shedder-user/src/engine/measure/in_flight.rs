//! The timed requests that a service has yet to answer, and what their ends show.

use std::{collections::BTreeMap, time::Duration};

use super::{
    average::Ratio, backlog::Backlog, baseline::Baseline, costs::Costs, crowding::Crowding,
    effort::Effort, history::Flow, latency::Finished, lateness::Lateness, overtaking::Overtaking,
    ports::Ports, room::RoomFinder, utilisation::Step, visibility::Visibility,
};
use crate::{
    engine::{
        Known, Unknown,
        memory::Learnt,
        observation::Requests as Observed,
        request::{RequestEvent, RequestKind},
        tuning::*,
    },
    histogram::Histogram,
};

/// A request whose pieces come over longer than this waits for its client, not for the server.
const UPLOAD_TIME: Seconds = 0.05;
/// Enough for the longest calm tick.
const MOST_STEPS: f64 = 25.0;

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

    /// Goes through a long tick in usual ones, so that its length changes nothing.
    fn replay(&mut self, events: &[RequestEvent], now: Seconds, elapsed: Seconds) {
        let (mut events, mut whole) = (events.iter().peekable(), Flow::default());
        self.steps.clear();
        let steps = (elapsed / TICK.as_secs_f64()).clamp(1.0, MOST_STEPS).floor();
        for left in (0..steps as u32).rev() {
            let ago = elapsed * f64::from(left) / steps;
            let is_by =
                |end: Seconds, event: &RequestEvent| left == 0 || event.at.as_secs_f64() <= end;
            let is_news_near =
                events.peek().is_some_and(|it| is_by(now - ago + elapsed / steps, it));
            if left > 0 && self.backlog.len == 0.0 && !is_news_near {
                continue;
            }
            self.now = now - ago;
            self.tick = Flow { seconds: elapsed - ago - whole.seconds, ..Flow::default() };
            while let Some(event) = events.next_if(|it| is_by(now - ago, it)) {
                self.hear(event);
            }
            self.record_backlog();
            self.learn();
            whole = whole + self.tick;
            self.steps.push(Step {
                end: self.now,
                seconds: self.tick.seconds,
                len: self.backlog.len,
            });
        }
        self.backlog.last_tick = whole;
    }

    fn hear(&mut self, &RequestEvent { id, at, kind }: &RequestEvent) {
        use RequestKind::*;
        let at = at.as_secs_f64();
        let Some(mut request) = self.open.get(&id).copied() else { return self.ask(id, at, kind) };
        let latency = at - request.since;
        if matches!(kind, Answered | GaveUp | Closed)
            && !std::mem::replace(&mut request.has_first_byte, true)
        {
            self.finished.add(at, latency, request.weight);
            // A FIN right behind its request only says that the client has no more to send.
            let is_unanswered = kind == Closed || kind == GaveUp && latency > UPLOAD_TIME;
            self.unanswered[request.tier] +=
                f64::from(is_unanswered && request.has_joined) * request.weight;
        }
        match kind {
            Asked { .. } => {}
            Answered if request.has_joined => {
                self.responses[request.tier].add(latency, request.weight)
            }
            Answered => {}
            Continued if at - request.asked <= UPLOAD_TIME => request.since = at,
            Continued => {
                request.since = at;
                self.withdraw(&mut request);
            }
            GaveUp => {
                self.lose(&request);
                request.gave_up = true;
            }
            Forgotten => self.withdraw(&mut request),
            Streaming | Completed => self.answer(&mut request, latency),
            Failed | Closed => self.fail(&mut request),
        }
        if matches!(kind, Streaming | Completed | Failed | Closed | Forgotten) {
            let was_heard = request.has_first_byte && kind != Closed && !request.gave_up;
            self.ports.end(request.port, request.asked, was_heard || kind == Completed);
            self.open.remove(&id);
        } else {
            self.open.insert(id, request);
        }
    }

    fn ask(&mut self, id: u64, at: Seconds, kind: RequestKind) {
        let RequestKind::Asked { tier, port, weight, first, observed } = kind else { return };
        let (tier, weight, backlog) = (tier.index(), f64::from(weight), &self.backlog);
        // A request may be timed twice, in front and at an observed port behind.
        let is_repeat = observed && self.visibility.sees_the_front();
        let has_joined = !is_repeat && self.stuck_ports().all(|it| it != port);
        let news = self.tick.joined - self.tick.served;
        let is_queue_short =
            backlog.queued() + news < backlog.throughput() * backlog.usual_time / 2.0 + FEW;
        let request = Open {
            port,
            tier,
            weight,
            work: weight * self.costs()[tier],
            asked: at,
            since: at,
            ahead: backlog.len + news,
            expected_wait: is_queue_short.then(|| self.upper_wait.get().unwrap_or(0.0).max(0.0)),
            has_joined,
            is_counted: has_joined,
            is_first: first && !observed,
            ..Open::default()
        };
        self.visibility.note_request(at, observed);
        self.ports.ask(port, at);
        self.open.insert(id, request);
        self.counted_from = self.counted_from.min(id);
        if has_joined {
            self.tick.joined += request.work;
            self.last_weight = weight;
            self.baseline.period.asked[tier] += 1.0;
            self.later[tier] += if first && !observed { 0.0 } else { weight };
            let usual =
                if tier < 2 { self.baseline.lost_share(tier) } else { self.baseline.failed_share };
            self.room.note_request(usual);
            // What has become usual is still news, once it is a quarter of them.
            self.upper_losses -= f64::from(tier < 2) * (usual + ALIKE_SHARE / 2.0).min(0.25);
        }
    }

    /// It turns out not to be the server's turn.
    fn withdraw(&mut self, request: &mut Open) {
        if std::mem::take(&mut request.is_counted) {
            self.lateness.wait(request.tier, -request.surprise);
        }
        request.has_joined = false;
    }

    fn lose(&mut self, request: &Open) {
        if request.has_joined && !request.gave_up {
            self.tick.lost += request.work;
            self.upper_losses += f64::from(request.tier < 2);
        }
    }

    fn answer(&mut self, request: &mut Open, latency: Seconds) {
        if !request.has_joined {
            return;
        }
        let (tier, own_time, usual) =
            (request.tier, self.own_time(request.tier), self.response_time());
        let (waiting, is_instant) = (request.waiting_work(), latency <= INSTANT);
        self.effort.add(request.is_first, !is_instant || usual <= FEW * INSTANT);
        let is_starving = self.overtaking.is_starving;
        let line_time = (self.backlog.queued() - FEW) / self.backlog.throughput();
        let has_bypassed = is_instant && usual.max(line_time / FEW) > FEW * INSTANT
            || is_starving && !request.is_passed && latency < SPIKE * own_time;
        if !has_bypassed {
            self.tick.served += waiting;
            self.tick.stayed += waiting * latency;
        }
        if !request.gave_up {
            self.baseline.period.answers.push((tier, latency));
        }
        if request.is_counted {
            self.note_wait(request, latency);
            self.usual_time.add(waiting * own_time, waiting, 0.0);
            self.work.add(request.work * request.work, request.work, 0.0);
        } else {
            self.undelivered -= waiting;
        }
        if is_instant {
            return;
        }
        if request.is_counted || waiting > 0.0 {
            self.tick.worked += request.work;
            self.tick.waited += request.work * (latency - own_time);
        }
        let is_telling = !is_starving && latency < SPIKE * GREATEST_COST * usual;
        if let Some(wait) = request.expected_wait.filter(|_| is_telling) {
            self.costs.add(tier, (latency - wait).max(latency / 2.0));
        }
        if !request.is_passed {
            self.overtaking.note_answer(request.asked, latency);
        }
        if request.is_counted {
            self.lateness.end(tier, Some(request.surprise));
            self.overtaking.note_end(tier);
            if !self.is_late() && !self.context.is_engaged && self.costs()[tier] == 1.0 {
                self.crowding.add(request.ahead, latency);
            }
            if tier < 2 {
                self.upper_wait.add(latency - own_time, 1.0, 2.0 / RATE_SAMPLE);
            }
        }
    }

    fn fail(&mut self, request: &mut Open) {
        self.lose(request);
        if request.is_counted {
            self.note_wait(request, f64::MAX);
            self.drop_out(request, request.gave_up);
        }
    }

    /// A request leaves the count unanswered.
    fn drop_out(&mut self, request: &mut Open, is_overdue: bool) {
        request.is_counted = false;
        self.undelivered += request.waiting_work();
        self.lateness.end(request.tier, None);
        if is_overdue {
            self.baseline.period.overdue[request.tier] += 1.0;
            self.overtaking.note_overdue(request.tier, request.asked, self.now);
        } else {
            self.baseline.period.failed[request.tier] += 1.0;
            self.room.note_failure();
        }
    }

    fn note_wait(&mut self, request: &mut Open, age: Seconds) {
        let surprise = self.baseline.surprise(request.tier, age);
        self.lateness
            .wait(request.tier, surprise - std::mem::replace(&mut request.surprise, surprise));
    }

    /// Looks at each request that is counted. One that is overdue is a long poll, or its answer comes too late anyway.
    fn count(&mut self) -> Count {
        let (mut count, mut first_counted) = (Count::default(), None);
        let are_waiting = self.overtaking.are_waiting();
        let mut open = std::mem::take(&mut self.open);
        for (id, request) in open.range_mut(self.counted_from..).filter(|(_, it)| it.is_counted) {
            let (tier, age) = (request.tier, self.now - request.asked);
            let own_time = self.own_time(tier);
            self.note_wait(request, age);
            self.overtaking.note_wait(tier, request.asked, &mut request.starvation, &self.baseline);
            if !request.is_passed && self.overtaking.has_passed(request.asked, own_time) {
                request.is_passed = true;
                // A long poll has had its turn.
                let served = f64::from(!are_waiting[tier]) * request.work;
                self.tick.served += served;
                self.tick.stayed += served * age;
                self.usual_time.add(served * age.min(own_time), served, 0.0);
            }
            request.is_parked = request.is_passed && !are_waiting[tier];
            // While the law drains a queue, it must see all of it.
            let is_in_queue = self.context.is_engaged && !request.is_passed;
            if age > own_time + self.max_wait() && !is_in_queue {
                self.drop_out(request, true);
                self.overtaking.note_end(tier);
                self.upper_losses += f64::from(tier < 2 && !request.is_parked && !request.gave_up);
                continue;
            }
            first_counted = first_counted.or(Some(*id));
            *if request.is_passed { &mut count.passed[tier] } else { &mut count.in_line } +=
                request.work;
        }
        let next = open.last_key_value().map_or(self.counted_from, |(id, _)| id + 1);
        (self.open, self.counted_from) = (open, first_counted.unwrap_or(next));
        count
    }

    fn record_backlog(&mut self) {
        let Context { is_surging, is_engaged, .. } = self.context;
        self.overtaking.begin_tick(&self.baseline);
        let (were_waiting, was_starving) =
            (self.overtaking.are_waiting(), self.overtaking.is_starving);
        let count = self.count();
        self.lateness.end_tick();
        let may_judge = self.baseline.seconds > 2.0 * self.longest_stay();
        self.overtaking.end_tick((self.now, self.tick.seconds), may_judge, is_surging, is_engaged);

        let windows = self.tick.seconds / self.backlog.averaging_time();
        self.usual_time.add(0.0, 0.0, windows);
        self.work.add(0.0, 0.0, windows);
        self.backlog.usual_time = self.usual_time.get().unwrap_or(self.baseline.response_time);
        self.backlog.request_weight = self.work.get().unwrap_or(1.0).max(self.sampling_weight());
        // Those that are newly taken to wait add to the backlog's growth, though they did not join on this tick.
        let (len, len_as_before) =
            (count.waiting(self.overtaking.are_waiting()), count.waiting(were_waiting));
        self.backlog.growth = (self.backlog.growth + len - len_as_before).max(0.0);
        if self.overtaking.is_starving && !was_starving {
            self.backlog.moving_for = 0.0;
        }
        let growth =
            len_as_before - std::mem::replace(&mut self.last_count, count).waiting(were_waiting);
        // Where a part of the answers are errors by nature, those are delivered too.
        let undelivered =
            std::mem::take(&mut self.undelivered) - self.baseline.failed_share * self.tick.joined;
        self.tick.bypassed = self.tick.joined - growth - undelivered - self.tick.served;
        self.backlog.record(len, self.tick);
        if self.backlog.silent_for == 0.0 {
            let queued = self.backlog.queued();
            self.backlog.is_swamped =
                is_surging.contains(&true) && self.is_late() && queued > FEW.max(len - queued);
        }
        self.backlog.room = self.room.end_tick(&self.backlog, self.is_late(), self.max_wait());
    }

    fn learn(&mut self) {
        let Context { is_surging, is_engaged, is_exhausted, .. } = self.context;
        self.costs.end_tick();
        self.is_rebased &= is_engaged;
        let has_cause = is_surging.contains(&true) || is_exhausted;
        // A daemon that starts in an overload has nothing better than the short queue that it holds.
        let is_first_calm = !self.baseline.is_known()
            && self.backlog.len < SPIKE * FEW * self.backlog.request_weight;
        let is_troubled = is_engaged && !is_first_calm
            || self.backlog.is_stalled()
            || self.is_late() && has_cause;
        self.baseline.period.exhausted += f64::from(is_exhausted) * self.tick.seconds;
        self.baseline.advance(self.tick.seconds, !is_troubled, self.longest_stay());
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
