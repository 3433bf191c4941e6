//! Finding the slot of a segment's connection, and choosing which connections get one.

use bytemuck::Zeroable;

use super::{
    event::Event,
    follow::Connection,
    report,
    sampling::Sampling,
    segment::Segment,
    slot::{Hold, millis},
    table::{self, OPENING_SLOTS},
    tracker::{Place, Tracker},
};
use crate::{
    bucket,
    flow::{FlowHash, Keys},
    mptcp::{Listener, Mptcp},
    packet::{ACK, FIN, RST, SYN, Tuple},
    protocol::{Dialog, Marks, Protocol, Side, Stream},
    rules::{MaybeTier, Port, Rules, Zone},
    word::Nanos,
};

const JOIN_REPORT_GAP: Nanos = 100_000_000;
/// The turns after which an older connection is taken to speak no protocol that is known.
const DOUBTS: u8 = 8;
/// An older connection is taken to have been quiet for this long.
const QUIET_MILLIS: u32 = 1000;

/// Which ports are tracked on an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    ProtectedAndObserved,
    Observed,
    /// The same two, in a replica.
    Inside,
    ObservedInside,
}

/// A first look at the server's port, which is all that most other traffic costs.
#[inline(always)]
pub fn is_of_interest(rules: &Rules, port: u16, scope: Scope) -> bool {
    match scope {
        Scope::Inside if rules.lists_tcp(Zone::Inside, port) => true,
        Scope::Inside | Scope::ObservedInside => rules.is_observed_inside(port),
        Scope::ProtectedAndObserved if rules.lists_tcp(Zone::Host, port) => true,
        _ => rules.observed_port(port).is_some(),
    }
}

/// A segment of a connection to one of our ports.
struct Arrival<'a, T> {
    tracker: &'a T,
    segment: &'a Segment,
    side: Side,
    port: Port,
    hash: FlowHash,
    is_observed: bool,
}

/// Notes a segment that has passed. `None` only says that it went no further.
#[inline(always)]
pub fn track(tracker: &impl Tracker, scope: Scope, side: Side, segment: &Segment) -> Option<()> {
    let (rules, tuple) = (tracker.rules()?, &segment.tuple);
    let is_inside = matches!(scope, Scope::Inside | Scope::ObservedInside);
    let (number, zone) =
        (tuple.destination_port(), if is_inside { Zone::Inside } else { Zone::Host });
    let home = if is_inside { tracker.alias() } else { None }.unwrap_or(tuple.destination);
    let protected = match scope {
        Scope::Observed | Scope::ObservedInside => None,
        _ => rules.port(zone, true, number, home),
    };
    // A proxy's own refusals would pass for prompt answers, so only its backend is timed.
    let protected = protected.filter(|port| !rules.service(port.service()).is_asked());
    let port = match protected {
        Some(port) => port,
        None if is_inside => rules.observed_inside(number, home)?,
        None => rules.observed_port(number)?,
    };
    let hash = tracker.keys()?.hash(tuple, 0);
    let arrival = Arrival { tracker, segment, side, port, hash, is_observed: protected.is_none() };
    if segment.flags & SYN != 0 {
        let is_syn_ack = side == Side::Server && segment.flags & ACK != 0;
        return if is_syn_ack { arrival.note_syn_ack() } else { None };
    }
    let (slot, number) = match table::find(hash, |at| tracker.slot(at)) {
        Some(found) => found,
        None => {
            let number = arrival.claim()?;
            (tracker.slot(number)?, number)
        }
    };
    if slot.service() != port.service() {
        slot.service.set(port.service().index() as u8);
    }
    let connection = Connection { tracker, segment, slot, place: Place::new(number, side) };
    match side {
        Side::Client => connection.hear_client(port),
        Side::Server => connection.hear_server(),
    }
}

/// Names a connection by both sides' first sequence numbers after the handshake.
#[inline(always)]
fn opening(keys: &Keys, tuple: &Tuple, client_start: u32, server_start: u32) -> FlowHash {
    keys.hash(tuple, client_start ^ server_start.rotate_left(16))
}

impl<T: Tracker> Arrival<'_, T> {
    #[inline(always)]
    fn may_be_refused(&self) -> bool {
        let number = self.segment.tuple.destination_port();
        !self.is_observed && report::has_turns(self.tracker, number, self.port.service())
    }

    #[inline(always)]
    fn is_sampled(&self) -> bool {
        let has_it = |it: Sampling| it.has_connection(table::fingerprint(self.hash));
        self.tracker.sampling(self.port.service()).is_some_and(has_it)
    }

    #[inline(always)]
    fn note_syn_ack(&self) -> Option<()> {
        let Self { tracker, segment, port, .. } = *self;
        let (keys, option) = (tracker.keys()?, tracker.mptcp());
        Listener::of(&segment.tuple, keys, |at| tracker.listener(at))?.note_syn_ack(option);
        let server_start = segment.seq.wrapping_add(1);
        // Unless the SYN-ACK is a repeat, a new connection has the tuple of an old one.
        if let Some((slot, number)) = table::find(self.hash, |at| tracker.slot(at))
            && slot.server.end.get() != server_start
        {
            Connection { tracker, segment, slot, place: Place::new(number, Side::Server) }
                .release();
        }
        if option == Mptcp::JOIN_SYN_ACK {
            let budget = &tracker.budgets(port.service())?.joins;
            if bucket::take(budget, tracker.now(), JOIN_REPORT_GAP, 0) {
                let service = port.service().index() as u8;
                tracker.emit(Event { marks: Marks::JOINED, service, ..Event::zeroed() });
            }
        } else if self.is_sampled() || self.may_be_refused() {
            let hash = opening(keys, &segment.tuple, segment.ack, server_start);
            tracker.opening(hash.slot::<OPENING_SLOTS>())?.set(hash.0);
        }
        Some(())
    }

    /// Gives the connection a slot. A client's segment must prove that it saw the SYN-ACK, so that forged
    /// ones are not taken for requests. An older connection is followed once its server has sent anything.
    #[inline(always)]
    fn claim(&self) -> Option<u32> {
        let Self { tracker, segment, side, port, hash, .. } = *self;
        let (may_be_refused, is_sampled) = (self.may_be_refused(), self.is_sampled());
        // A bare ACK claims too: a pool's connection may lie idle for longer than its SYN is remembered.
        let is_useless = side == Side::Server && segment.flags & FIN != 0;
        if is_useless || segment.flags & (ACK | RST) != ACK || !is_sampled && !may_be_refused {
            return None;
        }
        let (client_end, server_end) = match side {
            Side::Client => (segment.seq, segment.ack),
            Side::Server => (segment.ack, segment.seq),
        };
        let start = opening(tracker.keys()?, &segment.tuple, client_end, server_end);
        let is_new = tracker.opening(start.slot::<OPENING_SLOTS>())?.get() == start.0;
        if !is_new && side == Side::Client {
            return None;
        }
        let vacant = table::vacant(hash, |at| tracker.slot(at), tracker.now(), is_new);
        let Some((slot, number)) = vacant else {
            tracker.count(port.service(), |it| it.untracked += u64::from(may_be_refused));
            return None;
        };
        let (state, protocol) = match is_new {
            true => (Stream::OPENING, Protocol::UNDECIDED),
            false => (Stream::BETWEEN_MESSAGES, Protocol::OLDER),
        };
        for (stream, end) in [(&slot.client, client_end), (&slot.server, server_end)] {
            stream.restart(end, state);
            stream.end.set(end);
        }
        slot.dialog.start(protocol, Dialog::READY);
        slot.dialog.may_be_database.set(false);
        slot.id.set(start.0 as u32);
        slot.heard.set(server_end.wrapping_sub(1));
        slot.touched.set(millis(tracker.now()).wrapping_sub(u32::from(!is_new) * QUIET_MILLIS));
        slot.port.set(segment.tuple.destination_port());
        slot.tier.set(MaybeTier::new(None));
        slot.is_observed.set(self.is_observed);
        slot.is_multipath.set(tracker.mptcp() != Mptcp::ABSENT);
        slot.is_new.set(is_new);
        slot.is_closed.set(false);
        slot.ping_len.set(0);
        slot.client_is_whole.set(true);
        slot.server_is_whole.set(true);
        slot.doubts.set(DOUBTS);
        slot.is_reported.set(is_sampled && is_new);
        slot.is_pending.set(false);
        slot.said.set(0);
        slot.hold.set(Hold::NONE);
        slot.judged_at.set(client_end.wrapping_sub(1));
        slot.fingerprint.set(table::fingerprint(hash));
        Some(number)
    }
}
