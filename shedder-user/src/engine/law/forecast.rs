//! A cut that is not enforced: what can be known of its effect, while the real queue runs away.

use super::{limiter::Limiter, subject::Subject};
use crate::engine::{Doubt, measure::Demand, tuning::*};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Forecast {
    pub doubt: Option<Doubt>,
    /// The queue that enforcement would have left.
    queued: Option<Requests>,
    /// For how long the service has been the bottleneck.
    seconds: Seconds,
    /// What had been measured when the first request was lost, and whether answers have since ceased.
    before_losses: Option<Limiter>,
    is_hidden: bool,
}

impl Forecast {
    pub fn queue(&mut self, subject: &Subject, demand: &Demand, capacity: PerSecond) -> Requests {
        let (backlog, share) = (subject.backlog, subject.backlog.line_share());
        let growth = share * (demand.arrived - demand.spared - capacity * demand.elapsed);
        let first = backlog.queued().min(subject.trigger / TRIGGER_SHARE * share * capacity);
        *self.queued.insert(self.queued.map_or(first, |it| (it + growth).max(0.0)))
    }

    /// Takes a tick in which the service was the bottleneck.
    pub fn measure(&mut self, subject: &Subject, demand: &Demand, limiter: &mut Limiter) {
        let (backlog, share) = (subject.backlog, subject.backlog.line_share());
        let recent = backlog.window(backlog.averaging_time().max(TREND_WINDOW)).whole;
        if backlog.last_tick.lost > 0.0 {
            self.before_losses.get_or_insert(*limiter);
        }
        // A proxy hangs up when its client does, so what the server then works for is never seen.
        let due = recent.lost.min(share * limiter.capacity() * recent.seconds);
        let has_ceased = recent.lost > FEW * backlog.request_weight && FEW * recent.served < due;
        self.is_hidden |= self.before_losses.is_some() && (has_ceased || backlog.is_stalled());
        match self.before_losses.filter(|_| self.is_hidden) {
            Some(earlier) => *limiter = earlier,
            None if backlog.is_stalled() => {}
            None => {
                // Enforcement would refuse what needs no place in line along with the rest.
                let delivered = match share < FITTING_SHARE {
                    true => backlog.last_tick.served / share,
                    false => backlog.delivered(demand.arrived),
                };
                limiter.measure(delivered, demand.elapsed, SURGE * backlog.averaging_time());
            }
        }
        self.weigh(subject, demand, limiter);
    }

    fn weigh(&mut self, subject: &Subject, demand: &Demand, limiter: &Limiter) {
        let (backlog, share) = (subject.backlog, subject.backlog.line_share());
        self.seconds += demand.elapsed;
        // Leaving out the onset, at which a crowd fills the queue.
        let since = backlog.window((self.seconds - HORIZON).clamp(HORIZON, EVIDENCE_WINDOW)).whole;
        let noise = ALIKE_SHARE * share * since.joined;
        // Beside the crowd, other clients may give up and never be answered.
        let impatient = since.lost.min(since.served / 2.0);
        let is_level = self.seconds > TREND_WINDOW.max(backlog.averaging_time())
            && backlog.wait_at(share * limiter.capacity()) > TELLING_SHARE * subject.trigger
            && subject.room.is_none_or(|room| backlog.queued() < NEARLY_FULL * room)
            && (-noise..noise + impatient).contains(&since.excess());
        let doubts = [
            (Doubt::Unanswered, self.is_hidden && limiter.measured().is_none()),
            (Doubt::Retries, self.before_losses.is_some() && demand.surging()[..2] == [true; 2]),
            (Doubt::Mixed, subject.is_starving && !self.is_hidden || demand.mean_cost() > SPIKE),
            (Doubt::ClientsWait, is_level),
        ];
        // A rising load passes through capacity, and its queue then grows again.
        let lasting = self.doubt.filter(|it| *it != Doubt::ClientsWait);
        self.doubt =
            lasting.or(doubts.into_iter().find_map(|(doubt, holds)| holds.then_some(doubt)));
    }
}
