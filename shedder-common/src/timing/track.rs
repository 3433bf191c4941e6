//! Finding the slot of a segment's connection, and choosing which connections get one.

use super::{
    event::{EventKind, TimingEvent},
    segment::{Segment, Side},
    state::{Details, OPENING_SLOTS, PATIENCE_MILLIS, TIMING_SLOTS, TimingMaps},
    turn::{Connection, EARLY_TURNS},
};
use crate::{
    bucket,
    flow::{Flow, FlowHash, Keys, Seen},
    mptcp::{Listener, Mptcp},
    packet::{ACK, FIN, RST, SYN, Tuple},
    rules::{MaybeTier, Rules, Zone},
    word::Nanos,
};

/// How long a connection with no turn under way holds its slot against others.
const IDLE_MILLIS: u32 = 2_000;
const JOIN_REPORT_GAP: Nanos = 100_000_000;

/// Which ports are timed on an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    ProtectedAndObserved,
    Observed,
    /// The protected ones of replicas.
    Inside,
}

/// A first look at the server's port, which is all that most other traffic costs.
#[inline(always)]
pub fn is_of_interest(rules: &Rules, port: u16, scope: Scope) -> bool {
    match scope {
        Scope::Inside => rules.lists_tcp(Zone::Inside, port),
        Scope::ProtectedAndObserved if rules.lists_tcp(Zone::Host, port) => true,
        _ => rules.observed_port(port).is_some(),
    }
}

/// Notes a segment, and reports it if it is news. `None` only says that it went no further.
#[inline(always)]
pub fn observe(
    maps: &impl TimingMaps,
    scope: Scope,
    side: Side,
    segment: &Segment,
    details: &impl Details,
) -> Option<()> {
    let (rules, tuple) = (maps.rules()?, &segment.tuple);
    let (number, zone) =
        (tuple.destination_port(), if scope == Scope::Inside { Zone::Inside } else { Zone::Host });
    let protected = match scope {
        Scope::Observed => None,
        _ => rules.port(zone, true, number, tuple.destination),
    };
    // A proxy's own refusals would pass for prompt answers, so only its backend is timed.
    let protected = protected.filter(|port| !rules.service(port.service()).is_asked());
    let port = match protected {
        None if zone == Zone::Host => rules.observed_port(number)?,
        _ => protected?,
    };
    let hash = maps.keys()?.hash(tuple, 0);
    let connection = Connection {
        maps,
        segment,
        port,
        hash,
        slot: maps.slot(hash.slot::<TIMING_SLOTS>())?,
        flags: if protected.is_none() { TimingEvent::OBSERVED } else { 0 },
    };
    if segment.flags & SYN != 0 {
        let is_syn_ack = side == Side::Server && segment.flags & ACK != 0;
        return if is_syn_ack { note_syn_ack(&connection, details) } else { None };
    }
    if !connection.has_slot() {
        claim(&connection, side, details)?;
    }
    match side {
        Side::Client => connection.hear_client(details),
        Side::Server => connection.hear_server(details),
    }
}

/// Names a connection by both sides' first sequence numbers after the handshake.
#[inline(always)]
fn opening(keys: &Keys, tuple: &Tuple, client_start: u32, server_start: u32) -> FlowHash {
    keys.hash(tuple, client_start ^ server_start.rotate_left(16))
}

#[inline(always)]
fn note_syn_ack(connection: &Connection<impl TimingMaps>, details: &impl Details) -> Option<()> {
    let Connection { maps, segment, slot, .. } = *connection;
    let (keys, option) = (maps.keys()?, details.mptcp());
    Listener::of(&segment.tuple, keys, |at| maps.listener(at))?.note_syn_ack(option);
    let server_start = segment.seq.wrapping_add(1);
    // Unless the SYN-ACK is a repeat, a new connection has the tuple of an old one.
    if connection.has_slot() && slot.server_end.get() != server_start {
        connection.release();
    }
    if option == Mptcp::JOIN_SYN_ACK {
        let budget = &maps.budgets(connection.port.service())?.joins;
        if bucket::take(budget, maps.now(), JOIN_REPORT_GAP, 0) {
            maps.emit(connection.event(EventKind::JOINED, 0));
        }
    } else if connection.is_sampled(connection.sampling()?) {
        let hash = opening(keys, &segment.tuple, segment.ack, server_start);
        maps.opening(hash.slot::<OPENING_SLOTS>())?.set(hash.0);
    }
    Some(())
}

/// Gives a connection its slot. A client's packet must prove that it saw the SYN-ACK, so that forged
/// ones are not taken for requests; an older connection is followed once its server has sent anything.
#[inline(always)]
fn claim(
    connection: &Connection<impl TimingMaps>,
    side: Side,
    details: &impl Details,
) -> Option<()> {
    let Connection { maps, segment, slot, .. } = *connection;
    let sampling = connection.sampling()?;
    let is_useless = match side {
        Side::Client => segment.len == 0,
        Side::Server => segment.flags & FIN != 0,
    };
    if is_useless || segment.flags & (ACK | RST) != ACK || !connection.is_sampled(sampling) {
        return None;
    }
    let holds_for = if slot.pending.get() != 0 { PATIENCE_MILLIS } else { IDLE_MILLIS };
    if slot.fingerprint.get() != 0 && slot.closed.get() == 0 && connection.idle_millis() < holds_for
    {
        return None;
    }
    let (client_end, server_end) = match side {
        Side::Client => (segment.seq, segment.ack),
        Side::Server => (segment.ack, segment.seq),
    };
    let keys = maps.keys()?;
    let hash = opening(keys, &segment.tuple, client_end, server_end);
    let is_new = maps.opening(hash.slot::<OPENING_SLOTS>())?.get() == hash.0;
    if !is_new && side == Side::Client {
        return None;
    }
    slot.early_turns.set(if is_new { EARLY_TURNS } else { 0 });
    slot.client_end.set(client_end);
    slot.server_end.set(server_end);
    slot.turn_start.set(server_end.wrapping_sub(1));
    slot.shift.set(sampling.flow_shift);
    slot.touched.set(connection.millis());
    slot.pending.set(0);
    slot.is_transacting.set(0);
    slot.closed.set(0);
    let syn = keys.hash(&segment.tuple, client_end.wrapping_sub(1));
    slot.tier.set(MaybeTier::new(
        match Flow::new(maps.flow(syn.flow_slot())?, syn).recall(maps.now()) {
            Seen::Admitted { tier, as_retry } => {
                Some(if as_retry { tier.for_retry() } else { tier })
            }
            _ => None,
        },
    ));
    slot.flags.set(if details.mptcp() == Mptcp::ABSENT { 0 } else { TimingEvent::MPTCP });
    slot.fingerprint.set(connection.fingerprint());
    Some(())
}
