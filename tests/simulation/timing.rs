//! What the kernel would report of a host's requests: a sample, which thins as they get more.

use std::time::Duration;

use shedder::engine::{
    observation::Requests,
    request::{RequestEvent, RequestKind},
};
use shedder_common::Tier;

use crate::guard::PORT;

const MOST_PER_SECOND: f64 = 2000.0;
const WINDOW: f64 = 0.25;

#[derive(Default)]
pub struct Timing {
    events: Vec<RequestEvent>,
    /// By a request's number, its id while it is being timed.
    ids: Vec<Option<u64>>,
    last_id: u64,
    /// One request in two to the power of this is timed.
    shift: u32,
    /// When the rate was last measured, and the requests since.
    window: (f64, f64),
}

impl Timing {
    pub fn ask(&mut self, request: usize, now: f64, tier: usize, first: bool) {
        self.window.1 += 1.0;
        let hash = (request as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        if (hash ^ hash >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9).leading_zeros() < self.shift {
            return;
        }
        self.last_id += 1;
        self.ids.resize(self.ids.len().max(request + 1), None);
        self.ids[request] = Some(self.last_id);
        let (tier, weight) = (Tier::ALL[tier], (self.shift as f32).exp2());
        let asked = RequestKind::Asked { tier, port: PORT, weight, first, observed: false };
        self.tell(request, now, asked);
    }

    pub fn tell(&mut self, request: usize, now: f64, kind: RequestKind) {
        let Some(&Some(id)) = self.ids.get(request) else { return };
        self.events.push(RequestEvent { id, at: Duration::from_secs_f64(now), kind });
        if matches!(kind, RequestKind::Answered | RequestKind::Closed) {
            self.ids[request] = None;
        }
    }

    pub fn take(&mut self, now: f64) -> Requests {
        let (since, asked) = self.window;
        if now - since >= WINDOW || asked > MOST_PER_SECOND * WINDOW * f64::from(self.shift).exp2()
        {
            self.shift = (asked / (now - since) / MOST_PER_SECOND).log2().ceil() as u32;
            self.window = (now, 0.0);
        }
        Requests { events: std::mem::take(&mut self.events), multiplexed_share: Some(0.0) }
    }
}
