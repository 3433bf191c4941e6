//! What the start and the end of each request show.

use super::{InFlight, Open};
use crate::engine::{
    request::{RequestEvent, RequestKind},
    tuning::*,
};

/// A request whose pieces come over longer than this waits for its client, not for the server.
const UPLOAD_TIME: Seconds = 0.05;

impl InFlight {
    pub(super) fn hear(&mut self, &RequestEvent { id, at, kind }: &RequestEvent) {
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
    pub(super) fn drop_out(&mut self, request: &mut Open, is_overdue: bool) {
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

    pub(super) fn note_wait(&mut self, request: &mut Open, age: Seconds) {
        let surprise = self.baseline.surprise(request.tier, age);
        self.lateness
            .wait(request.tier, surprise - std::mem::replace(&mut request.surprise, surprise));
    }
}
