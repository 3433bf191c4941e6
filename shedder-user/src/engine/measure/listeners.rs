//! Finding the listeners of a `SO_REUSEPORT` group whose worker is stuck.
//!
//! The kernel spreads connections evenly, so an overload backs up all of a group. Refusing does
//! nothing for one that alone is backed up.

use std::{collections::BTreeMap, time::Duration};

use crate::engine::{
    observation::Endpoint,
    tuning::{FEW, Seconds, Times},
};

/// A listener is stuck if it gets nowhere for this long, with this many times the shortest queue on its port.
const STUCK_AFTER: Seconds = 0.5;
const STUCK_RATIO: Times = 4.0;

#[derive(Clone, Copy)]
struct Listener {
    queued: u32,
    /// When its queue was last seen empty or shorter than before.
    moved_at: Duration,
    is_stuck: bool,
}

#[derive(Default)]
pub struct Listeners(BTreeMap<u32, Listener>);

impl Listeners {
    /// Returns the endpoints that are working, and the stuck ones.
    pub fn sort(
        &mut self,
        now: Duration,
        endpoints: &[Endpoint],
    ) -> (Vec<Endpoint>, Vec<Endpoint>) {
        let earlier = std::mem::take(&mut self.0);
        // For each port, the shortest queue in its group.
        let mut shortest = BTreeMap::new();
        for endpoint in endpoints {
            let least = shortest.entry((endpoint.tcp, endpoint.place)).or_insert(endpoint.queued);
            *least = endpoint.queued.min(*least);
        }
        endpoints.iter().partition(|&&Endpoint { id, tcp, place, queued, .. }| {
            let still = earlier.get(&id).filter(|was| queued > 0 && queued >= was.queued);
            let moved_at = still.map_or(now, |was| was.moved_at);
            let is_alone = f64::from(shortest[&(tcp, place)]) * STUCK_RATIO < f64::from(queued)
                && f64::from(queued) > FEW;
            // It stays stuck while it works off what it gathered.
            let was_stuck = earlier.get(&id).is_some_and(|was| was.is_stuck);
            let is_stuck = is_alone && (was_stuck || (now - moved_at).as_secs_f64() > STUCK_AFTER)
                || was_stuck && still.is_some();
            self.0.insert(id, Listener { queued, moved_at, is_stuck });
            !is_stuck
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::{TICK, observation::Place};

    fn stuck_after(queues: impl Fn(u32) -> [u32; 3]) -> Vec<u32> {
        let mut listeners = Listeners::default();
        let mut look = |tick| {
            let endpoint = |(queued, id)| Endpoint {
                id,
                place: Place::Port(80),
                tcp: true,
                queued,
                room: 999,
            };
            let endpoints: Vec<_> = queues(tick).into_iter().zip(1..).map(endpoint).collect();
            listeners.sort(TICK * tick, &endpoints).1
        };
        (0..100).map(&mut look).last().unwrap().iter().map(|it| it.id).collect()
    }

    #[test]
    fn a_listener_is_stuck_only_beside_one_that_keeps_up() {
        assert_eq!(stuck_after(|tick| [0, tick, tick % 3]), [2]);
        assert_eq!(stuck_after(|tick| [tick, tick * 2, tick]), [0; 0]);
    }
}
