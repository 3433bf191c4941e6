//! Keeping track of a service's timed requests, and adding up the lines at its ports.

use std::{collections::BTreeMap, time::Duration};

use super::{
    costs::Costs,
    latency::Finished,
    line::{Exit, Line, Moved},
    usual::Usual,
};
use crate::engine::{
    Known, Unknown,
    estimators::traffic::Timed,
    memory::Learnt,
    observation::Requests as Observed,
    reading::{Backlog, Progress},
    request::{RequestEvent, RequestKind},
    tuning::*,
};

use crate::histogram::Histogram;

#[derive(Clone, Copy)]
struct Open {
    /// `None` for a request that is timed twice, in front and at an observed port behind.
    line: Option<usize>,
    tier: usize,
    weight: f64,
    asked: Seconds,
    /// When its last piece came.
    since: Seconds,
    /// How long those before it were waiting for their turn.
    queueing: Seconds,
    /// The work that was in line.
    ahead: f64,
    gave_up: bool,
    /// Its time to the first byte has been counted.
    is_counted: bool,
}

pub struct RequestBook {
    state: Known<()>,
    open: BTreeMap<u64, Open>,
    lines: Vec<Line>,
    /// What a daemon before this one had learnt, for the first port to be seen.
    inherited: Option<Usual>,
    costs: Costs,
    finished: Finished,
    pub responses: [Histogram; 4],
    now: Seconds,
    /// When a request was last timed at a protected port, and at an observed one.
    asked_at: [Option<Seconds>; 2],
    untimed_share: f32,
    pub untimed: f64,
    pub are_streams: bool,
    pub answers_in_parts: bool,
    /// The requests that the last timed one stood for.
    weight: f64,
    timed: Timed,
    /// The work in the lines of stuck ports, and its change on the last tick.
    stuck_len: (f64, f64),
}

impl Default for RequestBook {
    fn default() -> Self {
        Self {
            state: Err(Unknown::Pending),
            open: BTreeMap::new(),
            lines: Vec::new(),
            inherited: None,
            costs: Costs::default(),
            finished: Finished::default(),
            responses: Default::default(),
            now: 0.0,
            asked_at: [None; 2],
            untimed_share: 0.0,
            untimed: 0.0,
            are_streams: false,
            answers_in_parts: false,
            weight: 1.0,
            timed: Timed::default(),
            stuck_len: (0.0, 0.0),
        }
    }
}

impl RequestBook {
    /// `is_held` says that the law is shedding, so that what is seen is not what is usual.
    pub fn observe(&mut self, now: Duration, news: &Option<Known<Observed>>, is_held: bool) {
        let now = now.as_secs_f64();
        let elapsed = (now - std::mem::replace(&mut self.now, now)).clamp(0.0, USUAL_PERIOD);
        self.timed.later = [0.0; 4];
        self.lines.iter_mut().for_each(|line| line.moved = Moved::default());
        match news {
            None => {}
            Some(Err(Unknown::Pending)) => {}
            Some(Err(why)) => {
                let Self { responses, untimed, .. } = *self;
                *self = Self { state: Err(why.clone()), responses, untimed, ..Self::default() }
            }
            Some(Ok(observed)) => {
                self.state = Ok(());
                self.untimed_share = observed.untimed_share.unwrap_or(0.0);
                self.untimed += observed.untimed;
                (self.are_streams, self.answers_in_parts) =
                    (observed.are_streams, observed.answers_in_parts);
                observed.events.iter().for_each(|event| self.hear(event, is_held));
            }
        }
        self.lines.iter_mut().for_each(|line| line.advance(now, elapsed, is_held));
        let stuck_len = self.lines.iter().filter(|it| self.is_stuck(it)).map(|it| it.len).sum();
        self.stuck_len = (stuck_len, stuck_len - self.stuck_len.0);
        self.timed.costs = self.costs.relative();
        self.timed.is_stalled = self.busiest().is_some_and(|line| line.is_stalled(now));
        // A port's bound says nothing of the others', nor of what bypasses the line.
        let asked: f64 = self.lines.iter().map(|line| line.asked).sum();
        self.timed.capacity_bound = self.busiest().and_then(|line| {
            let share = (line.asked - line.bypassed) / asked;
            Some(line.crowding.capacity_bound()? / share).filter(|_| share > SLOW_SHARE)
        });
        if let Some(usual) = self.busiest().map(|line| &line.usual) {
            (self.timed.response_time, self.timed.unevenness) =
                (usual.time.unwrap_or(0.0), usual.unevenness());
        }
    }

    fn busiest(&self) -> Option<&Line> {
        self.lines.iter().max_by(|left, right| left.asked.total_cmp(&right.asked))
    }

    pub(in crate::engine) fn remember(&self, learnt: &mut Learnt) {
        if let Some(usual) = self.busiest().map(|line| &line.usual).or(self.inherited.as_ref()) {
            (learnt.usual_time, learnt.usual_rate) = (usual.time.unwrap_or(0.0), usual.rate);
        }
        learnt.costs = self.costs.0;
    }

    pub(in crate::engine) fn resume(&mut self, learnt: &Learnt) {
        let is_known = learnt.usual_time > 0.0;
        self.inherited = is_known.then(|| Usual::resumed(learnt.usual_time, learnt.usual_rate));
        (self.costs, self.timed.response_time) = (Costs(learnt.costs), learnt.usual_time);
    }

    fn line_at(&mut self, port: u16) -> usize {
        let known = self.lines.iter().position(|line| line.port == port);
        if known.is_none() && self.lines.len() < MAX_LINES {
            self.lines.push(Line::new(port, self.inherited.take().unwrap_or_default()));
        }
        known.unwrap_or(self.lines.len() - 1)
    }

    /// Whether the protected ports' own requests show the load, rather than those to a backend.
    fn sees_the_front(&self) -> bool {
        !self.is_mostly_untimed() && self.is_recent(self.asked_at[0])
    }

    fn is_recent(&self, at: Option<Seconds>) -> bool {
        at.is_some_and(|at| self.now - at < 2.0 * BLIND_AFTER)
    }

    pub fn is_mostly_untimed(&self) -> bool {
        f64::from(self.untimed_share) > UNTIMED_SHARE
    }

    fn hear(&mut self, &RequestEvent { id, at, kind }: &RequestEvent, is_held: bool) {
        let at = at.as_secs_f64();
        if let RequestKind::Asked { tier, port, weight, first, observed } = kind {
            let (tier, weight) = (tier.index(), f64::from(weight));
            let line = (!observed || !self.sees_the_front()).then(|| self.line_at(port));
            let (mut queueing, mut ahead) = (0.0, 0.0);
            if let Some(line) = line.map(|line| &mut self.lines[line]) {
                (queueing, ahead) = (line.queueing(), line.len);
                line.join(id, at, weight, self.timed.costs[tier]);
                self.timed.later[tier] += if first && !observed { 0.0 } else { weight };
                self.weight = weight;
            }
            self.asked_at[usize::from(observed)] = Some(at);
            let open = Open {
                line,
                tier,
                weight,
                asked: at,
                since: at,
                queueing,
                ahead,
                gave_up: false,
                is_counted: false,
            };
            self.open.insert(id, open);
            return;
        }
        let Some(open) = self.open.get_mut(&id) else { return };
        let latency = at - open.since;
        let is_wait_over =
            matches!(kind, RequestKind::Answered | RequestKind::GaveUp | RequestKind::Closed);
        if is_wait_over && !std::mem::replace(&mut open.is_counted, true) {
            self.finished.add(at, latency, open.weight);
        }
        let line = open.line.map(|line| &mut self.lines[line]);
        let exit = match kind {
            RequestKind::Continued => {
                open.since = at;
                if let Some(line) = line.filter(|_| at - open.asked > UPLOAD_TIME) {
                    line.leave(id, at, Exit::Withdrawn);
                }
                return;
            }
            RequestKind::GaveUp => {
                open.gave_up = true;
                return line.into_iter().for_each(|line| line.abandon(id));
            }
            RequestKind::Answered => {
                return line
                    .into_iter()
                    .for_each(|_| self.responses[open.tier].add(latency, open.weight));
            }
            RequestKind::Streaming | RequestKind::Completed => Exit::Answered,
            RequestKind::Failed | RequestKind::Closed => Exit::Failed,
            RequestKind::Forgotten | RequestKind::Asked { .. } => Exit::Withdrawn,
        };
        if let Some(line) = line {
            if exit == Exit::Answered
                && (!is_held && !line.is_standing() || line.usual.time.is_none())
            {
                line.usual.take_answer(latency);
            }
            line.leave(id, at, exit);
            let queueing = open.queueing.max(line.queueing());
            let is_telling = line.usual.time.is_some_and(|usual| {
                queueing < held_time(usual) && latency < GREATEST_COST * usual
            });
            if exit == Exit::Answered && is_telling && !line.usual.is_instant(latency) {
                self.costs.add(open.tier, (latency - queueing).max(latency / 2.0));
                if !is_held && self.timed.costs[open.tier] == 1.0 {
                    line.crowding.add(open.ahead, latency);
                }
            }
        }
        self.open.remove(&id);
    }

    pub fn timed(&self) -> Timed {
        self.timed
    }

    pub fn state(&self) -> Known<()> {
        self.state.clone()
    }

    /// Whether timed requests show the load, in front or at a backend.
    pub fn sees_requests(&self) -> bool {
        self.sees_the_front() || self.is_recent(self.asked_at[1])
    }

    /// A port that answers nothing while most of the service's requests go elsewhere and are answered.
    fn is_stuck(&self, line: &Line) -> bool {
        let patience = STUCK_AFTER.max(held_time(line.usual.time.unwrap_or(0.0)));
        let is_answering = |line: &&Line| self.now - line.served_at < patience;
        line.wait > patience
            && !is_answering(&line)
            && self.lines.iter().filter(is_answering).map(|it| it.asked).sum::<f64>() > line.asked
    }

    pub fn stuck_ports(&self) -> impl Iterator<Item = u16> {
        self.lines.iter().filter(|line| self.is_stuck(line)).map(|line| line.port)
    }

    /// The `slowdown` signal, and the line behind it.
    pub fn slowdown(&self) -> Known<(f64, Backlog, Progress)> {
        self.state()?;
        let mut progress = Progress { weight: self.weight, ..Progress::default() };
        let (mut slowdown, mut len) = (0.0, 0.0);
        // What is in a stuck line has not been served, nor what comes back from one asked anew.
        progress.failed = self.stuck_len.1;
        for line in &self.lines {
            progress.failed += line.moved.failed;
            if self.is_stuck(line) {
                continue;
            }
            let usual = line.usual.time;
            len += line.len;
            progress.knows_usual |= usual.is_some();
            progress.served += line.moved.served;
            let mut wait = line.wait;
            if line.is_standing() {
                progress.is_standing = true;
                progress.served_late += line.moved.served_late;
                progress.abandoned += line.moved.abandoned.max(line.moved.failed);
                progress.missing += line.missing();
                progress.wait = progress.wait.max(wait);
                // As a spike begins, the last in line will wait far longer than the first has.
                let rate = line.usual.rate.max(line.passed / MIX_MEMORY);
                wait = if rate > 0.0 { wait.max(line.len / rate) } else { wait };
            }
            let slow =
                usual.map_or(SLOW_WITHOUT_USUAL, |usual| slow_time(usual + line.usual.lag()));
            slowdown = (wait / slow).max(slowdown);
        }
        let sum = |of: fn(&Line) -> f64| self.lines.iter().map(of).sum::<f64>();
        let (asked, passed) = (sum(|it| it.asked), sum(|it| it.passed));
        progress.share = (1.0 - sum(|it| it.bypassed) / asked.max(1.0)).max(SLOW_SHARE / 2.0);
        progress.usual_time = match passed > 1e-9 {
            true => sum(|it| it.passed * it.usual.time.unwrap_or(0.0)) / passed,
            false => self.timed.response_time,
        };
        Ok((slowdown, Backlog { len, ..Backlog::default() }, progress))
    }

    /// Whether most answers take longer than usual. Long polls beside prompt answers do not.
    pub fn is_slowed(&self) -> bool {
        self.lines.iter().any(Line::is_slowed)
    }

    /// What waits for a shared CPU, and about how long. There the cheap requests overtake the others,
    /// so the overtaken count too.
    /// Under the law, so do older ones whose clients have left: they are no long polls.
    pub fn unanswered(&self, is_held: bool) -> (Backlog, Seconds) {
        let mut len: f64 = self.lines.iter().map(|line| line.len).sum();
        let mut wait = self.lines.iter().map(|line| line.wait).fold(0.0, f64::max);
        let oldest = if is_held { LONGEST_STALL } else { LONG_POLL };
        let recent = self.open.iter().rev().take_while(|(_, it)| self.now - it.asked < oldest);
        let recent = recent.filter(|(_, it)| it.gave_up || self.now - it.asked < LONG_POLL);
        let (mut passed_over, mut ages) = (0.0, 0.0);
        for (id, open) in recent.filter(|(_, open)| open.since - open.asked <= UPLOAD_TIME) {
            let Some(line) = open.line.map(|line| &self.lines[line]) else { continue };
            let work = open.weight * self.timed.costs[open.tier];
            if line.has_passed(*id) {
                (passed_over, ages) = (passed_over + work, ages + work * (self.now - open.asked));
            }
        }
        len += passed_over;
        wait = wait.max(2.0 * ages / len.max(1.0));
        (Backlog { len, ..Backlog::default() }, wait)
    }

    /// The `latency` signal.
    pub fn latency(&self, percentile: f64) -> Seconds {
        let stride = self.open.len().div_ceil(LATENCY_SAMPLE).max(1);
        let waiting = self.open.values().step_by(stride).filter(|open| !open.is_counted);
        let waiting = waiting.map(|open| (self.now - open.since, open.weight * stride as f64));
        self.finished.percentile(self.now, waiting, percentile)
    }
}
