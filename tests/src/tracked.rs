//! The verdict, the tracker and the daemon's view of requests, run natively on frames in both directions.

use std::{collections::BTreeMap, time::Duration};

use shedder::{
    config::Source,
    engine::request::{RequestEvent, RequestKind},
    observe::Conversations,
    rules::{Ids, compile, native::NativeMaps, native_tracker::NativeTracker},
};
use shedder_common::{
    Tier,
    connection::Event,
    rules::ServiceId,
    verdict::{Outcome, Verdict, decide},
};

use crate::{conversation::Conversation, frame::Frame};

/// A host with one service.
pub struct Tracked {
    pub maps: NativeMaps,
    tracker: NativeTracker,
    conversations: Conversations,
    /// What the daemon has yet to hear.
    pub ring: Vec<Event>,
    pub now: Duration,
    client_port: u16,
}

impl Tracked {
    pub fn new(config: &str) -> Self {
        let config = Source::default().parse(config).expect("it is valid");
        let compiled = compile(&config, &Ids::default().carried_to(&config)).expect("it fits");
        let (maps, (tracker, conversations, ring)) =
            (NativeMaps::new(compiled), Default::default());
        let mut it =
            Self { maps, tracker, conversations, ring, now: Duration::ZERO, client_port: 0 };
        it.wait(Duration::from_secs(1000));
        it
    }

    pub fn wait(&mut self, lasting: Duration) {
        // The clock must not overflow in a long run.
        self.now = Duration::from_nanos((self.now + lasting).as_nanos() as u64 % (1 << 62));
        self.maps.set_time(self.now.as_nanos() as u64);
    }

    /// Opens a connection, with nothing shed.
    pub fn connect(&mut self, port: u16) -> Conversation {
        self.maps.set_keep_tier(Tier::P3);
        self.client_port = self.client_port.wrapping_add(1).max(1024);
        let mut syn = Frame::syn(false, port);
        syn.from.set_port(self.client_port);
        let conversation = Conversation::new(syn);
        for frame in conversation.handshake() {
            assert_eq!(self.carry(&frame.bytes()).verdict, Verdict::Pass);
        }
        conversation
    }

    pub fn carry(&mut self, frame: &[u8]) -> Outcome {
        let outcome = decide(frame, &self.maps);
        if outcome.verdict == Verdict::Pass {
            self.ring.extend(self.tracker.track(&self.maps, frame, frame.len()));
        }
        outcome
    }

    pub fn events(&mut self) -> Vec<RequestEvent> {
        self.conversations.hear(self.now, &std::mem::take(&mut self.ring));
        self.conversations.take(ServiceId::from_bits(0)).events
    }
}

/// A request that was followed to its end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub asked: Duration,
    pub ended: Duration,
    pub has_failed: bool,
}

/// In the order in which they were asked.
pub fn spans(events: &[RequestEvent]) -> Vec<Span> {
    let (mut asked, mut spans) = (BTreeMap::new(), BTreeMap::new());
    for &RequestEvent { id, at, kind } in events {
        match kind {
            RequestKind::Asked { .. } => _ = asked.insert(id, at),
            RequestKind::Completed | RequestKind::Failed | RequestKind::Closed => {
                let has_failed = kind != RequestKind::Completed;
                spans.extend(
                    asked.remove(&id).map(|asked| (id, Span { asked, ended: at, has_failed })),
                );
            }
            _ => {}
        }
    }
    spans.into_values().collect()
}
