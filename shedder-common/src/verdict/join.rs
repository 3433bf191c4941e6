//! Letting an open MPTCP connection add a path.

use crate::{
    bucket,
    maps::{Maps, Nanos},
    mptcp::{Listener, Mptcp},
    packet::{Frame, Headers, Packet},
};

/// Only the server can check a join's token, so a service lets 100 a second through unjudged.
const JOIN_COST: Nanos = 10_000_000;
const JOIN_BURST: Nanos = 100 * JOIN_COST;

/// Whether a SYN has more options than an ordinary one, as a join has.
#[inline(always)]
pub fn may_be_join(packet: &Packet) -> bool {
    packet.header_len >= 44
}

/// Whether a SYN passes as part of an open connection. If not it is judged as a new one.
#[inline(always)]
pub fn passes_as_join(
    frame: &(impl Frame + ?Sized),
    maps: &impl Maps,
    headers: &Headers,
    option: Mptcp,
) -> bool {
    let passes = || {
        let packet = frame.packet(headers).filter(|_| option == Mptcp::JOIN_SYN)?;
        let tuple = &packet.tuple;
        let port = maps.rules()?.port(
            maps.zone(),
            true,
            tuple.destination_port(),
            maps.home(tuple.destination),
        )?;
        let listener = Listener::of(tuple, &maps.settings()?.keys, |at| maps.listener(at))?;
        let budget = &maps.shared(port.service())?.joins;
        (listener.speaks_mptcp() && bucket::take(budget, maps.now(), JOIN_COST, JOIN_BURST))
            .then(|| listener.note_join())
    };
    passes().is_some()
}
